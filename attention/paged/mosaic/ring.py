"""Streams a task's context from the pages through a ring of tiles in shared memory.

Barriers, the same for keys and for values. Step s of each task lives in stage s % stages.
- `ready[stage]` gets one arrival per page copy. Each compute warpgroup waits for it once per step, before its wgmma.
- A compute warpgroup calls `release` for every step, once that wgmma has finished.
- With a producer, `release` arrives on `free[stage]`, and the producer waits there before every fill. So it can fetch
  the next task's tiles while this one's are in use. Each compute warpgroup starts with an arrival for every stage
  (`open_ring`), and the producer ends with a wait for every stage (`close_ring`), so each arrival is awaited.
- Without a producer, `release` refills the stage itself, if the task has a step s + stages. A task then starts on an
  idle ring.
- A tile of values that reaches outside the context arrives on `edge` instead. Whoever fetched it waits there, zeroes
  the rows outside, commits, and only then makes the arrivals on `ready`.
"""

import dataclasses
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
    tiles: Ref  # [stages, context tile, head_dim]
    ready: Ref  # [stages]
    free: Ref | None  # [stages]; None without a producer
    edge: Ref | None  # None for keys, whose stray rows are masked out of the scores


def ring_scratch(
    config: AttentionConfig, tile: Tile, consumers: int, has_producer: bool
) -> tuple[RingBuffers, RingBuffers]:
    """For keys and for values."""
    copies = max(1, tile.context // config.page_size)
    keys = RingBuffers(
        tiles=swizzled((tile.stages, tile.context, config.head_dim), config.dtype),
        ready=plgpu.Barrier(num_arrivals=copies, num_barriers=tile.stages),
        free=plgpu.Barrier(num_arrivals=consumers, num_barriers=tile.stages) if has_producer else None,
        edge=None,
    )
    return keys, keys._replace(edge=plgpu.Barrier(num_arrivals=copies))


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

    @property
    def stages(self) -> int:
        return self.buffers.tiles.shape[0]

    @property
    def num_steps(self) -> jax.Array:
        return self.tiles.end - self.tiles.start

    def tile(self, step: jax.Array) -> Ref:
        """[context tile, head_dim] of a step that has been awaited."""
        return self.buffers.tiles.at[self._stage(step)]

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
        tile_len = self.buffers.tiles.shape[1]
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

        def copy(barrier: Ref) -> None:
            for index, page in enumerate(pages):
                source = self.pool.at[page, self.kv_head, pl.ds(offset, copy_len)]
                plgpu.copy_gmem_to_smem(source, tile.at[pl.ds(index * copy_len, copy_len)], barrier)

        if (free := self.buffers.free) is not None:
            plgpu.barrier_wait(free.at[stage])
        if (edge := self.buffers.edge) is None:
            copy(ready)
            return

        def copy_and_clear() -> None:
            copy(edge)
            plgpu.barrier_wait(edge)
            _zero_outside(tile, task.context_start - first_position, task.context_end - first_position)
            for _ in pages:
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


def _zero_outside(tile: Ref, start: jax.Array, end: jax.Array) -> None:
    """A weight of zero is not enough for those rows: they may hold NaN. In pieces, as a producer has few registers."""
    tile_len, head_dim = tile.shape
    width = swizzle_width(tile.shape[1])

    @pl.loop(0, tile_len // ROWS * (head_dim // width))
    def clear_piece(index: jax.Array) -> None:
        row = lax.div(index, jnp.int32(head_dim // width)) * ROWS
        column = lax.rem(index, jnp.int32(head_dim // width))
        rows = indices((ROWS, width), 0) + row
        piece = tile.at[pl.ds(row, ROWS), pl.ds(column * width, width)]
        piece[...] = jnp.where((rows >= start) & (rows < end), plgpu.load(piece, layout=MATRIX), 0)

    plgpu.commit_smem()
