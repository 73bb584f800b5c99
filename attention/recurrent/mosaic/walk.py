"""Prefill's second kernel. A block walks one request's chunks, with 64 rows of one head's state in its registers.

The state stays in float32, and is rounded only as an operand. It is every product's left operand or its sums, so tokens
are the columns of the results, and all right operands come from memory.

A chunk has two halves: the first reads the state, and the second adds the errors to the outputs and the state.

Barriers. Each half has its own rings, of one stage or two, and is one group of copies.
- A block starts by copying 2 * stages - 1 halves.
- Each half awaits its own copies and calls `sync_operands`. All warps are then done with the half before it, whose
  stage takes the next copies. A half past the request's end copies nothing, and is an empty group.
- A chunk's values have landed before their outputs replace them. No two blocks touch the same rows of a state or of the
  values.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...kernels.mosaic import ROWS, across_rows
from ...kernels.pallas import Ref
from ...kernels.warpgroup import Product, Shared, Warpgroup, launch, shared_bytes
from ..config import ScanShape
from ..work import LayerScan, Runs, ScanTokens, run_at
from .prepare import CHUNK_LEN, Prepared, copy_vectors, key_width, operand_type


class _Inputs(NamedTuple):
    tokens: ScanTokens  # only the queries and keys
    prepared: Prepared
    prefills: Runs
    first_chunks: Ref  # [runs] of each, among the prepared ones
    first_row: Ref  # [1]


class _Rings(NamedTuple):
    """Each is [stages, CHUNK_LEN, columns], but for the decays. The last two are the second half's."""

    queries: Ref
    keys: Ref | None  # None: there is no delta rule
    values: Ref
    decays: Ref  # [stages, 2, CHUNK_LEN]
    to_outputs: Ref
    to_state: Ref  # the keys, if there is no delta rule


def walk(
    warpgroup_type: type[Warpgroup], layer: LayerScan, prepared: Prepared, prefills: Runs
) -> tuple[jax.Array, jax.Array]:
    """Returns the values with the prefilling requests' replaced by outputs, and the new pool."""
    shape, backend, tokens, pool, first_row = layer
    parts_per_head = pl.cdiv(shape.value_dim, ROWS)
    buffer_ref = jax.new_ref(tokens.values)
    pool_ref = jax.new_ref(pool)

    def scan_prefill_kernel(warpgroup: Warpgroup, inputs: _Inputs, _: None, rings: _Rings) -> None:
        index, part = warpgroup.block

        @pl.when(index < inputs.prefills.total[0])
        def walk_request() -> None:
            run = run_at(inputs.prefills, index)
            place = inputs.first_chunks[index], lax.div(part, parts_per_head), lax.rem(part, parts_per_head) * ROWS
            _Walk(shape, warpgroup, inputs, buffer_ref, rings, run, *place).update(pool_ref)

    counts = -(-prefills.num_tokens // CHUNK_LEN)
    vectors = ScanTokens(tokens.queries, tokens.keys, None, None, None)
    inputs = _Inputs(vectors, prepared, prefills, jnp.cumsum(counts) - counts, first_row[None])
    rings = _declare_rings(shape, stages=2)
    if shared_bytes(rings) > warpgroup_type.max_shared_bytes:
        rings = _declare_rings(shape, stages=1)
    grid = len(counts), shape.num_heads * parts_per_head
    launch(scan_prefill_kernel, backend.gpu, grid, inputs, (), rings, warpgroup_type=warpgroup_type)
    return jax.freeze(buffer_ref), jax.freeze(pool_ref)


def _declare_rings(shape: ScanShape, stages: int) -> _Rings:
    vectors = Shared((stages, CHUNK_LEN, key_width(shape)), operand_type(shape))
    return _Rings(
        queries=vectors,
        keys=vectors if shape.has_delta_rule else None,
        values=Shared((stages, CHUNK_LEN, ROWS), jnp.float32),
        decays=Shared((stages, 2, CHUNK_LEN), jnp.float32),
        to_outputs=Shared((stages, CHUNK_LEN, CHUNK_LEN), operand_type(shape)),
        to_state=vectors,
    )


@dataclasses.dataclass(frozen=True)
class _Walk:
    shape: ScanShape
    warpgroup: Warpgroup
    inputs: _Inputs
    values: Ref  # [tokens, heads, value_dim], which the outputs replace
    rings: _Rings
    run: Runs
    first_chunk: jax.Array  # among the prepared ones
    head: jax.Array
    first_value: jax.Array  # the first of the block's rows of the state

    @property
    def _stages(self) -> int:
        return self.rings.queries.shape[0]

    @property
    def _end(self) -> jax.Array:
        return self.run.first_token + self.run.num_tokens

    def update(self, pool: Ref) -> None:
        for half in range(2 * self._stages - 1):
            self._fetch(jnp.int32(half // 2), is_first_half=half % 2 == 0)
        fragment = self.warpgroup.sums(ROWS, key_width(self.shape))
        place = self.inputs.first_row[0] + self.run.slot, self.head, self.first_value, 0
        is_row = fragment.indices(0) < self.shape.value_dim - self.first_value
        is_real = is_row & (fragment.indices(1) < self.shape.key_dim)
        state = fragment.gather(pool, place, is_real & (self.run.has_state > 0), along=(-2, -1))
        state = lax.fori_loop(0, lax.div(self.run.num_tokens + (CHUNK_LEN - 1), CHUNK_LEN), self._advance, state)
        fragment.scatter(pool, place, state, is_real, along=(-2, -1))

    def _advance(self, chunk: jax.Array, state: jax.Array) -> jax.Array:
        warpgroup, rings = self.warpgroup, self.rings
        dtype = rings.queries.dtype
        stage = lax.rem(chunk, self._stages)
        by_token = warpgroup.sums(ROWS, CHUNK_LEN)

        def decays(which: int) -> jax.Array:
            return across_rows(by_token.per_column.load(rings.decays.at[stage, which]), by_token.shape)

        self._await_half()
        self._fetch(chunk + self._stages - 1, is_first_half=False)
        rounded = warpgroup.as_left(state, dtype)
        readers = [ring.at[stage] for ring in (rings.queries, rings.keys) if ring is not None]
        reads = [Product(by_token.filled(0), rounded, reader, transposed=True) for reader in readers]
        outputs, *predictions = warpgroup.multiply_all(*reads)
        values = self._load_values(stage)
        if predictions:
            errors = written = warpgroup.as_left(values - decays(0) * predictions[0], dtype)
        else:
            errors, written = warpgroup.as_left(values, dtype), warpgroup.as_left(values * decays(1), dtype)
        outputs *= decays(0)
        state *= rings.decays[stage, 0, CHUNK_LEN - 1]

        self._await_half()
        self._fetch(chunk + self._stages, is_first_half=True)
        outputs, state = warpgroup.multiply_all(
            Product(outputs, errors, rings.to_outputs.at[stage]), Product(state, written, rings.to_state.at[stage])
        )
        start = self.run.first_token + chunk * CHUNK_LEN
        is_row = by_token.indices(0) < self.shape.value_dim - self.first_value
        is_real = is_row & (by_token.indices(1) < self._end - start)
        by_token.scatter(self.values, (start, self.head, self.first_value), outputs, is_real, along=(2, 0))
        return state

    def _await_half(self) -> None:
        self.warpgroup.await_copies(2 * (self._stages - 1))
        self.warpgroup.sync_operands()

    def _load_values(self, stage: jax.Array) -> jax.Array:
        """Returns [ROWS, CHUNK_LEN] values."""
        if self.warpgroup.interpret:
            return self.rings.values[stage].T
        transposed = self.warpgroup.fragment((ROWS, CHUNK_LEN), plgpu.Layout.WGMMA_TRANSPOSED)
        return self.warpgroup.sums(ROWS, CHUNK_LEN).cast(transposed.load(self.rings.values.at[stage].transpose((1, 0))))

    def _fetch(self, chunk: jax.Array, is_first_half: bool) -> None:
        warpgroup, rings = self.warpgroup, self.rings
        tokens, prepared = self.inputs.tokens, self.inputs.prepared
        stage = lax.rem(chunk, self._stages)
        start = self.run.first_token + chunk * CHUNK_LEN

        def copy_by_group(vectors: Ref, ring: Ref) -> None:
            copy_vectors(warpgroup, vectors, lax.div(self.head, self.shape.group_size), start, self._end, ring, stage)

        def copy_prepared(stack: Ref, ring: Ref) -> None:
            token = start + warpgroup.rows_of(ring).indices()
            warpgroup.copy(stack, (self.head, token, 0), token < self._end, ring.shape[2], ring, stage)

        def copy_first_half() -> None:
            copy_by_group(tokens.queries, rings.queries)
            if rings.keys is not None:
                copy_by_group(tokens.keys, rings.keys)
            token = start + warpgroup.rows_of(rings.values).indices()
            index, num_values = (token, self.head, self.first_value), self.values.shape[2] - self.first_value
            warpgroup.copy(self.values, index, token < self._end, num_values, rings.values, stage)
            which = warpgroup.rows_of(rings.decays).indices()
            place = self.first_chunk + chunk, self.head, which, 0
            warpgroup.copy(prepared.decays, place, which < 2, CHUNK_LEN, rings.decays, stage)

        def copy_second_half() -> None:
            copy_prepared(prepared.to_outputs, rings.to_outputs)
            if prepared.to_state is None:
                copy_by_group(tokens.keys, rings.to_state)
            else:
                copy_prepared(prepared.to_state, rings.to_state)

        pl.when(start < self._end)(copy_first_half if is_first_half else copy_second_half)
        warpgroup.commit_copies()
