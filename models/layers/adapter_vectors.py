"""The norms' weights and the biases that adapters have in place of the model's."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

KEEP_BASE = math.inf  # stands where an adapter has no value of its own; those that it has are finite


class AdapterVectors(NamedTuple):
    """Holds one parameter's values for all the adapters that are loaded, and each token's choice among them."""

    values: jax.Array  # [max_loras * size]
    lora_indices: jax.Array  # [tokens] negative for a token of the base model


def by_token(base: jax.Array, own: AdapterVectors | None, shape: tuple[int, ...]) -> jax.Array:
    """Broadcasts a [size] parameter to [tokens, ..., size]. A token whose adapter has other values gets those."""
    base = jnp.broadcast_to(base, shape)
    if own is None:
        return base
    by_adapter = own.values.reshape(-1, shape[-1])
    rows = by_adapter.at[own.lora_indices].get(mode="fill", fill_value=KEEP_BASE, wrap_negative_indices=False)
    rows = jnp.expand_dims(rows, range(1, len(shape) - 1))
    return jnp.where(rows == KEEP_BASE, base, rows)
