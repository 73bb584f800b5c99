"""The scan for Ampere GPUs and newer ones, in Pallas's Triton dialect.

Decode reads each request's state once and writes it once, in place. A block has its part of a state in registers, and
needs no shared memory for it. So many blocks fit an SM, and their loads cover each other's latency.

Prefill is the scan that chunks.py derives, in two kernels. The first computes what doesn't depend on the state, for all
chunks at once. The second walks each request's chunks in order, with its part of the state in registers throughout.
Loads are masked to the request's own tokens. The rest of a last chunk is zeros, which leave the state as it is.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from ..kernels.pallas import Ref, largest_divisor
from ..kernels.triton import MIN_DOT_SIZE, lanes, launch
from ..metadata import AttentionMetadata
from .chunks import invert_unit_lower
from .config import RecurrentBackend, ScanShape
from .work import LayerScan, Runs, ScanTokens, blocks_per_part, for_each_run, list_chunks, list_prefills

_MAX_KEY_DIM = 128  # a block keeps whole rows of the state, and a chunk's keys and queries
_DECODE_ROWS = 32  # 16 KiB of a state with keys of 128
_HEADS_AT_ONCE = 4  # of a group, which share the products of its keys and queries
_COLUMNS_AT_ONCE = 32  # of those products' operands; whole ones would not fit the registers
_WARPS = 4
_STAGES = 2

type _Products = tuple[jax.Array, jax.Array | None]  # [chunk_len, chunk_len] of queries and of keys, with keys


def unsupported_reason(shape: ScanShape, capability: str | None) -> str | None:
    if shape.key_dim > _MAX_KEY_DIM:
        return f"takes keys of up to {_MAX_KEY_DIM} dimensions, not {shape.key_dim}"
    return None


def launch_over_runs(
    kernel: Callable[[jax.Array, Runs, Any, Any], None],
    backend: RecurrentBackend,
    runs: Runs,
    num_parts: int,
    inputs: Any,
    outputs: Any,
    stages: int = 1,
) -> Any:
    """Calls `kernel(part, run, inputs, outputs)` for each part of each real run, with both trees as refs.

    If `outputs` are arrays, they are updated in place. If they are shapes, they start undefined.
    """
    is_in_place = not isinstance(jax.tree.leaves(outputs)[0], jax.ShapeDtypeStruct)
    updated, shapes = (outputs, None) if is_in_place else (None, outputs)
    stride = blocks_per_part(runs, num_parts)

    def body(updated_refs: Any, all_inputs: tuple[Runs, Any], new_refs: Any) -> None:
        run_refs, input_refs = all_inputs
        part = pl.program_id(0)

        def perform(run: Runs) -> None:
            # Otherwise the part's addresses would be computed once for all runs, in registers that the kernel needs.
            opaque_zero = jnp.minimum(run.num_tokens, 0)
            kernel(part + opaque_zero, run, input_refs, updated_refs or new_refs)

        for_each_run(run_refs, pl.program_id(1), stride, perform)

    body.__name__ = kernel.__name__
    grid = num_parts, stride
    updated, new = launch(
        body, grid, updated, (runs, inputs), shapes, interpret=backend.interpret, warps=_WARPS, stages=stages
    )
    return updated or new


class StatePart(NamedTuple):
    """Some rows of one head's state. No row depends on another, so each block takes its own."""

    head: jax.Array
    group: jax.Array
    rows: jax.Array  # [rows] indices into value_dim
    columns: jax.Array  # [columns] indices into key_dim
    is_row: jax.Array  # [rows] false past value_dim
    is_column: jax.Array  # [columns] false past key_dim

    @classmethod
    def of(cls, shape: ScanShape, num_rows: int, part: jax.Array) -> "StatePart":
        per_head = pl.cdiv(shape.value_dim, num_rows)
        head = lax.div(part, per_head)
        rows = lax.rem(part, per_head) * num_rows + lanes(num_rows)
        columns = lanes(shape.key_dim, MIN_DOT_SIZE)
        return cls(
            head, lax.div(head, shape.group_size), rows, columns, rows < shape.value_dim, columns < shape.key_dim
        )

    def load(self, pool: Ref, pool_row: jax.Array, has_state: jax.Array) -> jax.Array:
        """Loads [rows, columns] of the state. Without a state, it reads nothing and returns zeros."""
        return plt.load(self._within(pool, pool_row), mask=self._mask() & (has_state > 0), other=0.0)

    def store(self, pool: Ref, pool_row: jax.Array, state: jax.Array) -> None:
        plt.store(self._within(pool, pool_row), state, mask=self._mask())

    def _within(self, pool: Ref, pool_row: jax.Array) -> Ref:
        return pool.at[pool_row, self.head, self.rows[:, None], self.columns[None]]

    def _mask(self) -> jax.Array:
        return self.is_row[:, None] & self.is_column[None]


def split_states(shape: ScanShape, most_rows: int) -> tuple[int, int]:
    """Returns the number of rows in a part, and the number of parts in a request's state."""
    num_rows = min(most_rows, max(MIN_DOT_SIZE, pl.next_power_of_2(shape.value_dim)))
    return num_rows, shape.num_heads * pl.cdiv(shape.value_dim, num_rows)


def decode(layer: LayerScan, decodes: Runs) -> tuple[jax.Array, jax.Array]:
    shape, backend, tokens, pool, first_row = layer
    num_rows, num_parts = split_states(shape, _DECODE_ROWS)

    def scan_decode_kernel(
        index: jax.Array, run: Runs, inputs: tuple[ScanTokens, Ref], outputs: tuple[Ref, Ref]
    ) -> None:
        refs, first_row_ref = inputs
        buffer_ref, pool_ref = outputs
        part = StatePart.of(shape, num_rows, index)
        token = run.first_token
        pool_row = first_row_ref[0] + run.slot
        # All loads come first, so that their latencies overlap.
        state = part.load(pool_ref, pool_row, run.has_state)
        log_decay = refs.log_decay[token, part.head]
        beta = None if refs.beta is None else refs.beta[token, part.head]
        keys = plt.load(refs.keys.at[token, part.group, part.columns], mask=part.is_column, other=0.0)[None]
        queries = plt.load(refs.queries.at[token, part.group, part.columns], mask=part.is_column, other=0.0)[None]
        values_ref = buffer_ref.at[token, part.head, part.rows]
        update = plt.load(values_ref, mask=part.is_row, other=0.0)
        state *= jnp.exp(log_decay)
        if beta is not None:
            update = beta * (update - (state * keys).sum(axis=1))
        state += update[:, None] * keys
        part.store(pool_ref, pool_row, state)
        plt.store(values_ref, (state * queries).sum(axis=1), mask=part.is_row)

    inputs = tokens._replace(values=None), first_row[None]
    return launch_over_runs(scan_decode_kernel, backend, decodes, num_parts, inputs, (tokens.values, pool))


class _Tile(NamedTuple):
    chunk_len: int
    rows: int  # of a state, in one block


class _Prepared(NamedTuple):
    """The chunks' terms that don't depend on the state: arrays outside a kernel, and refs inside.

    A token's row has a column for each token of its chunk.
    """

    from_start: Any  # [heads, tokens] the decay from the chunk's start through the token
    to_end: Any  # [heads, tokens] the decay after the token, to the chunk's end
    scores: Any  # [heads, tokens, chunk_len] how much of each token's update is in this one's output
    solver: Any | None  # [heads, tokens, chunk_len] from errors of the first state to updates; None: no delta rule


def prefill(layer: LayerScan, metadata: AttentionMetadata, max_prefills: int) -> tuple[jax.Array, jax.Array]:
    chunks = list_chunks(metadata, max_prefills, _tile(layer.shape).chunk_len)
    prepared = _prepare(layer.shape, layer.backend, layer.tokens, chunks)
    return _walk(layer, prepared, list_prefills(metadata, max_prefills))


def _tile(shape: ScanShape) -> _Tile:
    """Returns the largest tile that compiles without spills. No size has been timed."""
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
    return launch_over_runs(scan_prepare_kernel, backend, chunks, num_parts, inputs, shapes)


def _walk(layer: LayerScan, prepared: _Prepared, prefills: Runs) -> tuple[jax.Array, jax.Array]:
    shape, backend, tokens, pool, first_row = layer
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
            """Runs one chunk on the [rows, key_dim] state. Tokens are the columns of its products."""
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
    return launch_over_runs(scan_prefill_kernel, backend, prefills, num_parts, inputs, outputs, stages=_STAGES)


def _load_vectors(ref: Ref, token: jax.Array, is_real: jax.Array, group: jax.Array, columns: jax.Array) -> jax.Array:
    """Loads [chunk_len, columns] keys or queries."""
    mask = is_real[:, None] & (columns < ref.shape[-1])[None]
    return plt.load(ref.at[token[:, None], group, columns[None]], mask=mask, other=0.0)


def _precision(backend: RecurrentBackend, exact: bool) -> Any:
    if backend.interpret:
        return lax.Precision.HIGHEST
    # Three TF32 products come close to float32, and still use the tensor cores.
    return lax.DotAlgorithmPreset.TF32_TF32_F32_X3 if exact else lax.DotAlgorithmPreset.TF32_TF32_F32


def _dot(precision: Any, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)
