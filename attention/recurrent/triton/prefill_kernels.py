"""The chunked scan for prefilling requests, in two kernels. docs/recurrent.md derives it.

The first computes what doesn't depend on the state, for all chunks at once. The second walks each request's chunks in
order, with its part of the state in registers from the first to the last. Loads are masked to the request's own tokens.
The rest of a last chunk is zeros, which leave the state as it is.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from ...metadata import AttentionMetadata
from ...paged.grids import largest_divisor
from ...paged.tasks import Ref
from ...paged.triton.launch import lanes
from ..config import RecurrentBackend, ScanShape
from ..triangular import invert_unit_lower
from ..work import Runs, ScanTokens, list_chunks, list_prefills
from .launch import StatePart, launch_over_runs, split_states

_HEADS_AT_ONCE = 4  # of a group, which share the products of its keys and queries
_COLUMNS_AT_ONCE = 32  # of those products' operands; whole ones would not fit the registers
_WARPS = 4
_STAGES = 2

type _Products = tuple[jax.Array, jax.Array | None]  # [chunk_len, chunk_len] of queries and of keys, with keys


class _Tile(NamedTuple):
    chunk_len: int
    rows: int  # of a state, in one block


class _Prepared(NamedTuple):
    """A token's row has a column for each token of its chunk. Arrays outside a kernel, and refs inside."""

    from_start: Any  # [heads, tokens] the decay from the chunk's start through the token
    to_end: Any  # [heads, tokens] the decay after the token, to the chunk's end
    scores: Any  # [heads, tokens, chunk_len] how much of each token's update is in this one's output
    solver: Any | None  # [heads, tokens, chunk_len] from errors of the first state to updates; None: no delta rule


def prefill(
    shape: ScanShape,
    backend: RecurrentBackend,
    tokens: ScanTokens,
    pool: jax.Array,
    first_row: jax.Array,
    metadata: AttentionMetadata,
    max_prefills: int,
) -> tuple[jax.Array, jax.Array]:
    prepared = _prepare(shape, backend, tokens, list_chunks(metadata, max_prefills, _tile(shape).chunk_len))
    return _walk(shape, backend, tokens, prepared, pool, first_row, list_prefills(metadata, max_prefills))


def _tile(shape: ScanShape) -> _Tile:
    """The largest that compile without spills. None has been timed."""
    if shape.dtype == "float32":
        return _Tile(chunk_len=16, rows=16)
    return _Tile(chunk_len=32, rows=16 if shape.has_delta_rule else 32)


def _prepare(shape: ScanShape, backend: RecurrentBackend, tokens: ScanTokens, chunks: Runs) -> _Prepared:
    chunk_len = _tile(shape).chunk_len
    heads_at_once = largest_divisor(shape.group_size, _HEADS_AT_ONCE)
    dot = functools.partial(_dot, _precision(backend, exact=shape.dtype == "float32"))
    exact_dot = functools.partial(_dot, _precision(backend, exact=True))

    def scan_prepare_kernel(part: jax.Array, chunk: Runs, refs: ScanTokens, prepared: _Prepared) -> None:
        first_head = part * heads_at_once
        group = lax.div(first_head, shape.group_size)
        within = lanes(chunk_len)
        token = chunk.first_token + within
        is_real = within < chunk.num_tokens
        is_causal = within[:, None] >= within[None]
        is_earlier = within[:, None] > within[None]

        def add_products(piece: jax.Array, sums: _Products) -> _Products:
            scores, overlaps = sums
            columns = piece * _COLUMNS_AT_ONCE + lanes(_COLUMNS_AT_ONCE)
            keys = _load_vectors(refs.keys, token, is_real, group, columns)
            scores += dot(_load_vectors(refs.queries, token, is_real, group, columns), keys.T)
            return scores, None if overlaps is None else overlaps + dot(keys, keys.T)

        zeros = jnp.zeros((chunk_len, chunk_len), jnp.float32)
        empty = zeros, zeros if shape.has_delta_rule else None
        scores, overlaps = lax.fori_loop(0, pl.cdiv(shape.key_dim, _COLUMNS_AT_ONCE), add_products, empty)

        def prepare_head(offset: jax.Array, _: None) -> None:
            head = first_head + offset

            def store_matrix(ref: Ref, matrix: jax.Array) -> None:
                mask = jnp.broadcast_to(is_real[:, None], matrix.shape)
                plt.store(ref.at[head, token[:, None], within[None]], matrix, mask=mask)

            log_decay = plt.load(refs.log_decay.at[token, head], mask=is_real, other=0.0)
            # Each span is summed by itself. A difference of running sums would lose a small decay after a large one.
            terms = jnp.where(is_earlier, log_decay[:, None], 0.0)
            decays = jnp.where(is_causal, jnp.exp(jnp.cumsum(terms, axis=0)), 0.0)
            plt.store(prepared.from_start.at[head, token], jnp.exp(jnp.cumsum(log_decay, axis=0)), mask=is_real)
            plt.store(prepared.to_end.at[head, token], jnp.exp(terms.sum(axis=0)), mask=is_real)
            store_matrix(prepared.scores, decays * scores)
            if overlaps is not None:
                assert refs.beta is not None
                beta = plt.load(refs.beta.at[token, head], mask=is_real, other=0.0)
                lower = jnp.where(is_earlier, beta[:, None] * decays * overlaps, 0.0)
                store_matrix(prepared.solver, invert_unit_lower(lower, exact_dot) * beta[None])

        lax.fori_loop(0, heads_at_once, prepare_head, None)

    per_token = jax.ShapeDtypeStruct((shape.num_heads, len(tokens.values)), jnp.float32)
    per_pair = jax.ShapeDtypeStruct((*per_token.shape, chunk_len), jnp.float32)
    shapes = _Prepared(per_token, per_token, per_pair, per_pair if shape.has_delta_rule else None)
    inputs = tokens._replace(values=None)
    num_parts = shape.num_heads // heads_at_once
    return launch_over_runs(scan_prepare_kernel, backend, chunks, num_parts, inputs, shapes, warps=_WARPS)


def _walk(
    shape: ScanShape,
    backend: RecurrentBackend,
    tokens: ScanTokens,
    prepared: _Prepared,
    pool: jax.Array,
    first_row: jax.Array,
    prefills: Runs,
) -> tuple[jax.Array, jax.Array]:
    chunk_len, most_rows = _tile(shape)
    num_rows, num_parts = split_states(shape, most_rows)
    dot = functools.partial(_dot, _precision(backend, exact=shape.dtype == "float32"))

    def scan_prefill_kernel(
        index: jax.Array, run: Runs, inputs: tuple[Ref, Ref, _Prepared, Ref], outputs: tuple[Ref, Ref]
    ) -> None:
        queries_ref, keys_ref, refs, first_row_ref = inputs
        buffer_ref, pool_ref = outputs
        part = StatePart.of(shape, num_rows, index)
        pool_row = first_row_ref[0] + run.slot
        end = run.first_token + run.num_tokens
        within = lanes(chunk_len)

        def advance(chunk: jax.Array, state: jax.Array) -> jax.Array:
            """The state is [rows, key_dim], so tokens are the columns of what it gives."""
            start = run.first_token + chunk * chunk_len
            token = start + within
            is_real = token < end

            def load_matrix(ref: Ref) -> jax.Array:
                mask = jnp.broadcast_to(is_real[:, None], (chunk_len, chunk_len))
                return plt.load(ref.at[part.head, token[:, None], within[None]], mask=mask, other=0.0)

            from_start = plt.load(refs.from_start.at[part.head, token], mask=is_real, other=0.0)[None]
            to_end = plt.load(refs.to_end.at[part.head, token], mask=is_real, other=0.0)[None]
            chunk_decay = refs.from_start[part.head, jnp.minimum(start + chunk_len, end) - 1]
            keys = _load_vectors(keys_ref, token, is_real, part.group, part.columns)
            values_ref = buffer_ref.at[token[None], part.head, part.rows[:, None]]
            is_value = part.is_row[:, None] & is_real[None]
            updates = plt.load(values_ref, mask=is_value, other=0.0)
            if refs.solver is not None:
                updates = dot(updates - from_start * dot(state, keys.T), load_matrix(refs.solver).T)
            results = from_start * dot(state, _load_vectors(queries_ref, token, is_real, part.group, part.columns).T)
            results += dot(updates, load_matrix(refs.scores).T)
            plt.store(values_ref, results, mask=is_value)
            return chunk_decay * state + dot(updates * to_end, keys)

        num_chunks = lax.div(run.num_tokens + (chunk_len - 1), chunk_len)
        state = lax.fori_loop(0, num_chunks, advance, part.load(pool_ref, pool_row, run.has_state))
        part.store(pool_ref, pool_row, state)

    inputs = tokens.queries, tokens.keys, prepared, first_row[None]
    outputs = tokens.values, pool
    return launch_over_runs(
        scan_prefill_kernel, backend, prefills, num_parts, inputs, outputs, warps=_WARPS, stages=_STAGES
    )


def _load_vectors(ref: Ref, token: jax.Array, is_real: jax.Array, group: jax.Array, columns: jax.Array) -> jax.Array:
    """[chunk_len, columns] keys or queries."""
    mask = is_real[:, None] & (columns < ref.shape[-1])[None]
    return plt.load(ref.at[token[:, None], group, columns[None]], mask=mask, other=0.0)


def _precision(backend: RecurrentBackend, exact: bool) -> Any:
    if backend.interpret:
        return lax.Precision.HIGHEST
    # Three TF32 products come close to float32, and still use the tensor cores.
    return lax.DotAlgorithmPreset.TF32_TF32_F32_X3 if exact else lax.DotAlgorithmPreset.TF32_TF32_F32


def _dot(precision: Any, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)
