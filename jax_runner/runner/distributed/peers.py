"""Passes short texts among the processes of `jax.distributed`, through its coordinator and not the devices."""

import contextlib
import itertools
import os
from typing import Any

import jax

# JAX's heartbeats find a dead process sooner. This timeout is for one that lives, but never makes the call.
TIMEOUT_VARIABLE = "JAX_RUNNER_PEER_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 600
_GAVE_UP = "gave up"

_turns = itertools.count()


def exchange(text: str) -> list[str]:
    """Sends a text, and returns every process's. All processes must call this equally often."""
    client = _coordinator()
    own = jax.process_index()
    turn = next(_turns)
    seconds = float(os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_SECONDS)
    texts = []
    client.key_value_set(f"jax-runner/{turn}/{own}", text)
    for process in range(jax.process_count()):
        key = f"jax-runner/{turn}/{process}"
        try:
            texts.append(text if process == own else client.blocking_key_value_get(key, int(seconds * 1000)))
        except jax.errors.JaxRuntimeError as error:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # keeps a late process from launching alone
                client.key_value_set(f"jax-runner/{turn}/{own}", _GAVE_UP, allow_overwrite=True)
            raise RuntimeError(
                f"process {process} has died, or has not made this call within {TIMEOUT_VARIABLE}={seconds:g} s"
            ) from error
    if _GAVE_UP in texts:
        raise RuntimeError(f"process {texts.index(_GAVE_UP)} gave up waiting for this call; see {TIMEOUT_VARIABLE}")
    if turn:  # all have written this turn's, and so have read the last one's
        client.key_value_delete(f"jax-runner/{turn - 1}/{own}")
    return texts


def _coordinator() -> Any:
    """Returns the coordinator's key-value store. It is private to JAX, so only several hosts import it."""
    try:
        from jax._src.distributed import global_state

        return global_state.client
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"an engine on several hosts doesn't work with JAX {jax.__version__}, which has moved its coordinator"
        ) from error
