"""Prefill's first kernel. A block takes one chunk of a head, or of some that share their keys and queries.

Its matrices are the transposes of those in chunks.py: a row is the token that writes, and a column the one that reads.
Under the delta rule it multiplies the inverse into both terms that take the updates, so the walk goes from errors
straight to outputs and state. That saves the walk a product. It also keeps the updates from being rounded: where keys
are alike they nearly cancel, and their errors would not.

Barriers. Threads write the right operands in shared memory, and `sync_operands` comes before each one's product.
- `triangle`, the queries and the keys are written once. The copies are awaited after a head's decays, which hide them.
- `scores`, `overlaps` and `to_end` are written once too, before the inverse's first round.
- A round syncs twice: before it replaces `inverse`, which the last round has read, and after.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ...kernels.fragment import Fragment
from ...kernels.mosaic import across_columns, across_rows, swizzle_width
from ...kernels.pallas import Ref, largest_divisor, opaque_zero, round_up
from ...kernels.warpgroup import Shared, Warpgroup, launch
from ..chunks import LEAST_LOG_DECAY, invert_unit_triangle
from ..config import ScanShape
from ..work import LayerScan, Runs, ScanTokens

CHUNK_LEN = 64
_HEADS_AT_ONCE = 4
_BFLOAT16_BITS = -(1 << 16)  # of a float32
_KEY_MULTIPLE = 32  # of the columns of keys in shared memory


class Prepared(NamedTuple):
    """The chunks' terms that don't depend on the state: arrays outside a kernel, and refs inside.

    A token's error is its value, less what the chunk's first state predicts of it under the delta rule.
    """

    decays: Any  # [chunks, heads, 2, CHUNK_LEN] float32: from the chunk's start through each token, and from there on
    to_outputs: Any  # [heads, tokens, CHUNK_LEN] how much of a token's error is in each output of its chunk
    to_state: Any | None  # [heads, tokens, key width] the same for the next state; None: its decayed key, as in Mamba-2


class _SolverBuffers(NamedTuple):
    """What the delta rule keeps in shared memory. The first three are [CHUNK_LEN, CHUNK_LEN] right operands."""

    scores: Ref
    overlaps: Ref
    inverse: Ref  # as far as it is known
    to_end: Ref  # [1, CHUNK_LEN] decays, on their way from rows to columns


class _ChunkBuffers(NamedTuple):
    queries: Ref  # [CHUNK_LEN, key width]
    keys: Ref  # [CHUNK_LEN, key width]
    triangle: Ref  # [CHUNK_LEN, CHUNK_LEN] ones on and above the diagonal
    solver: _SolverBuffers | None  # None: there is no delta rule


def operand_type(shape: ScanShape) -> Any:
    """Returns the type that prefill multiplies in. A state may outgrow float16. Only a CPU runs float32."""
    return jnp.float32 if shape.dtype == "float32" else jnp.bfloat16


def key_width(shape: ScanShape) -> int:
    return round_up(shape.key_dim, _KEY_MULTIPLE)


def copy_vectors(
    warpgroup: Warpgroup, vectors: Ref, group: jax.Array, first_token: jax.Array, end: jax.Array, ring: Ref, stage: Any
) -> None:
    """Starts to copy a chunk's keys or queries, up to the token `end`."""
    token = first_token + warpgroup.rows_of(ring).indices()
    warpgroup.copy(vectors, (token, group, 0), token < end, vectors.shape[2], ring, stage)


def prepare(warpgroup_type: type[Warpgroup], layer: LayerScan, chunks: Runs) -> Prepared:
    shape, backend, tokens, *_ = layer
    dtype = operand_type(shape)
    # Around the inverse, a loop would keep addresses in registers that it needs.
    heads_at_once = 1 if shape.has_delta_rule else largest_divisor(shape.group_size, _HEADS_AT_ONCE)
    num_parts = shape.num_heads // heads_at_once

    def scan_prepare_kernel(
        warpgroup: Warpgroup, inputs: tuple[ScanTokens, Runs], prepared: Prepared, buffers: _ChunkBuffers
    ) -> None:
        refs, runs = inputs
        index = lax.div(warpgroup.block[0], num_parts)
        first_head = lax.rem(warpgroup.block[0], num_parts) * heads_at_once
        chunk = _Preparation(warpgroup, refs, prepared, buffers, index, runs.first_token[index], runs.num_tokens[index])

        @pl.when(chunk.num_tokens > 0)
        def prepare_chunk() -> None:
            chunk.start(lax.div(first_head, shape.group_size))
            pl.loop(0, heads_at_once)(lambda head: chunk.prepare_head(first_head + head))

    by_token = shape.num_heads, len(tokens.values)
    to_outputs, to_state = (jax.ShapeDtypeStruct((*by_token, width), dtype) for width in (CHUNK_LEN, key_width(shape)))
    decays = jax.ShapeDtypeStruct((len(chunks.slot), shape.num_heads, 2, CHUNK_LEN), jnp.float32)
    vectors = Shared((CHUNK_LEN, key_width(shape)), dtype)
    # The decays' logarithms and the delta rule's matrices stay in float16's range, and it has three more bits.
    square = Shared((CHUNK_LEN, CHUNK_LEN), jnp.float32 if dtype == jnp.float32 else jnp.float16)
    solver = _SolverBuffers(square, square, square, Shared((1, CHUNK_LEN), jnp.float32))
    return launch(
        scan_prepare_kernel,
        backend.gpu,
        (len(chunks.slot) * num_parts,),
        (tokens._replace(values=None), chunks),
        Prepared(decays, to_outputs, to_state if shape.has_delta_rule else None),
        _ChunkBuffers(vectors, vectors, square, solver if shape.has_delta_rule else None),
        warpgroup_type=warpgroup_type,
    )


@dataclasses.dataclass(frozen=True)
class _Preparation:
    warpgroup: Warpgroup
    tokens: ScanTokens
    prepared: Prepared
    buffers: _ChunkBuffers
    index: jax.Array
    first_token: jax.Array
    num_tokens: jax.Array

    @property
    def _square(self) -> Fragment:
        return self.warpgroup.sums(CHUNK_LEN, CHUNK_LEN)

    def start(self, group: jax.Array) -> None:
        end = self.first_token + self.num_tokens
        for vectors, buffer in ((self.tokens.queries, self.buffers.queries), (self.tokens.keys, self.buffers.keys)):
            copy_vectors(self.warpgroup, vectors, group, self.first_token, end, buffer, 0)
        self.warpgroup.commit_copies()
        self._put(self.buffers.triangle, jnp.where(self._square.indices(0) <= self._square.indices(1), 1.0, 0.0))
        self.warpgroup.sync_operands()

    def prepare_head(self, head: jax.Array) -> None:
        square = self._square
        row, column = self._indices(head)
        log_decay = jnp.maximum(self._by_column(self.tokens.log_decay, head), LEAST_LOG_DECAY)
        later = jnp.where(row < column, log_decay, 0.0)
        from_start = jnp.exp(jnp.where(row < column, 0.0, log_decay).sum(axis=1))
        to_end = jnp.exp(later.sum(axis=1))
        for which, decay in enumerate((from_start, to_end)):
            square.per_row.scatter(self.prepared.decays, (self.index, head, which, 0), decay)
        # Each span is summed by itself. A difference of running sums would lose a small decay after a large one.
        spans = self._multiply(later, self.buffers.triangle)
        row, column = self._indices(head)
        decays = jnp.where(row <= column, jnp.exp(spans), 0.0)
        self.warpgroup.await_copies(0)
        self.warpgroup.sync_operands()
        scores = decays * self._keys_times(self.buffers.queries)
        if (buffers := self.buffers.solver) is None:
            self._store(self.prepared.to_outputs, head, scores)
            return
        self._put(buffers.scores, scores)
        square.per_row.store(buffers.to_end.at[0], to_end)
        solver = self._solve(buffers, head, decays)
        self._store(self.prepared.to_outputs, head, self._multiply(solver, buffers.scores))
        to_end = across_rows(square.per_column.load(buffers.to_end.at[0]), square.shape)
        self._store_weighted_keys(head, solver * to_end)

    def _solve(self, buffers: _SolverBuffers, head: jax.Array, decays: jax.Array) -> jax.Array:
        """Returns how much of each token's error is in each token's update."""
        overlaps = self._by_column(self.tokens.beta, head) * decays * self._keys_times(self.buffers.keys)
        row, column = self._indices(head)
        overlaps = jnp.where(row < column, overlaps, 0.0)
        self._put(buffers.overlaps, overlaps)

        def times_overlaps(left: jax.Array) -> jax.Array:
            self.warpgroup.sync_operands()
            return self._multiply(left, buffers.overlaps)

        def times_inverse(left: jax.Array, inverse: jax.Array) -> jax.Array:
            self._put(buffers.inverse, inverse)
            self.warpgroup.sync_operands()
            return self._multiply(left, buffers.inverse)

        rows = self._square.per_row
        beta = rows.gather(self.tokens.beta, (self.first_token, head), rows.indices() < self.num_tokens, along=(0,))
        inverse = invert_unit_triangle(overlaps, row, column, times_overlaps, times_inverse)
        return across_columns(beta, inverse.shape) * inverse

    def _indices(self, head: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each element's row and column anew, so that no mask is kept in registers for a later use."""
        return self._square.indices(0) + opaque_zero(head), self._square.indices(1)

    def _by_column(self, per_token: Ref, head: jax.Array) -> jax.Array:
        return self._square.gather_row(per_token, (self.first_token, head), self.num_tokens, dimension=0)

    def _put(self, buffer: Ref, matrix: jax.Array) -> None:
        self._square.store(buffer, matrix.astype(buffer.dtype))

    def _multiply(self, left: jax.Array, right: Ref) -> jax.Array:
        return self.warpgroup.multiply(self._square.filled(0), self.warpgroup.as_left(left, right.dtype), right)

    def _keys_times(self, vectors: Ref) -> jax.Array:
        return self.warpgroup.multiply(self._square.filled(0), self.buffers.keys, vectors, transposed=True)

    def _store_weighted_keys(self, head: jax.Array, weights: jax.Array) -> None:
        """Stores `weights @ keys`. bfloat16 has too few bits for the weights, so those go in two parts."""
        keys = self.buffers.keys
        high = lax.bitcast_convert_type(lax.bitcast_convert_type(weights, jnp.int32) & _BFLOAT16_BITS, jnp.float32)
        parts = [self.warpgroup.as_left(part, keys.dtype) for part in (high, weights - high)]
        width = swizzle_width(keys.shape[1])

        @pl.loop(0, keys.shape[1] // width)  # all columns at once would spill
        def store_columns(index: jax.Array) -> None:
            sums = self.warpgroup.sums(CHUNK_LEN, width).filled(0)
            for part in parts:
                sums = self.warpgroup.multiply(sums, part, keys.at[:, pl.ds(index * width, width)])
            self._store(self.prepared.to_state, head, sums, index * width)

    def _store(self, stack: Ref, head: jax.Array, matrix: jax.Array, first_column: jax.Array | int = 0) -> None:
        fragment = self._square.resized(*matrix.shape)
        is_token = fragment.indices(0) < self.num_tokens
        fragment.scatter(stack, (head, self.first_token, first_column), matrix, is_token, along=(1, 2))
