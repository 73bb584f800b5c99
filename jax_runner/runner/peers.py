"""Passes short texts among the processes of `jax.distributed`, through its coordinator and not the devices."""

import itertools

import jax
from jax._src import distributed  # its key-value store has no public name

# JAX's heartbeats find a dead process sooner. This is for one that lives, but never makes the call.
PATIENCE_SECONDS = 600

_turns = itertools.count()


def exchange(text: str) -> list[str]:
    """Every process's text. All must call this equally often."""
    client, own, turn, texts = distributed.global_state.client, jax.process_index(), next(_turns), []
    assert client is not None
    for process in range(jax.process_count()):
        try:
            if not process:
                client.key_value_set(f"jax-runner/{turn}/{own}", text)
            key = f"jax-runner/{turn}/{process}"
            texts.append(text if process == own else client.blocking_key_value_get(key, PATIENCE_SECONDS * 1000))
        except jax.errors.JaxRuntimeError as error:
            raise RuntimeError(
                f"process {process} has died, or has not made this call within {PATIENCE_SECONDS} s ({error})"
            ) from error
    if turn:  # all have written this turn's, and so have read the last one's
        client.key_value_delete(f"jax-runner/{turn - 1}/{own}")
    return texts
