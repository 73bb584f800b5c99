"""The steps of the kernel in kernel.py for quantized weights: FP8 times FP8, and 4 bits dequantized in registers.

Barriers, where they differ from that file's.
- A step's scales and zeros come through the ring too, as do the scales of rows that were rounded before. Each of their
  copies arrives on `ready[stage]`.
- The block starts by fetching `stages` steps. In step s it waits for all its wgmmas, since they read or write registers
  that it needs again, and then fetches step s + stages into the same stage.
- Threads read the ring, so `commit_smem` orders those reads before that fetch.
- Where a step rounds its own rows, it writes `quantized_rows` and `row_scales[0]`, and `commit_smem` orders that
  before the wgmmas. Those have been awaited when the next step writes there, and Mosaic syncs the warps around a write.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....attention.kernels.fragment import wgmma_sums
from .....attention.kernels.mosaic import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    across_columns,
    across_rows,
    load_any,
    store_any,
    swizzle_width,
    swizzled,
)
from .....attention.kernels.pallas import Ref, round_up
from ....quantization.array import FP8, QuantizedArray
from ...dense_tiling import divide
from ...dequantize import dequantize_four_bits
from ..codes import PACKED, move_nibbles
from .activations import quantize_rows
from .blocking import SLAB, Blocking
from .kernel import Copy, MatmulBlock, MatmulOperands, MatmulTask

_COPY_ALIGNMENT = 128  # bytes, of a copy's start in shared memory
_LEAST_SWIZZLE = 32  # bytes


class QuantizedBlock(MatmulBlock):
    """A block whose ring also holds the weights' scales and zeros."""

    @classmethod
    def _ring_types(cls, blocking: Blocking, operands: MatmulOperands) -> dict[str, Any]:
        weights: Ref = operands.projection.weights

        def by_group(stack: jax.Array) -> Any:
            num_groups = round_up(blocking.groups_per_step, -(-_COPY_ALIGNMENT // (SLAB * stack.dtype.itemsize)))
            slab = (2, SLAB // 2) if blocking.shares_slab else (SLAB,)
            return plgpu.SMEM((blocking.stages, blocking.num_slabs, num_groups, *slab), stack.dtype, transforms=())

        step_bytes = blocking.depth * weights.scheme.bits // 8
        return {
            "weights": _bytes((blocking.stages, blocking.num_slabs * SLAB, step_bytes), weights.values.dtype),
            "scales": by_group(weights.scales),
            "zeros": None if weights.zeros is None else by_group(weights.zeros),
        }

    @classmethod
    def _count_copies(cls, blocking: Blocking, operands: MatmulOperands) -> int:
        weights: Ref = operands.projection.weights
        by_group = blocking.num_slabs * (1 if weights.zeros is None else 2)
        return super()._count_copies(blocking, operands) + by_group + (0 if operands.row_scales is None else 1)

    @property
    def _lookahead(self) -> int:
        return self.blocking.stages

    def _weight_copies(self, task: MatmulTask, step_in_row: jax.Array, stage: jax.Array) -> list[Copy]:
        weights: Ref = self.operands.projection.weights
        copies = self._slab_copies(weights.values, task, step_in_row, stage)
        count = self.blocking.groups_per_step
        steps_per_group = max(1, (weights.scheme.group_size or self.blocking.in_size) // self.blocking.depth)
        groups = pl.ds(divide(step_in_row, steps_per_group)[0] * count, count)
        for stack, ring in ((weights.scales, self.scratch.scales), (weights.zeros, self.scratch.zeros)):
            if stack is None:
                continue
            if self.blocking.shares_slab:
                source = stack.at[task.expert, groups, :, pl.ds(self._runs(task)[0], SLAB // 2)]
                copies.append(Copy(source, ring.at[stage, 0, :count]))
                continue
            for slab, first_row in enumerate(self._runs(task)):
                copies.append(Copy(stack.at[task.expert, groups, pl.ds(first_row, SLAB)], ring.at[stage, slab, :count]))
        return copies

    def _load_per_row(self, ref: Ref) -> jax.Array:
        """Loads [SLAB] scales or zeros of one group."""
        if not self.blocking.shares_slab:
            return load_any(ref, PER_ROW)
        # The interpreter reshapes no refs, and the compiler no registers of this layout.
        return ref[...].reshape(SLAB) if self.interpret else load_any(ref.reshape(SLAB), PER_ROW)

    def _release(self, step: jax.Array, num_steps: jax.Array) -> None:
        plgpu.commit_smem()
        self._fetch_ahead(step, num_steps)


class FourBitBlock(QuantizedBlock):
    """A block for int4 and FP4. Weights are scaled as they are dequantized, so one accumulator takes all groups."""

    @classmethod
    def _ring_types(cls, blocking: Blocking, operands: MatmulOperands) -> dict[str, Any]:
        shape = blocking.stages, blocking.tile_rows, blocking.depth
        width = swizzle_width(blocking.depth // blocking.groups_per_step)
        return super()._ring_types(blocking, operands) | {"rows": swizzled(shape, operands.rows.dtype, width)}

    def _multiply_step(self, step: jax.Array, num_steps: jax.Array, accumulators: tuple[Ref, ...]) -> None:
        stage = self._await_step(step)
        span = self.blocking.depth // self.blocking.groups_per_step
        for slab, accumulator in enumerate(accumulators):
            packed = load_any(self.scratch.weights.at[stage, pl.ds(slab * SLAB, SLAB)], PACKED)
            # A group is dequantized while the tensor cores multiply the one before.
            for group in range(self.blocking.groups_per_step):
                weights = self._dequantize(packed[:, group * span // 2 : (group + 1) * span // 2], (stage, slab, group))
                rows = self.scratch.rows.at[stage, :, pl.ds(group * span, span)]
                plgpu.wgmma(accumulator, weights, rows.transpose((1, 0)))
        plgpu.wgmma_wait(0)
        self._release(step, num_steps)

    def _dequantize(self, packed: jax.Array, place: tuple[jax.Array, int, int]) -> jax.Array:
        """Returns [SLAB, inputs] weights of one group, whose scales and zeros are at `place` in their rings."""
        assert self.blocking.scheme is not None
        move_bits = functools.partial(move_nibbles, packed, None if self.interpret else MATRIX)
        rings = self.scratch.scales, self.scratch.zeros
        scales, zeros = (None if ring is None else self._load_per_row(ring.at[place]) for ring in rings)
        assert scales is not None
        dtype = self.scratch.rows.dtype
        return dequantize_four_bits(move_bits, self.blocking.scheme, scales, zeros, dtype, self.interpret)


class Fp8Block(QuantizedBlock):
    """A block for FP8. Tensor cores keep few bits of such a sum, so they sum one step, and float32 adds the steps."""

    @classmethod
    def _ring_types(cls, blocking: Blocking, operands: MatmulOperands) -> dict[str, Any]:
        step_shape = blocking.tile_rows, blocking.depth
        types = super()._ring_types(blocking, operands)
        if blocking.quantizes_rows:
            types["rows"] = swizzled((blocking.stages, *step_shape), operands.rows.dtype)
            types["quantized_rows"] = _bytes(step_shape, FP8)
        else:
            types["rows"] = _bytes((blocking.stages, *step_shape), FP8)
        scales_shape = 1 if blocking.quantizes_rows else blocking.stages, round_up(step_shape[0], _COPY_ALIGNMENT // 4)
        return types | {"row_scales": plgpu.SMEM(scales_shape, jnp.float32, transforms=())}

    def _row_copies(self, tile: jax.Array | int, step_in_row: jax.Array, stage: jax.Array) -> list[Copy]:
        copies = super()._row_copies(tile, step_in_row, stage)
        if self.operands.row_scales is not None:
            copies.append(Copy(self.operands.row_scales.at[tile, step_in_row], self._row_scales(stage)))
        return copies

    def _row_scales(self, stage: jax.Array) -> Ref:
        return self.scratch.row_scales.at[0 if self.blocking.quantizes_rows else stage, : self.blocking.tile_rows]

    def _sum_task(self, first_step: jax.Array, num_steps: jax.Array) -> list[jax.Array]:
        shape = SLAB, self.blocking.tile_rows

        def add_step(step_in_task: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            stage = self._await_step(first_step + step_in_task)
            rows = self._quantize_rows(stage) if self.blocking.quantizes_rows else self.scratch.rows.at[stage]
            new_sums = []
            for slab, total in enumerate(sums):
                weights = self.scratch.weights.at[stage, pl.ds(slab * SLAB, SLAB)]
                product = pl.run_scoped(functools.partial(_product, weights, rows), plgpu.ACC(shape, jnp.float32))
                product *= across_rows(load_any(self._row_scales(stage), PER_COLUMN), shape)
                scales = self._load_per_row(self.scratch.scales.at[stage, slab, 0])
                # Otherwise LLVM would put the sum off until the step's end, and the next slab's product would spill.
                new_sums.append(lax.optimization_barrier(total + product * across_columns(scales, shape)))
            self._release(first_step + step_in_task, num_steps)
            return new_sums

        zeros = [wgmma_sums(shape).filled(0) for _ in range(self.blocking.num_slabs)]
        return lax.fori_loop(0, self._steps_per_task, add_step, zeros)

    def _quantize_rows(self, stage: jax.Array) -> Ref:
        values, scales = quantize_rows(self.scratch.rows.at[stage])
        store_any(self.scratch.quantized_rows, values)
        store_any(self._row_scales(stage), scales)
        plgpu.commit_smem()
        return self.scratch.quantized_rows


def split_halves(weights: QuantizedArray) -> QuantizedArray:
    """Reshapes scales and zeros to [..., groups, 2, out], so that one copy brings a shared slab's gate and up.

    A copy of either alone would not start on a boundary in shared memory.
    """
    scales, zeros = jax.tree.map(lambda stack: stack.reshape(*stack.shape[:2], 2, -1), (weights.scales, weights.zeros))
    return dataclasses.replace(weights, scales=scales, zeros=zeros)


def _product(weights: Ref, rows: Ref, accumulator: Ref) -> jax.Array:
    plgpu.wgmma(accumulator, weights, rows.transpose((1, 0)))
    return accumulator[...]


def _bytes(shape: tuple[int, ...], dtype: Any) -> Any:
    """Declares shared memory for a type of one byte, with the widest swizzle that fits."""
    width = math.gcd(shape[-1], 128)
    if width < _LEAST_SWIZZLE:  # rows of an odd multiple of 16 bytes start in different banks anyway
        return plgpu.SMEM(shape, dtype, transforms=())
    return swizzled(shape, dtype, width)
