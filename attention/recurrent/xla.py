"""The scan in plain JAX: for CPUs, for gradients, and for GPUs and shapes that the kernels don't take.

Prefill is the scan that chunks.py derives. Its axes: t and s are a chunk's tokens, g is the group, h the head in it,
k is key_dim and v is value_dim.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax

from ..kernels.backends import full_precision
from ..metadata import AttentionMetadata
from .chunks import LEAST_LOG_DECAY, invert_unit_triangle
from .config import ScanShape
from .work import LayerScan, Runs, ScanTokens, list_chunks, read_states, write_states

_CHUNK_LEN = 64


def decode(layer: LayerScan, decodes: Runs) -> tuple[jax.Array, jax.Array]:
    shape, backend, tokens, pool, first_row = layer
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
    """Returns the [heads, value_dim, key_dim] state after one token."""
    keys = jnp.repeat(token.keys, shape.group_size, axis=0)[:, None]
    decay = jnp.exp(token.log_decay)[:, None]
    update = token.values
    if token.beta is not None:
        update = token.beta[:, None] * (update - decay * (state * keys).sum(axis=-1))
    return decay[..., None] * state + update[..., None] * keys


def _read_out(shape: ScanShape, token: ScanTokens, state: jax.Array) -> jax.Array:
    """Returns a token's [heads, value_dim] outputs, given the state after it."""
    return (state * jnp.repeat(token.queries, shape.group_size, axis=0)[:, None]).sum(axis=-1)


class _Chunk(NamedTuple):
    """A chunk's terms that don't depend on the state."""

    queries: jax.Array  # [g, t, k]
    keys: jax.Array  # [g, t, k]
    values: jax.Array  # [g, h, t, v]
    from_start: jax.Array  # [g, h, t] the decay from the chunk's start through each token
    to_end: jax.Array  # [g, h, t] the decay after each token, to the chunk's end
    scores: jax.Array  # [g, h, t, s] how much of token s's update is in token t's output
    solver: jax.Array | None  # [g, h, t, s] from errors of the first state to updates; None: there is no delta rule


def prefill(layer: LayerScan, metadata: AttentionMetadata, max_prefills: int) -> tuple[jax.Array, jax.Array]:
    shape, backend, tokens, pool, first_row = layer
    chunk_len = min(_CHUNK_LEN, metadata.num_tokens)
    chunks: Runs = list_chunks(metadata, max_prefills, chunk_len)
    within = jnp.arange(chunk_len)[None]
    places = jnp.where(within < chunks.num_tokens[:, None], chunks.first_token[:, None] + within, len(tokens.values))
    rows = first_row + chunks.slot
    prepare = functools.partial(_prepare, shape, tokens)

    def advance(pool: jax.Array, indexed: tuple[jax.Array, _Chunk]) -> tuple[jax.Array, jax.Array]:
        index, chunk = indexed
        outputs, state = _apply(shape, chunk, read_states(pool, rows[index], chunks.has_state[index] > 0))
        outputs, pool = write_states(pool, rows[index], chunks.num_tokens[index] > 0, state, outputs)
        return pool, outputs

    if backend.has_static_loops:
        pool, outputs = lax.scan(advance, pool, (jnp.arange(len(places)), jax.vmap(prepare)(places)))
        return tokens.values.at[places].set(outputs, mode="drop"), pool

    def step(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        buffer, pool = carry
        pool, outputs = advance(pool, (index, prepare(places[index])))
        return buffer.at[places[index]].set(outputs, mode="drop"), pool

    return lax.fori_loop(0, chunks.total[0], step, (tokens.values, pool))


def _prepare(shape: ScanShape, tokens: ScanTokens, places: jax.Array) -> _Chunk:
    """Prepares the chunk whose tokens are at `places`. Places out of range become zeros, which change no state."""
    einsum = functools.partial(jnp.einsum, precision=full_precision(shape.dtype))
    exact_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    chunk = jax.tree.map(lambda field: field.at[places].get(mode="fill", fill_value=0), tokens)
    queries = rearrange(chunk.queries, "t g k -> g t k")
    keys = rearrange(chunk.keys, "t g k -> g t k")
    log_decay = rearrange(jnp.maximum(chunk.log_decay, LEAST_LOG_DECAY), "t (g h) -> g h t", g=shape.num_groups)
    is_causal = jnp.tri(len(places), dtype=bool)[None, None]
    is_earlier = jnp.tri(len(places), k=-1, dtype=bool)
    # Each span is summed by itself. A difference of running sums would lose a small decay that follows a large one.
    terms = jnp.where(is_causal, log_decay[:, :, None], 0)
    spans = jnp.einsum("ghtr,rs->ghts", terms, is_earlier.astype(jnp.float32), precision=lax.Precision.HIGHEST)
    decays = jnp.where(is_causal, jnp.exp(spans), 0)
    solver = None
    if chunk.beta is not None:
        beta = rearrange(chunk.beta, "t (g h) -> g h t", g=shape.num_groups)
        overlaps = beta[..., None] * decays * einsum("gtk,gsk->gts", keys, keys)[:, None]
        row, column = (lax.broadcasted_iota(jnp.int32, overlaps.shape, axis) for axis in (2, 3))
        lower = jnp.where(row > column, overlaps, 0)
        solver = invert_unit_triangle(lower, row, column, lambda left: exact_matmul(left, lower), exact_matmul)
        solver *= beta[:, :, None]
    return _Chunk(
        queries=queries,
        keys=keys,
        values=rearrange(chunk.values, "t (g h) v -> g h t v", g=shape.num_groups),
        from_start=jnp.exp(terms.sum(axis=-1)),
        to_end=decays[:, :, -1],
        scores=decays * einsum("gtk,gsk->gts", queries, keys)[:, None],
        solver=solver,
    )


def _apply(shape: ScanShape, chunk: _Chunk, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns a chunk's [t, heads, v] outputs, and the state after it."""
    einsum = functools.partial(jnp.einsum, precision=full_precision(shape.dtype))
    state = rearrange(state, "(g h) v k -> g h v k", g=shape.num_groups)
    from_start = chunk.from_start[..., None]
    updates = chunk.values
    if chunk.solver is not None:
        errors = chunk.values - from_start * einsum("gtk,ghvk->ghtv", chunk.keys, state)
        updates = einsum("ghts,ghsv->ghtv", chunk.solver, errors)
    outputs = from_start * einsum("gtk,ghvk->ghtv", chunk.queries, state)
    outputs += einsum("ghts,ghsv->ghtv", chunk.scores, updates)
    state = from_start[:, :, -1:] * state + einsum("ghsv,gsk->ghvk", updates * chunk.to_end[..., None], chunk.keys)
    return rearrange(outputs, "g h t v -> t (g h) v"), rearrange(state, "g h v k -> (g h) v k")
