"""The grouped product as one persistent kernel. A block is one warpgroup, which fetches for itself.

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
  Splits of the inputs each store their own float32 sums, straight from registers, and their slabs never move back.
- Nothing in global memory is touched before `await_prior_kernel`.

The steps here are for 16-bit weights. quantized.py has the others.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....attention.kernels.fragment import wgmma_sums
from .....attention.kernels.mosaic import PER_ROW, across_columns, load_any, store_any, swizzled
from .....attention.kernels.pallas import Ref
from ...backend import Projection
from ...config import Activation
from ...dense_tiling import TaskOrder, Tiles, divide, matrix_of
from .blocking import SLAB, Blocking

_HALF = SLAB // 2


class MatmulOperands(NamedTuple):
    """The kernel's inputs: arrays outside it, and refs inside."""

    rows: Ref  # [tiles, tile rows, in], or [1, tile rows, in] if all tiles have the same rows
    tiles: Tiles
    projection: Projection
    row_scales: Ref | None = None  # [tiles or 1, steps, tile rows] float32; None unless the rows are FP8


class MatmulScratch(NamedTuple):
    rows: Ref  # [stages, tile rows, depth]
    weights: Ref  # [stages, slabs * SLAB, depth], or half the depth in bytes of 4-bit weights
    ready: Ref  # [stages]
    staged: Ref  # [tile rows, SLAB]; None if the inputs are split
    exchange: Ref  # [2 * SLAB, tile rows] float32; None unless gate and up share a slab
    scales: Ref = None  # [stages, slabs, groups or more, SLAB]; None for 16-bit weights
    zeros: Ref = None  # like the scales; None unless the weights have them
    quantized_rows: Ref = None  # [tile rows, depth] FP8; None unless a step rounds its own rows
    row_scales: Ref = None  # [stages or 1, tile rows or more] float32; None unless the weights are FP8


class MatmulTask(NamedTuple):
    tile: jax.Array
    expert: jax.Array
    first_column: jax.Array
    split: jax.Array


class Copy(NamedTuple):
    source: Ref
    target: Ref


@dataclasses.dataclass(frozen=True)
class MatmulBlock:
    blocking: Blocking
    order: TaskOrder
    num_blocks: int
    activation: Activation | None
    interpret: bool
    operands: MatmulOperands
    outputs: Ref
    scratch: MatmulScratch

    @classmethod
    def scratch_types(cls, blocking: Blocking, order: TaskOrder, operands: MatmulOperands, dtype: Any) -> MatmulScratch:
        """Declares the shared memory and barriers, for results of this type."""
        return MatmulScratch(
            **cls._ring_types(blocking, operands),
            ready=plgpu.Barrier(num_arrivals=cls._count_copies(blocking, operands), num_barriers=blocking.stages),
            staged=swizzled((blocking.tile_rows, SLAB), dtype, blocking.store_width) if order.num_splits == 1 else None,
            exchange=plgpu.SMEM((2 * SLAB, blocking.tile_rows), jnp.float32) if blocking.shares_slab else None,
        )

    @classmethod
    def _ring_types(cls, blocking: Blocking, operands: MatmulOperands) -> dict[str, Any]:
        return {
            "rows": swizzled((blocking.stages, blocking.tile_rows, blocking.depth), operands.rows.dtype),
            "weights": swizzled((blocking.stages, blocking.num_slabs * SLAB, blocking.depth), operands.rows.dtype),
        }

    @classmethod
    def _count_copies(cls, blocking: Blocking, operands: MatmulOperands) -> int:
        """Counts the copies of one step."""
        return 1 + (2 if blocking.is_gated else blocking.num_slabs)

    @property
    def _lookahead(self) -> int:
        return self.blocking.stages - 1

    @property
    def _steps_per_task(self) -> int:
        return self.blocking.in_size // self.blocking.depth // self.order.num_splits

    def run(self) -> None:
        all_tasks = self.order.count_tasks(self.operands.tiles)
        num_tasks, _ = divide(all_tasks - lax.axis_index("block") + self.num_blocks - 1, self.num_blocks)
        num_steps = num_tasks * self._steps_per_task
        pl.loop(0, jnp.minimum(num_steps, self._lookahead))(self._fetch)

        @pl.loop(0, num_tasks)
        def perform(turn: jax.Array) -> None:
            sums = self._sum_task(turn * self._steps_per_task, num_steps)
            self._finish(self._task(turn), sums)

        if self.scratch.staged is not None:
            plgpu.wait_smem_to_gmem(0)

    def _task(self, turn: jax.Array) -> MatmulTask:
        tile, column_run, split = self.order.locate(lax.axis_index("block") + turn * self.num_blocks)
        return MatmulTask(tile, matrix_of(self.operands.tiles, tile), column_run * self.blocking.width, split)

    def _runs(self, task: MatmulTask) -> list[jax.Array]:
        """Returns the first row of each run of weights that a task reads. A run is a slab, or half of a shared one."""
        if not self.blocking.is_gated:
            return [self._moved_back(task.first_column + slab * SLAB) for slab in range(self.blocking.num_slabs)]
        gate = self._moved_back(task.first_column)
        return [gate, gate + self.blocking.out_size]

    def _moved_back(self, column: jax.Array) -> jax.Array:
        """Moves a column back, if a run from there would pass the end of the outputs."""
        last = self.blocking.out_size - min(self.blocking.width, SLAB)
        return jnp.minimum(divide(column, 8)[0], last // 8) * 8  # the compiler must see a multiple of 8

    def _fetch(self, step: jax.Array) -> None:
        turn, step_in_task = divide(step, self._steps_per_task)
        task = self._task(turn)
        step_in_row = task.split * self._steps_per_task + step_in_task
        _, stage = divide(step, self.blocking.stages)
        tile = task.tile if self.operands.rows.shape[0] > 1 else 0
        for copy in self._weight_copies(task, step_in_row, stage) + self._row_copies(tile, step_in_row, stage):
            plgpu.copy_gmem_to_smem(copy.source, copy.target, self.scratch.ready.at[stage])

    def _fetch_ahead(self, step: jax.Array, num_steps: jax.Array) -> None:
        ahead = step + self._lookahead
        pl.when(ahead < num_steps)(lambda: self._fetch(ahead))

    def _weight_copies(self, task: MatmulTask, step_in_row: jax.Array, stage: jax.Array) -> list[Copy]:
        return self._slab_copies(self.operands.projection.weights, task, step_in_row, stage)

    def _slab_copies(self, stack: Ref, task: MatmulTask, step_in_row: jax.Array, stage: jax.Array) -> list[Copy]:
        ring = self.scratch.weights
        inputs = pl.ds(step_in_row * ring.shape[-1], ring.shape[-1])
        length = min(self.blocking.width, SLAB)
        return [
            Copy(stack.at[task.expert, pl.ds(first_row, length), inputs], ring.at[stage, pl.ds(index * length, length)])
            for index, first_row in enumerate(self._runs(task))
        ]

    def _row_copies(self, tile: jax.Array | int, step_in_row: jax.Array, stage: jax.Array) -> list[Copy]:
        inputs = pl.ds(step_in_row * self.blocking.depth, self.blocking.depth)
        return [Copy(self.operands.rows.at[tile, :, inputs], self.scratch.rows.at[stage])]

    def _await_step(self, step: jax.Array) -> jax.Array:
        """Waits for a step's copies, and returns its stage."""
        _, stage = divide(step, self.blocking.stages)
        plgpu.barrier_wait(self.scratch.ready.at[stage])
        return stage

    def _sum_task(self, first_step: jax.Array, num_steps: jax.Array) -> list[jax.Array]:
        """Runs a task's steps, and returns [SLAB, tile rows] sums for each slab."""

        def accumulate(*accumulators: Ref) -> list[jax.Array]:
            @pl.loop(0, self._steps_per_task)
            def add_step(step_in_task: jax.Array) -> None:
                self._multiply_step(first_step + step_in_task, num_steps, accumulators)

            return [accumulator[...] for accumulator in accumulators]

        accumulator = plgpu.ACC((SLAB, self.blocking.tile_rows), jnp.float32)
        return pl.run_scoped(accumulate, *[accumulator] * self.blocking.num_slabs)

    def _multiply_step(self, step: jax.Array, num_steps: jax.Array, accumulators: tuple[Ref, ...]) -> None:
        stage = self._await_step(step)
        rows = self.scratch.rows.at[stage].transpose((1, 0))
        for slab, accumulator in enumerate(accumulators):
            plgpu.wgmma(accumulator, self.scratch.weights.at[stage, pl.ds(slab * SLAB, SLAB)], rows)
        plgpu.wgmma_wait(len(accumulators))
        self._fetch_ahead(step, num_steps)

    def _finish(self, task: MatmulTask, sums: list[jax.Array]) -> None:
        if self.operands.projection.bias is not None:
            sums = [slab + bias for slab, bias in zip(sums, self._biases(task), strict=True)]
        if self.activation is not None:
            up = self._swap_halves(sums[0]) if self.blocking.shares_slab else sums[1]
            sums = [self.activation(sums[0], up)]
        for slab, results in enumerate(sums):
            if self.order.num_splits == 1:
                self._store(task.tile, task.first_column + slab * SLAB, results)
            else:
                self._store_split(task, task.first_column + slab * SLAB, results)

    def _biases(self, task: MatmulTask) -> list[jax.Array]:
        """Returns [SLAB, tile rows] biases for each slab."""
        shape = SLAB, self.blocking.tile_rows
        bias: Ref = self.operands.projection.bias

        def load(first_row: jax.Array) -> jax.Array:
            values = load_any(bias.at[task.expert, pl.ds(first_row, SLAB)], PER_ROW)
            return across_columns(values.astype(jnp.float32), shape)

        if not self.blocking.shares_slab:
            return [load(first_row) for first_row in self._runs(task)]
        gate, up = self._runs(task)
        return [jnp.where(wgmma_sums(shape).indices(0) < _HALF, load(gate), load(up - _HALF))]

    def _swap_halves(self, sums: jax.Array) -> jax.Array:
        """Brings up's rows to the threads that hold the gate's. What the other threads compute is never stored."""
        exchange = self.scratch.exchange
        store_any(exchange.at[:SLAB], sums)
        store_any(exchange.at[SLAB:], sums)
        return load_any(exchange.at[_HALF : _HALF + SLAB])

    def _store_split(self, task: MatmulTask, first_column: jax.Array, sums: jax.Array) -> None:
        target = self.outputs.at[task.split * self.order.num_tiles + task.tile, :, pl.ds(first_column, SLAB)]
        store_any(target.transpose((1, 0)), plgpu.layout_cast(sums, plgpu.Layout.WGMMA_TRANSPOSED))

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
        """Stores some columns of the staged results, which are contiguous only within a group of 8 rows."""
        for first_row in range(0, self.blocking.tile_rows, 8):
            rows = pl.ds(first_row, 8)
            target = self.outputs.at[tile, rows, pl.ds(first_column, columns.stop - columns.start)]
            plgpu.copy_smem_to_gmem(self.scratch.staged.at[rows, columns], target)
