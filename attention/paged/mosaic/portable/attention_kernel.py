"""The prefill and decode kernels. Both are one persistent body, with different rows and lists of work.

A task's rows are some tokens of one request times the heads of a query group, so each key and value is read once for
the group. With 64 rows or more, the four warps divide them. With fewer, as in most decodes, they divide the keys for
the scores and the columns for the results, so that no warp reads what another does. The scores then pass through shared
memory, and each warp computes the softmax of whole rows.

Barriers. A task's step s lives in stage s % stages of the rings, and is one group of copies.
- A task starts with a `sync`, since other warps may still read the last task's tiles. It then copies its queries and
  its first stages - 1 steps.
- Step s awaits its own copies and syncs. All warps are then done with step s - 1, whose stage takes the step
  stages - 1 ahead. A step past the task's end copies nothing, and is an empty group.
- The dequantized tiles of an FP8 cache and the exchanged scores are written after that `sync`, and read after another.
- Tasks share nothing that is written: a request's splits only read its queries, and the merge kernel replaces them.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ....kernels.fragment import Fragment
from ....kernels.mosaic import ROWS, WARPS, across_columns
from ....kernels.pallas import Ref, largest_divisor, opaque_zero, round_up
from ....kernels.warpgroup import WARP_ROWS, Shared, Warpgroup, launch
from ....metadata import AttentionMetadata
from ...backend import QueryBuffer
from ...config import AttentionConfig
from ...grids import MAX_BLOCKS_PER_SM, Grid
from ...tasks import KernelInputs, Task, for_each_task, tile_range
from ...tiles import Tile
from ...work import WHOLE
from ..softmax import RowStats, Softmax, normalise
from .dequantize import dequantize

_WARP_COLUMNS = 8  # of one product
_PRODUCT_DEPTH = 16
_LEAST_TILE = 1024  # elements: 16 bytes for each thread


class TaskShape(NamedTuple):
    tile: Tile
    tokens: int  # at most
    heads: int
    blocks_per_sm: int = MAX_BLOCKS_PER_SM  # a card with room for one runs the second after it

    @property
    def rows(self) -> int:
        """The rows that are computed: enough for each warp that they don't occupy to have keys of its own."""
        least = WARP_ROWS * max(1, WARPS * _WARP_COLUMNS // self.tile.context)
        return max(pl.next_power_of_2(self.tokens * self.heads), least)


class TaskBuffers(NamedTuple):
    queries: Ref  # [rows, width]
    rings: tuple[Ref, ...]  # [stages, context tile, width] of keys and of values, as the cache stores them
    dequantized: tuple[Ref, ...]  # [context tile, width] of keys and of values; empty unless the cache is FP8
    scores: Ref | None  # [rows, context tile] float32; None if the warps divide the rows


def prefill_shape(config: AttentionConfig, metadata: AttentionMetadata) -> TaskShape:
    tile = config.chosen_tiles.prefill
    heads = largest_divisor(config.group_size, tile.rows)
    return TaskShape(tile, min(tile.rows // heads, metadata.num_tokens), heads)


def decode_shape(config: AttentionConfig, metadata: AttentionMetadata) -> TaskShape:
    tile = config.chosen_tiles.decode
    tokens = metadata.decode_query_len
    return TaskShape(tile, tokens, largest_divisor(config.group_size, tile.rows // tokens))


def launch_attention(
    config: AttentionConfig,
    shape: TaskShape,
    grid: Grid,
    batch: KernelInputs,
    buffer: QueryBuffer,
    partial_types: QueryBuffer | None,
    starts_next: bool,
) -> QueryBuffer:
    def kernel(warpgroup: Warpgroup, batch: KernelInputs, partials: QueryBuffer | None, buffers: TaskBuffers) -> None:
        def perform(task: Task) -> None:
            attention = _TaskAttention(config, shape, warpgroup, batch, buffers, task)
            results, lse = attention.attend(buffer.data)
            if partials is None:
                attention.store(buffer, (), task.first_token, results, lse)
                return
            lax.cond(
                task.partial == WHOLE,
                lambda: attention.store(buffer, (), task.first_token, results, lse),
                lambda: attention.store(partials, (task.partial,), 0, results, lse),
            )

        for_each_task(config, batch, grid, warpgroup.block[0], perform)

    tile = shape.tile
    # Columns of zeros give each warp the same number, and each thread whole runs of a tile.
    width = round_up(config.head_dim, max(WARPS * _WARP_COLUMNS, _LEAST_TILE // tile.context))
    # Codes are half as large, so twice as many stages fit beside the dequantized tiles.
    stages = 2 * (tile.stages - 1) if config.has_fp8_cache else tile.stages
    buffers = TaskBuffers(
        queries=Shared((shape.rows, width), config.dtype),
        rings=(Shared((stages, tile.context, width), config.cache_dtype),) * 2,
        dequantized=(Shared((tile.context, width), config.dtype),) * 2 if config.has_fp8_cache else (),
        scores=Shared((shape.rows, tile.context), jnp.float32, 4 * _WARP_COLUMNS) if shape.rows < ROWS else None,
    )
    name = "prefill_kernel" if partial_types is None else "decode_kernel"
    return launch(
        kernel, config.target, (grid.num_blocks,), batch, partial_types, buffers, name=name, starts_next=starts_next
    )


@dataclasses.dataclass(frozen=True)
class _TaskAttention:
    config: AttentionConfig
    shape: TaskShape
    warpgroup: Warpgroup
    batch: KernelInputs
    buffers: TaskBuffers
    task: Task

    @property
    def _results(self) -> Fragment:
        return self.warpgroup.sums(*self.buffers.queries.shape)

    def attend(self, queries: Ref) -> tuple[jax.Array, jax.Array]:
        """Returns the task's [rows, width] results, and their [rows] log-sum-exp."""
        warpgroup, task = self.warpgroup, self.task
        tile_len = self.shape.tile.context
        tiles = tile_range(self.config, task, tile_len)
        stages = self.buffers.rings[0].shape[0]
        softmax = self._softmax()
        last_seen = task.first_position if self.config.is_causal else task.context_end - 1  # by the first token

        def fetch(tile: jax.Array, pages: tuple[jax.Array, ...]) -> None:
            pl.when(tile < tiles.end)(lambda: self._copy_context(lax.rem(tile - tiles.start, stages), *pages))
            warpgroup.commit_copies()

        # All look-ups come before any copy, so that their latencies overlap.
        first_pages = [self._look_up(tiles.start + step) for step in range(stages - 1)]
        warpgroup.sync()
        self._copy_queries(queries)
        for step, pages in enumerate(first_pages):
            fetch(tiles.start + step, pages)

        def add_tile(tile: jax.Array, carry: tuple[jax.Array, RowStats]) -> tuple[jax.Array, RowStats]:
            weighted, stats = carry
            later_pages = self._look_up(tile + stages - 1)
            warpgroup.await_copies(stages - 2)
            warpgroup.sync()
            fetch(tile + stages - 1, later_pages)
            keys, values = self._tiles(lax.rem(tile - tiles.start, stages))
            scores = softmax.cap(self._products(keys))
            is_clear = (tile >= tiles.clear_start) & (tile < tiles.clear_end)
            scores = lax.cond(is_clear, lambda: scores, lambda: softmax.mask(scores, last_seen - tile * tile_len))
            stats, weights, decay = softmax.update(stats, scores)
            dtype = self.config.dtype
            weights = warpgroup.as_left(weights, dtype) if self.buffers.scores is None else weights.astype(dtype)
            return warpgroup.multiply(weighted * across_columns(decay, weighted.shape), weights, values), stats

        start = self._results.filled(0), softmax.start(self._sinks(), task.counts_sinks)
        return normalise(*lax.fori_loop(tiles.start, tiles.end, add_tile, start))

    def store(
        self,
        target: QueryBuffer,
        leading: tuple[jax.Array | int, ...],  # indices in front of the token's
        first_token: jax.Array | int,
        results: jax.Array,
        lse: jax.Array,
    ) -> None:
        fragment = self._results
        token, head, is_real = self._locate(fragment.per_row)
        is_stored = across_columns(is_real, fragment.shape) & (fragment.indices(1) < self.config.head_dim)
        fragment.scatter(target.data, (*leading, first_token + token, head, 0), results, is_stored)
        if target.lse is not None:
            fragment.per_row.scatter(target.lse, (*leading, first_token + token, head), lse, is_real, along=())

    def _locate(self, rows: Fragment) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each row's token in the task, its head, and whether it is real."""
        # Otherwise the rows' addresses would be computed once for all tasks, in registers that the loop needs.
        row = rows.indices() + opaque_zero(self.task.num_tokens)
        token = lax.div(row, jnp.int32(self.shape.heads))
        head = self.task.head_group * self.shape.heads + lax.rem(row, jnp.int32(self.shape.heads))
        return token, head, token < self.task.num_tokens

    def _softmax(self) -> Softmax:
        shape = self.shape.rows, self.shape.tile.context
        if self.buffers.scores is None:
            return Softmax(self.config, self.warpgroup.sums(*shape), _WARP_COLUMNS, self.shape.heads)
        return Softmax(self.config, self.warpgroup.left(*shape), _PRODUCT_DEPTH, self.shape.heads)

    def _sinks(self) -> jax.Array | None:
        if self.batch.sinks is None:
            return None
        rows = self._results.per_row
        _, head, is_real = self._locate(rows)
        return rows.gather(self.batch.sinks, (head,), is_real, along=())

    def _copy_queries(self, queries: Ref) -> None:
        token, head, is_real = self._locate(self.warpgroup.rows_of(self.buffers.queries))
        index = self.task.first_token + token, head, 0
        self.warpgroup.copy(queries, index, is_real, self.config.head_dim, self.buffers.queries)

    def _look_up(self, tile: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each key's page and its place there, and whether it is in the context."""
        rows = self.warpgroup.rows_of(self.buffers.rings[0])
        position = tile * self.shape.tile.context + rows.indices()
        is_real = (position >= self.task.context_start) & (position < self.task.context_end)
        page_size = jnp.uint32(self.config.page_size)
        entry, offset = (part(position.astype(jnp.uint32), page_size).astype(jnp.int32) for part in (lax.div, lax.rem))
        return rows.gather(self.batch.page_table, (self.task.table_row, entry), is_real, along=()), offset, is_real

    def _copy_context(self, stage: jax.Array, pages: jax.Array, offsets: jax.Array, is_real: jax.Array) -> None:
        kv_head = lax.div(self.task.head_group * self.shape.heads, jnp.int32(self.config.group_size))
        index = self.batch.first_page[0] + pages, kv_head, offsets, 0
        for pool, ring in zip((self.batch.keys, self.batch.values), self.buffers.rings, strict=True):
            self.warpgroup.copy(pool, index, is_real, self.config.head_dim, ring, stage)

    def _tiles(self, stage: jax.Array) -> tuple[Ref, ...]:
        """Returns the [context tile, width] keys and values of a stage that has landed, in the config's type."""
        if not self.buffers.dequantized:
            return tuple(ring.at[stage] for ring in self.buffers.rings)
        for ring, tile in zip(self.buffers.rings, self.buffers.dequantized, strict=True):
            dequantize(self.warpgroup, ring.at[stage], tile)
        self.warpgroup.sync()
        return self.buffers.dequantized

    def _products(self, keys: Ref) -> jax.Array:
        """Returns the products of the queries with a tile of keys, in the softmax's fragment."""
        warpgroup = self.warpgroup
        products = warpgroup.sums(self.shape.rows, self.shape.tile.context)
        scores = warpgroup.multiply(products.filled(0), self.buffers.queries, keys, transposed=True)
        if self.buffers.scores is None:
            return scores
        products.store(self.buffers.scores, scores)
        warpgroup.sync()
        return self._softmax().scores.load(self.buffers.scores)
