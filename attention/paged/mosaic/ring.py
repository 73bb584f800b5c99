"""Streams a task's context from the pages through a ring of tiles in shared memory.

Barriers, the same for keys and for values. Step s of each task lives in stage s % stages.
- `ready[stage]` gets one arrival per copy. Each compute warpgroup waits for it once per step, before its wgmma.
- A compute warpgroup calls `release` for every step, once that wgmma has finished.
- With a producer, `release` arrives on `free[stage]`, and the producer waits there before every fill. So it can fetch
  the next task's tiles while this one's are in use. Each compute warpgroup starts with an arrival for every stage
  (`open_ring`), and the producer ends with a wait for every stage (`close_ring`), so each arrival is awaited.
- Without a producer, `release` refills the stage itself, if the task has a step s + stages. A task then starts on an
  idle ring.
- A tile of values that reaches outside the context arrives on `edge` instead. Whoever fetched it waits there, zeroes
  the rows outside, commits, and only then makes the arrivals on `ready`.

Where warpgroups divide a head's columns, a tile of values is stored as their parts, one below the other. Each part of
each page is a copy, and all parts of a stage share its barriers.
"""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..config import AttentionConfig
from ..tasks import KernelInputs, Ref, Task, TileRange
from ..tiles import Tile
from .layouts import MATRIX, ROWS, indices, swizzle_width, swizzled


class RingBuffers(NamedTuple):
    tiles: Ref  # [stages, parts * context tile, head_dim / parts]; keys have one part
    ready: Ref  # [stages]
    free: Ref | None  # [stages]; None without a producer
    edge: Ref | None  # None for keys, whose stray rows are masked out of the scores


def ring_scratch(
    config: AttentionConfig, tile: Tile, consumers: int, has_producer: bool, column_parts: int
) -> tuple[RingBuffers, RingBuffers]:
    """For keys and for values."""

    def buffers(parts: int, swizzle: int, has_edge: bool) -> RingBuffers:
        copies = parts * max(1, tile.context // config.page_size)
        return RingBuffers(
            tiles=swizzled((tile.stages, parts * tile.context, config.head_dim // parts), config.dtype, swizzle),
            ready=plgpu.Barrier(num_arrivals=copies, num_barriers=tile.stages),
            free=plgpu.Barrier(num_arrivals=consumers, num_barriers=tile.stages) if has_producer else None,
            edge=plgpu.Barrier(num_arrivals=copies) if has_edge else None,
        )

    keys = buffers(1, swizzle_width(config.head_dim), has_edge=False)
    return keys, buffers(column_parts, swizzle_width(config.head_dim, tile.context), has_edge=True)


def open_ring(buffers: RingBuffers) -> None:
    assert buffers.free is not None
    for stage in range(buffers.tiles.shape[0]):
        plgpu.barrier_arrive(buffers.free.at[stage])


def close_ring(buffers: RingBuffers) -> None:
    assert buffers.free is not None
    for stage in range(buffers.tiles.shape[0]):
        plgpu.barrier_wait(buffers.free.at[stage])


@dataclasses.dataclass(frozen=True)
class Ring:
    pool: Ref  # the keys or the values
    buffers: RingBuffers
    batch: KernelInputs
    task: Task
    tiles: TileRange
    kv_head: jax.Array
    part: jax.Array | int = 0  # of the columns, which `tile` and `wait` return

    @property
    def stages(self) -> int:
        return self.buffers.tiles.shape[0]

    @property
    def width(self) -> int:
        return self.buffers.tiles.shape[2]

    @property
    def num_parts(self) -> int:
        return self.pool.shape[3] // self.width

    @property
    def tile_len(self) -> int:
        return self.buffers.tiles.shape[1] // self.num_parts

    @property
    def num_steps(self) -> jax.Array:
        return self.tiles.end - self.tiles.start

    def tile(self, step: jax.Array) -> Ref:
        """[context tile, width] of a step that has been awaited."""
        return self.buffers.tiles.at[self._stage(step), pl.ds(self.part * self.tile_len, self.tile_len)]

    def wait(self, step: jax.Array) -> Ref:
        plgpu.barrier_wait(self.buffers.ready.at[self._stage(step)])
        return self.tile(step)

    def wait_for_next(self, step: jax.Array) -> None:
        @pl.when(step + 1 < self.num_steps)
        def wait() -> None:
            self.wait(step + 1)

    def release(self, step: jax.Array) -> None:
        if self.buffers.free is None:
            pl.when(step + self.stages < self.num_steps)(lambda: self.fetch(step + self.stages))
        else:
            plgpu.barrier_arrive(self.buffers.free.at[self._stage(step)])

    def fetch(self, step: jax.Array) -> None:
        stage = self._stage(step)
        tile_len = self.tile_len
        task = self.task
        page_size = self.pool.shape[2]
        first_position = (self.tiles.start + step) * tile_len
        copy_len = min(page_size, tile_len)
        tile = self.buffers.tiles.at[stage]
        ready = self.buffers.ready.at[stage]

        # All look-ups come before any copy or wait, so that their latencies overlap.
        first_page = self.batch.first_page[0]
        pages = []
        for row in range(0, tile_len, copy_len):
            # Table entries outside the context may be anything, so the nearest page inside stands in for them.
            inside = jnp.minimum(jnp.maximum(first_position + row, task.context_start), task.context_end - 1)
            pages.append(first_page + self.batch.page_table[task.table_row, lax.div(inside, jnp.int32(page_size))])
        offset = 0 if page_size == copy_len else (self.tiles.start + step) % (page_size // tile_len) * tile_len
        copies = list(itertools.product(range(self.num_parts), pages))

        def copy(barrier: Ref) -> None:
            for index, (part, page) in enumerate(copies):
                source = self.pool.at[page, self.kv_head, pl.ds(offset, copy_len), pl.ds(part * self.width, self.width)]
                plgpu.copy_gmem_to_smem(source, tile.at[pl.ds(index * copy_len, copy_len)], barrier)

        if (free := self.buffers.free) is not None:
            plgpu.barrier_wait(free.at[stage])
        if (edge := self.buffers.edge) is None:
            copy(ready)
            return

        def copy_and_clear() -> None:
            copy(edge)
            plgpu.barrier_wait(edge)
            _zero_outside(tile, tile_len, task.context_start - first_position, task.context_end - first_position)
            for _ in copies:
                plgpu.barrier_arrive(ready)

        is_edge = (first_position < task.context_start) | (first_position + tile_len > task.context_end)
        lax.cond(is_edge, copy_and_clear, lambda: copy(ready))

    def _stage(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(self.stages))


def fetch_steps(keys: Ring, values: Ring, count: jax.Array) -> None:
    """Keys run a step ahead, which is the order of their use. Otherwise a ring of one stage would deadlock."""

    @pl.loop(0, count + 1)
    def fetch(step: jax.Array) -> None:
        pl.when(step < count)(lambda: keys.fetch(step))
        pl.when(step > 0)(lambda: values.fetch(step - 1))


def _zero_outside(tile: Ref, tile_len: int, start: jax.Array, end: jax.Array) -> None:
    """A weight of zero is not enough for those rows: they may hold NaN. In pieces, as a producer has few registers."""
    num_rows, num_columns = tile.shape
    height = min(ROWS, num_rows)  # less only in the interpreter, where one warpgroup may take a wide head whole
    width = swizzle_width(num_columns, tile_len)

    @pl.loop(0, num_rows // height * (num_columns // width))
    def clear_piece(index: jax.Array) -> None:
        row = lax.div(index, jnp.int32(num_columns // width)) * height
        column = lax.rem(index, jnp.int32(num_columns // width))
        rows = indices((height, width), 0) + row
        if num_rows > tile_len:
            rows &= tile_len - 1  # within its part
        piece = tile.at[pl.ds(row, height), pl.ds(column * width, width)]
        piece[...] = jnp.where((rows >= start) & (rows < end), plgpu.load(piece, layout=MATRIX), 0)

    plgpu.commit_smem()
