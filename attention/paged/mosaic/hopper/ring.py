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

fp8_ring.py has what differs for an FP8 cache.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....kernels.fragment import wgmma_sums
from ....kernels.mosaic import MATRIX, ROWS, swizzle_width, swizzled
from ....kernels.pallas import Ref
from ...config import AttentionConfig
from ...tasks import KernelInputs, Task, TileRange
from ...tiles import Tile


class RingBuffers(NamedTuple):
    tiles: Ref  # [stages, parts * context tile, head_dim / parts]; keys have one part
    ready: Ref  # [stages]; fp8_ring.py has none without a producer
    free: Ref | None  # [stages]; None without a producer
    edge: Ref | None  # None for keys, whose stray rows are masked out of the scores, and for an FP8 cache


def ring_scratch(
    config: AttentionConfig, tile: Tile, consumers: int, has_producer: bool, column_parts: int
) -> tuple[RingBuffers, RingBuffers]:
    """Declares the rings of keys and of values."""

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
    def copy_len(self) -> int:
        return min(self.pool.shape[2], self.tile_len)

    @property
    def num_steps(self) -> jax.Array:
        return self.tiles.end - self.tiles.start

    def tile(self, step: jax.Array) -> Ref:
        """Returns the [context tile, width] of a step that has been awaited."""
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
        tile = self.buffers.tiles.at[stage]
        ready = self.buffers.ready.at[stage]
        copy = self.look_up(step)
        if (free := self.buffers.free) is not None:
            plgpu.barrier_wait(free.at[stage])
        if (edge := self.buffers.edge) is None:
            copy(tile, ready)
            return

        def copy_and_clear() -> None:
            copy(tile, edge)
            plgpu.barrier_wait(edge)
            zero_outside(tile, self.tile_len, *self.context_rows(step))
            plgpu.commit_smem()
            for _ in range(self.num_parts * self.tile_len // self.copy_len):
                plgpu.barrier_arrive(ready)

        lax.cond(self.is_edge(step), copy_and_clear, lambda: copy(tile, ready))

    def look_up(self, step: jax.Array) -> Callable[[Ref, Ref], None]:
        """Looks up a step's pages. Returns a function that starts their copies, given a tile and a barrier."""
        task = self.task
        tile_len = self.tile_len
        copy_len = self.copy_len
        page_size = self.pool.shape[2]
        first_position = self._first_position(step)

        # All look-ups come before any copy or wait, so that their latencies overlap.
        first_page = self.batch.first_page[0]
        pages = []
        for row in range(0, tile_len, copy_len):
            # Table entries outside the context may be anything, so the nearest page inside stands in for them.
            inside = jnp.minimum(jnp.maximum(first_position + row, task.context_start), task.context_end - 1)
            pages.append(first_page + self.batch.page_table[task.table_row, lax.div(inside, jnp.int32(page_size))])
        offset = 0 if page_size == copy_len else (self.tiles.start + step) % (page_size // tile_len) * tile_len

        def copy(tile: Ref, barrier: Ref) -> None:
            for index, (part, page) in enumerate(itertools.product(range(self.num_parts), pages)):
                source = self.pool.at[page, self.kv_head, pl.ds(offset, copy_len), pl.ds(part * self.width, self.width)]
                plgpu.copy_gmem_to_smem(source, tile.at[pl.ds(index * copy_len, copy_len)], barrier)

        return copy

    def is_edge(self, step: jax.Array) -> jax.Array:
        """Returns whether the step's tile reaches outside the context."""
        first_position = self._first_position(step)
        return (first_position < self.task.context_start) | (first_position + self.tile_len > self.task.context_end)

    def context_rows(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns where the context starts and ends, counted from the first row of the step's tile."""
        first_position = self._first_position(step)
        return self.task.context_start - first_position, self.task.context_end - first_position

    def _first_position(self, step: jax.Array) -> jax.Array:
        return (self.tiles.start + step) * self.tile_len

    def _stage(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(self.stages))


def fetch_steps(keys: Ring, values: Ring, count: jax.Array) -> None:
    """Fetches `count` steps in the order of their use, with keys a step ahead. Otherwise one stage would deadlock."""

    @pl.loop(0, count + 1)
    def fetch(step: jax.Array) -> None:
        pl.when(step < count)(lambda: keys.fetch(step))
        pl.when(step > 0)(lambda: values.fetch(step - 1))


def zero_outside(tile: Ref, tile_len: int, start: jax.Array, end: jax.Array) -> None:
    """Zeroes the rows outside [start, end), which may hold NaN that a weight of zero would keep. The caller commits.

    The tile is cleared in pieces, as a producer has few registers.
    """
    num_rows, num_columns = tile.shape
    height = min(ROWS, num_rows)  # less only in the interpreter, where one warpgroup may take a wide head whole
    width = swizzle_width(num_columns, tile_len)

    @pl.loop(0, num_rows // height * (num_columns // width))
    def clear_piece(index: jax.Array) -> None:
        row = lax.div(index, jnp.int32(num_columns // width)) * height
        column = lax.rem(index, jnp.int32(num_columns // width))
        rows = wgmma_sums((height, width)).indices(0) + row
        if num_rows > tile_len:
            rows &= tile_len - 1  # within its part
        piece = tile.at[pl.ds(row, height), pl.ds(column * width, width)]
        piece[...] = jnp.where((rows >= start) & (rows < end), plgpu.load(piece, layout=MATRIX), 0)
