"""The loop that both attention kernels run: a tile of queries against one request's pages, with an online softmax.

Barriers: tile t of the context lives in stage t % STAGES. Each of its page copies arrives once on that stage's
`keys_ready` or `values_ready`, and the tile is awaited exactly once, before its wgmma. A stage is refilled only after
both of its wgmmas have been read back, which waits for them. Only tiles that will be awaited are fetched, so the
loop leaves no copy in flight and the barriers can serve the next request.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..cache import PagedCache
from ..metadata import AttentionMetadata
from .compat import Ref
from .tiles import MATRIX, PER_ROW, across_columns, indices, swizzled

TILE_LEN = 64
STAGES = 2
# Finite, so that a row with nothing to see gets no NaN from inf - inf.
_MASKED = -1e30

type Softmax = tuple[jax.Array, jax.Array, jax.Array]  # weighted values, and each row's peak score and total weight


class Batch(NamedTuple):
    """The cache and the metadata as kernel inputs: arrays outside a kernel, and refs to global memory inside."""

    keys: Ref
    values: Ref
    first_page: Ref
    page_table: Ref
    table_rows: Ref
    query_starts: Ref
    seq_lens: Ref
    is_prefilling: Ref

    @classmethod
    def of(cls, cache: PagedCache, metadata: AttentionMetadata, layer: jax.Array) -> "Batch":
        return cls(
            cache.keys,
            cache.values,
            cache.first_page(layer)[None],
            metadata.page_table,
            metadata.table_rows,
            metadata.query_starts,
            metadata.seq_lens,
            metadata.is_prefilling.astype(jnp.int32),
        )


class Ring(NamedTuple):
    """Shared memory for the tiles in flight, and its barriers."""

    keys: Ref
    values: Ref
    keys_ready: Ref
    values_ready: Ref

    @classmethod
    def scratch(cls, cache: PagedCache) -> "Ring":
        tiles = swizzled((STAGES, TILE_LEN, cache.keys.shape[-1]), cache.keys.dtype)
        ready = plgpu.Barrier(num_arrivals=max(1, TILE_LEN // cache.page_size), num_barriers=STAGES)
        return cls(tiles, tiles, ready, ready)


def attend_context(
    queries: Ref,  # [ROWS, head_dim] swizzled shared memory, ready to be read
    positions: jax.Array,  # [ROWS, TILE_LEN] the position of each row's query, repeated along the row
    context_len: jax.Array,  # at least 1; a row whose position isn't under it gives a meaningless result
    req: jax.Array,
    kv_head: jax.Array,
    batch: Batch,
    ring: Ring,
) -> jax.Array:
    """[ROWS, head_dim] float32 causal attention."""
    (rows, head_dim), page_size = queries.shape, batch.keys.shape[2]
    copy_len = min(page_size, TILE_LEN)
    num_tiles = pl.cdiv(context_len, TILE_LEN)
    table_row, first_page = batch.table_rows[req], batch.first_page[0]
    last_entry = (context_len - 1) // page_size

    def fetch(tile: jax.Array) -> None:
        stage = tile % STAGES
        for row in range(0, TILE_LEN, copy_len):
            position = tile * TILE_LEN + row
            # Entries past the context may be anything, so the last page stands in for them.
            page = first_page + batch.page_table[table_row, jnp.minimum(position // page_size, last_entry)]
            offset = 0 if page_size == copy_len else tile % (page_size // TILE_LEN) * TILE_LEN
            source, target = (page, kv_head, pl.ds(offset, copy_len)), (stage, pl.ds(row, copy_len))
            plgpu.copy_gmem_to_smem(batch.keys.at[source], ring.keys.at[target], ring.keys_ready.at[stage])
            plgpu.copy_gmem_to_smem(batch.values.at[source], ring.values.at[target], ring.values_ready.at[stage])

    def add_tile(tile: jax.Array, carry: Softmax) -> Softmax:
        weighted, peak, total = carry
        stage, first_position = tile % STAGES, tile * TILE_LEN
        plgpu.barrier_wait(ring.keys_ready.at[stage])
        scores = _multiply(queries, ring.keys.at[stage].transpose((1, 0)), None)
        scores *= math.log2(math.e) / math.sqrt(head_dim)
        scores = jnp.where(indices(scores.shape, 1) + first_position <= positions, scores, _MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - across_columns(new_peak, scores.shape)), jnp.exp2(peak - new_peak)

        values = ring.values.at[stage]
        plgpu.barrier_wait(ring.values_ready.at[stage])

        # A weight of zero is not enough for slots past the end: they may hold NaN.
        @pl.when(first_position + TILE_LEN > context_len)
        def clear_unwritten_values() -> None:
            is_written = indices(values.shape, 0) < context_len - first_position
            values[...] = jnp.where(is_written, plgpu.load(values, layout=MATRIX), 0)
            plgpu.commit_smem()

        weighted = _multiply(weights.astype(values.dtype), values, weighted * across_columns(decay, weighted.shape))
        pl.when(tile + STAGES < num_tiles)(lambda: fetch(tile + STAGES))
        return weighted, new_peak, total * decay + weights.sum(axis=1)

    def filled(shape: tuple[int, ...], value: float, layout: Any) -> jax.Array:
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    pl.loop(0, jnp.minimum(num_tiles, STAGES))(fetch)
    start = filled((rows, head_dim), 0, MATRIX), filled((rows,), _MASKED, PER_ROW), filled((rows,), 0, PER_ROW)
    weighted, _, total = lax.fori_loop(0, num_tiles, add_tile, start)
    return weighted * across_columns(1 / total, weighted.shape)


def _multiply(left: Ref, right: Ref, addend: jax.Array | None) -> jax.Array:
    """left @ right, plus the addend if there is one. The wgmma has finished when this returns."""

    def product(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    if addend is None:
        return pl.run_scoped(product, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, left, right))(plgpu.ACC.init(addend))
