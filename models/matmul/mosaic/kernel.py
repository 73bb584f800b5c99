"""The grouped product as one persistent kernel. A block is one warpgroup, which fetches for itself.

The weights are wgmma's left operand, so a tile may be as low as 8 rows, and the sums come out as [columns, tile rows].
Block b takes tasks b, b + blocks, and so on, up to the last tile in use. Its steps are numbered through all its tasks,
so the next task's operands arrive while this one's results leave.

Barriers. Step s lives in stage s % stages of the ring.
- `ready[stage]` gets one arrival for each of a step's copies: the rows, and each run of weights. The block waits for it
  once per step, before that step's wgmmas. Only steps that will be awaited are fetched, so no copy outlives the block.
- The block starts by fetching stages - 1 steps. In step s it issues the wgmmas, waits for those of step s - 1, and only
  then fetches step s + stages - 1 into their stage. Mosaic syncs the four warps before a copy. Only TMA and wgmma touch
  the ring, so it needs no proxy fence.
- Results leave through `staged`. Before each write there, the block waits until the earlier stores have read it.
  `commit_smem` orders the write before its stores, and the block awaits the last ones before it exits.
- `exchange` is written and read by ordinary accesses, around which Mosaic syncs the warps.
- No two tasks store the same element: a slab that is moved back to fit stores only the columns that are its own.
- Nothing in global memory is touched before `await_prior_kernel`.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....attention.paged.mosaic.compat import await_prior_kernel, interpreter, start_next_kernel, store_any
from ....attention.paged.mosaic.layouts import PER_ROW, across_columns, indices, load_any, swizzled
from ....attention.paged.tasks import Ref
from ..backend import Projection
from ..config import Activation, MatmulBackend
from ..tiling import ExpertTiles
from .blocking import BLOCKS_PER_SM, SLAB, Blocking

_HALF = SLAB // 2


class MatmulScratch(NamedTuple):
    rows: Ref  # [stages, tile rows, depth]
    weights: Ref  # [stages, slabs * SLAB, depth]
    ready: Ref  # [stages]
    staged: Ref  # [tile rows, SLAB]
    exchange: Ref | None  # [2 * SLAB, tile rows] float32; None unless gate and up share a slab


class MatmulTask(NamedTuple):
    tile: jax.Array
    expert: jax.Array
    first_column: jax.Array


def multiply(
    backend: MatmulBackend, rows: jax.Array, tiles: ExpertTiles, projection: Projection, activation: Activation | None
) -> jax.Array:
    num_tiles = len(tiles.experts)
    _, tile_rows, in_size = rows.shape
    is_gated = activation is not None
    blocking = Blocking(tile_rows, in_size, projection.weights.shape[1] // (2 if is_gated else 1), is_gated)
    num_blocks = min(BLOCKS_PER_SM * backend.num_sms, num_tiles * blocking.tasks_per_tile)

    def kernel(rows: Ref, tiles: ExpertTiles, projection: Projection, outputs: Ref, *, scratch: MatmulScratch) -> None:
        await_prior_kernel(backend.interpret)
        if is_gated:
            start_next_kernel(backend.interpret)  # only the down product reads these results
        MatmulBlock(blocking, num_blocks, activation, rows, tiles, projection, outputs, scratch).run()

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((num_tiles, tile_rows, blocking.out_size), rows.dtype),
        grid=(num_blocks,),
        grid_names=("block",),
        kernel_name="gated_matmul_kernel" if is_gated else "grouped_matmul_kernel",
        scratch_types={"scratch": _scratch(blocking, rows.dtype)},
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpreter(backend.interpret),
    )(rows, tiles, projection)


def _scratch(blocking: Blocking, dtype: jnp.dtype) -> MatmulScratch:
    num_copies = 1 + (2 if blocking.is_gated else blocking.num_slabs)
    return MatmulScratch(
        rows=swizzled((blocking.stages, blocking.tile_rows, blocking.depth), dtype),
        weights=swizzled((blocking.stages, blocking.num_slabs * SLAB, blocking.depth), dtype),
        ready=plgpu.Barrier(num_arrivals=num_copies, num_barriers=blocking.stages),
        staged=swizzled((blocking.tile_rows, SLAB), dtype, blocking.store_width),
        exchange=plgpu.SMEM((2 * SLAB, blocking.tile_rows), jnp.float32) if blocking.shares_slab else None,
    )


@dataclasses.dataclass(frozen=True)
class MatmulBlock:
    blocking: Blocking
    num_blocks: int
    activation: Activation | None
    rows: Ref
    tiles: ExpertTiles
    projection: Projection
    outputs: Ref
    scratch: MatmulScratch

    def run(self) -> None:
        all_tasks = self.tiles.num_used[0] * self.blocking.tasks_per_tile
        num_tasks = _div(all_tasks - lax.axis_index("block") + self.num_blocks - 1, self.num_blocks)
        num_steps = num_tasks * self.blocking.num_steps
        pl.loop(0, jnp.minimum(num_steps, self.blocking.stages - 1))(self._fetch)

        @pl.loop(0, num_tasks)
        def perform(turn: jax.Array) -> None:
            accumulators = [plgpu.ACC((SLAB, self.blocking.tile_rows), jnp.float32)] * self.blocking.num_slabs
            sums = pl.run_scoped(functools.partial(self._accumulate, turn, num_steps), *accumulators)
            self._finish(self._task(turn), sums)

        plgpu.wait_smem_to_gmem(0)

    def _task(self, turn: jax.Array) -> MatmulTask:
        """Neighbouring blocks take the same tile, so that its rows are read from the L2 cache."""
        index = lax.axis_index("block") + turn * self.num_blocks
        tile = _div(index, self.blocking.tasks_per_tile)
        first_column = _rem(index, self.blocking.tasks_per_tile) * self.blocking.width
        return MatmulTask(tile, self.tiles.experts[tile], first_column)

    def _runs(self, task: MatmulTask) -> list[jax.Array]:
        """The first row of each run of weights that the task reads. A run is a slab, or half of a shared one."""
        if not self.blocking.is_gated:
            return [self._moved_back(task.first_column + slab * SLAB) for slab in range(self.blocking.num_slabs)]
        gate = self._moved_back(task.first_column)
        return [gate, gate + self.blocking.out_size]

    def _moved_back(self, column: jax.Array) -> jax.Array:
        """So that a run from there ends within the outputs."""
        last = self.blocking.out_size - min(self.blocking.width, SLAB)
        return jnp.minimum(_div(column, 8), last // 8) * 8  # the compiler must see a multiple of 8

    def _fetch(self, step: jax.Array) -> None:
        task = self._task(_div(step, self.blocking.num_steps))
        inputs = pl.ds(_rem(step, self.blocking.num_steps) * self.blocking.depth, self.blocking.depth)
        stage = _rem(step, self.blocking.stages)
        ready = self.scratch.ready.at[stage]
        length = min(self.blocking.width, SLAB)
        weights: Ref = self.projection.weights
        for index, first_row in enumerate(self._runs(task)):
            source = weights.at[task.expert, pl.ds(first_row, length), inputs]
            plgpu.copy_gmem_to_smem(source, self.scratch.weights.at[stage, pl.ds(index * length, length)], ready)
        rows = self.rows.at[task.tile if self.rows.shape[0] > 1 else 0]
        plgpu.copy_gmem_to_smem(rows.at[:, inputs], self.scratch.rows.at[stage], ready)

    def _accumulate(self, turn: jax.Array, num_steps: jax.Array, *accumulators: Ref) -> list[jax.Array]:
        """[SLAB, tile rows] for each slab."""

        @pl.loop(0, self.blocking.num_steps)
        def multiply_step(step_in_task: jax.Array) -> None:
            step = turn * self.blocking.num_steps + step_in_task
            stage = _rem(step, self.blocking.stages)
            plgpu.barrier_wait(self.scratch.ready.at[stage])
            rows = self.scratch.rows.at[stage].transpose((1, 0))
            for slab, accumulator in enumerate(accumulators):
                plgpu.wgmma(accumulator, self.scratch.weights.at[stage, pl.ds(slab * SLAB, SLAB)], rows)
            plgpu.wgmma_wait(len(accumulators))
            ahead = step + self.blocking.stages - 1
            pl.when(ahead < num_steps)(lambda: self._fetch(ahead))

        return [accumulator[...] for accumulator in accumulators]

    def _finish(self, task: MatmulTask, sums: list[jax.Array]) -> None:
        if self.projection.bias is not None:
            sums = [slab + bias for slab, bias in zip(sums, self._biases(task), strict=True)]
        if self.activation is not None:
            up = self._swap_halves(sums[0]) if self.blocking.shares_slab else sums[1]
            sums = [self.activation(sums[0], up)]
        for slab, results in enumerate(sums):
            self._store(task.tile, task.first_column + slab * SLAB, results)

    def _biases(self, task: MatmulTask) -> list[jax.Array]:
        """[SLAB, tile rows] for each slab."""
        shape = SLAB, self.blocking.tile_rows
        bias: Ref = self.projection.bias

        def load(first_row: jax.Array) -> jax.Array:
            values = load_any(bias.at[task.expert, pl.ds(first_row, SLAB)], PER_ROW)
            return across_columns(values.astype(jnp.float32), shape)

        if not self.blocking.shares_slab:
            return [load(first_row) for first_row in self._runs(task)]
        gate, up = self._runs(task)
        return [jnp.where(indices(shape, 0) < _HALF, load(gate), load(up - _HALF))]

    def _swap_halves(self, sums: jax.Array) -> jax.Array:
        """Brings up's rows to the threads that hold the gate's. What the other threads compute is never stored."""
        exchange = self.scratch.exchange
        assert exchange is not None
        store_any(exchange.at[:SLAB], sums)
        store_any(exchange.at[SLAB:], sums)
        return load_any(exchange.at[_HALF : _HALF + SLAB])

    def _store(self, tile: jax.Array, first_column: jax.Array, results: jax.Array) -> None:
        staged = self.scratch.staged
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        staged.transpose((1, 0))[...] = plgpu.layout_cast(results.astype(staged.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        if self.blocking.shares_slab:
            self._store_columns(tile, first_column, slice(0, _HALF))
            return

        @pl.when(first_column + SLAB <= self.blocking.out_size)
        def store_slab() -> None:
            plgpu.copy_smem_to_gmem(staged, self.outputs.at[tile, :, pl.ds(first_column, SLAB)])

        if num_left := self.blocking.out_size % SLAB:
            is_moved_back = first_column == self.blocking.out_size - num_left
            pl.when(is_moved_back)(lambda: self._store_columns(tile, first_column, slice(SLAB - num_left, SLAB)))

    def _store_columns(self, tile: jax.Array, first_column: jax.Array, columns: slice) -> None:
        """Some columns of the staged results, which are contiguous only within a group of 8 rows."""
        for first_row in range(0, self.blocking.tile_rows, 8):
            rows = pl.ds(first_row, 8)
            target = self.outputs.at[tile, rows, pl.ds(first_column, columns.stop - columns.start)]
            plgpu.copy_smem_to_gmem(self.scratch.staged.at[rows, columns], target)


def _div(value: jax.Array, divisor: int) -> jax.Array:
    """Of values that are never negative, which spares the correction that `//` makes."""
    return lax.div(value, jnp.int32(divisor))


def _rem(value: jax.Array, divisor: int) -> jax.Array:
    return lax.rem(value, jnp.int32(divisor))
