"""Reads and writes rows of a pool of states in XLA.

A request's slot is its entry in the metadata's `table_rows`. Nothing ever clears a slot: a request with no computed
tokens ignores what it finds there.
"""

import jax
import jax.numpy as jnp
from jax import lax


def read_states(pool: jax.Array, rows: jax.Array, has_state: jax.Array) -> jax.Array:
    """Zeros where there is none."""
    return pool.at[jnp.where(has_state, rows, len(pool))].get(mode="fill", fill_value=0)


def write_states(
    pool: jax.Array, rows: jax.Array, is_kept: jax.Array, states: jax.Array, outputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The outputs, which came from the old states, and the new pool."""
    # Were the outputs free to read the old pool after the write, XLA would copy it.
    pool, states, outputs = lax.optimization_barrier((pool, states, outputs))
    return outputs, pool.at[jnp.where(is_kept, rows, len(pool))].set(states, mode="drop")
