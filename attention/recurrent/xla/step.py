"""One step of the recurrence for each decoding request."""

import jax
import jax.numpy as jnp
from jax import lax

from ..config import RecurrentBackend, ScanShape
from ..slots import read_states, write_states
from ..work import Runs, ScanTokens


def decode(
    shape: ScanShape,
    backend: RecurrentBackend,
    tokens: ScanTokens,
    pool: jax.Array,
    first_row: jax.Array,
    decodes: Runs,
) -> tuple[jax.Array, jax.Array]:
    chosen = jax.tree.map(lambda field: field.at[decodes.first_token].get(mode="clip"), tokens)
    rows = first_row + decodes.slot
    is_real = decodes.num_tokens > 0
    has_state = decodes.has_state > 0
    if backend.has_static_loops:
        states = jax.vmap(_advance, (None, 0, 0))(shape, chosen, read_states(pool, rows, has_state))
        outputs = jax.vmap(_read_out, (None, 0, 0))(shape, chosen, states)
        outputs, pool = write_states(pool, rows, is_real, states, outputs)
    else:

        def step(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            outputs, pool = carry
            token = jax.tree.map(lambda field: field[index], chosen)
            state = _advance(shape, token, jnp.where(has_state[index], pool[rows[index]], 0))
            output, pool = write_states(pool, rows[index], is_real[index], state, _read_out(shape, token, state))
            return lax.dynamic_update_index_in_dim(outputs, output, index, axis=0), pool

        outputs, pool = lax.fori_loop(0, decodes.total[0], step, (jnp.zeros_like(chosen.values), pool))
    places = jnp.where(is_real, decodes.first_token, len(tokens.values))
    return tokens.values.at[places].set(outputs, mode="drop"), pool


def _advance(shape: ScanShape, token: ScanTokens, state: jax.Array) -> jax.Array:
    """[heads, value_dim, key_dim] after one token."""
    keys = jnp.repeat(token.keys, shape.group_size, axis=0)[:, None]
    decay = jnp.exp(token.log_decay)[:, None]
    update = token.values
    if token.beta is not None:
        update = token.beta[:, None] * (update - decay * (state * keys).sum(axis=-1))
    return decay[..., None] * state + update[..., None] * keys


def _read_out(shape: ScanShape, token: ScanTokens, state: jax.Array) -> jax.Array:
    """[heads, value_dim]"""
    return (state * jnp.repeat(token.queries, shape.group_size, axis=0)[:, None]).sum(axis=-1)
