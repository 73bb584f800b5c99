"""The grouped product. A block takes one task: a tile, a run of its output columns, and one split of the inputs.

The blocks of unused tiles come last, and exit at once. Weights of fewer than 16 bits are dequantized in registers.

Barriers. Step s lives in stage s % stages of the rings, and is one group of copies.
- A block starts by copying its first stages - 1 steps.
- Step s awaits its own copies and syncs. All warps are then done with step s - 1, whose stage takes the step
  stages - 1 ahead. A step past the task's end copies nothing, and is an empty group.
- Results go from registers to global memory. No two tasks store the same element: splits each have float32 sums.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....attention.kernels.fragment import Fragment
from .....attention.kernels.mosaic import across_columns
from .....attention.kernels.pallas import Ref, opaque_zero
from .....attention.kernels.warpgroup import Shared, Warpgroup, launch
from ....quantization.array import QuantizedArray
from ...backend import Projection
from ...config import Activation, MatmulBackend
from ...dense_tiling import TaskOrder, Tiles, divide, kernel_name, matrix_of
from ...dequantize import dequantize_float, dequantize_four_bits
from ..codes import PACKED, move_bytes, move_nibbles
from .blocking import SLAB, PortableBlocking

_ROWS_AT_ONCE = 32  # of a tile, whose results are finished and stored


class SlabRings(NamedTuple):
    weights: Ref  # [stages, SLAB, depth], or half the depth in bytes of 4-bit weights
    scales: Ref | None  # [stages, spans, SLAB]; None unless the steps need them
    zeros: Ref | None  # like the scales; None unless the weights have them


class Rings(NamedTuple):
    rows: Ref  # [stages, tile rows, depth]
    slabs: tuple[SlabRings, ...]


class Slab(NamedTuple):
    rings: SlabRings
    first_column: jax.Array  # of the outputs
    first_row: jax.Array  # of the weights, where up's follow the gate's


def launch_product(
    backend: MatmulBackend,
    blocking: PortableBlocking,
    order: TaskOrder,
    rows: jax.Array,  # [tiles, tile rows, in], or [1, tile rows, in] if all tiles have the same rows
    tiles: Tiles,
    projection: Projection,
    activation: Activation | None,
) -> jax.Array:
    """Returns [splits * tiles, tile rows, out], in float32 if there are several splits."""

    def kernel(warpgroup: Warpgroup, inputs: tuple[Ref, Tiles, Projection], outputs: Ref, rings: Rings) -> None:
        rows, tiles, projection = inputs
        [task] = warpgroup.block

        @pl.when(task < order.count_tasks(tiles))
        def perform() -> None:
            tile, column_run, split = order.locate(task)
            product = _Product(warpgroup, blocking, rows, projection, rings, tile, matrix_of(tiles, tile), column_run)
            num_steps = pl.cdiv(rows.shape[2], blocking.depth) // order.num_splits
            sums = product.sum_steps(split * num_steps, num_steps)
            product.finish(sums, activation, outputs, split * order.num_tiles + tile)

    out_shape = order.num_splits * order.num_tiles, blocking.tile_rows, blocking.out_size
    return launch(
        kernel,
        backend.gpu,
        (order.num_tiles * order.tasks_per_tile,),
        (rows, tiles, projection),
        jax.ShapeDtypeStruct(out_shape, rows.dtype if order.num_splits == 1 else jnp.float32),
        _declare_rings(blocking, rows.dtype, projection.weights),
        name=kernel_name(tiles, blocking.is_gated),
        starts_next=blocking.is_gated,  # only the down product's kernel reads these results
    )


def _declare_rings(blocking: PortableBlocking, dtype: Any, weights: jax.Array | QuantizedArray) -> Rings:
    def by_span(stack: jax.Array | None) -> Shared | None:
        if stack is None or blocking.scales_results:
            return None
        return Shared((blocking.stages, blocking.depth // blocking.span, SLAB), stack.dtype)

    if isinstance(weights, QuantizedArray):
        codes = Shared((blocking.stages, SLAB, blocking.depth * blocking.bits // 8), weights.values.dtype)
        slab = SlabRings(codes, by_span(weights.scales), by_span(weights.zeros))
    else:
        slab = SlabRings(Shared((blocking.stages, SLAB, blocking.depth), dtype), None, None)
    return Rings(Shared((blocking.stages, blocking.tile_rows, blocking.depth), dtype), (slab,) * blocking.num_slabs)


@dataclasses.dataclass(frozen=True)
class _Product:
    """One task."""

    warpgroup: Warpgroup
    blocking: PortableBlocking
    rows: Ref
    projection: Projection
    rings: Rings
    tile: jax.Array
    matrix: jax.Array  # its place in the stack
    column_run: jax.Array

    @property
    def _sums(self) -> Fragment:
        """The fragment of one slab's results."""
        return self.warpgroup.sums(SLAB, self.blocking.tile_rows)

    @property
    def _slabs(self) -> list[Slab]:
        first = self.column_run * self.blocking.width
        if self.blocking.is_gated:
            gate, up = self.rings.slabs
            return [Slab(gate, first, first), Slab(up, first, first + self.blocking.out_size)]
        return [Slab(rings, *[first + index * SLAB] * 2) for index, rings in enumerate(self.rings.slabs)]

    def sum_steps(self, first_step: jax.Array, num_steps: int) -> list[jax.Array]:
        """Returns [SLAB, tile rows] sums for each slab."""
        warpgroup = self.warpgroup
        stages = self.blocking.stages

        def fetch(step: jax.Array) -> None:
            pl.when(step < num_steps)(lambda: self._copy(first_step + step, divide(step, stages)[1]))
            warpgroup.commit_copies()

        def add_step(step: jax.Array, sums: jax.Array) -> jax.Array:
            warpgroup.await_copies(stages - 2)
            warpgroup.sync()
            fetch(step + stages - 1)
            return self._add_step(sums, divide(step, stages)[1])

        pl.loop(0, stages - 1)(fetch)
        zeros = warpgroup.sums(self.blocking.num_slabs * SLAB, self.blocking.tile_rows).filled(0)
        sums = lax.fori_loop(0, num_steps, add_step, zeros)
        return [sums[start : start + SLAB] for start in range(0, len(sums), SLAB)]

    def finish(self, sums: list[jax.Array], activation: Activation | None, outputs: Ref, place: jax.Array) -> None:
        weights: Ref = self.projection.weights
        slabs = self._slabs
        scales = [
            self._by_column(weights.scales, (self.matrix, 0), slab) for slab in slabs if self.blocking.scales_results
        ]
        bias = self.projection.bias
        biases = [self._by_column(bias, (self.matrix,), slab) for slab in slabs if bias is not None]
        # All rows at once could spill. In this layout a thread's pairs are neighbours in memory.
        height = math.gcd(self.blocking.tile_rows, _ROWS_AT_ONCE)
        stored = self.warpgroup.fragment((SLAB, height), plgpu.Layout.WGMMA_TRANSPOSED)
        for first_row in range(0, self.blocking.tile_rows, height):
            parts = [total[:, first_row : first_row + height] for total in sums]
            for apply, factors in ((jnp.multiply, scales), (jnp.add, biases)):
                for index, factor in enumerate(factors):
                    parts[index] = apply(parts[index], across_columns(factor, stored.shape))
            for results, slab in zip(parts if activation is None else [activation(*parts)], slabs, strict=False):
                results = stored.cast(self._sums.cast(results.astype(outputs.dtype)))
                is_real = stored.indices(0) < self.blocking.out_size - slab.first_column
                stored.scatter(outputs, (place, first_row, slab.first_column), results, is_real, along=(2, 1))

    def _by_column(self, stack: Ref, leading: tuple[jax.Array | int, ...], slab: Slab) -> jax.Array:
        """Returns [SLAB] float32 values, one for each row of the weights."""
        columns = self._sums.per_row
        is_real = columns.indices() < self.blocking.out_size - slab.first_column
        return columns.gather(stack, (*leading, slab.first_row), is_real).astype(jnp.float32)

    def _copy(self, step: jax.Array, stage: jax.Array) -> None:
        warpgroup, blocking = self.warpgroup, self.blocking
        in_size = self.rows.shape[2]
        first_input = step * blocking.depth

        def copy(stack: Ref, matrix: Any, first_row: Any, num_rows: Any, ring: Ref) -> None:
            """Copies the step's part of some rows, in which an element may hold two inputs."""
            # Otherwise each copy's addresses would be kept for all steps, in registers that the sums need.
            row = warpgroup.rows_of(ring).indices() + opaque_zero(step)
            start = step * ring.shape[2]
            warpgroup.copy(stack, (matrix, first_row + row, start), row < num_rows, stack.shape[2] - start, ring, stage)

        copy(self.rows, self.tile if self.rows.shape[0] > 1 else 0, 0, blocking.tile_rows, self.rings.rows)
        weights: Ref = self.projection.weights
        for rings, first_column, first_row in self._slabs:
            num_columns = blocking.out_size - first_column
            copy(weights.values if blocking.scheme else weights, self.matrix, first_row, num_columns, rings.weights)
            if rings.scales is None:
                continue
            for stack, ring in ((weights.scales, rings.scales), (weights.zeros, rings.zeros)):
                if ring is not None:
                    starts = first_input + (warpgroup.rows_of(ring).indices() + opaque_zero(step)) * blocking.span
                    index = self.matrix, lax.div(starts, jnp.int32(weights.scheme.group_size or in_size)), first_row
                    warpgroup.copy(stack, index, starts < in_size, num_columns, ring, stage)

    def _add_step(self, sums: jax.Array, stage: jax.Array) -> jax.Array:
        multiply = functools.partial(self.warpgroup.multiply, right=self.rings.rows.at[stage], transposed=True)
        weights = jnp.concatenate([self._load_weights(rings, stage) for rings in self.rings.slabs])
        if not self.blocking.scales_products:
            return multiply(sums, weights)
        rings: list[Ref] = [rings.scales for rings in self.rings.slabs]
        scales = [across_columns(self._sums.per_row.load(ring.at[stage, 0]), self._sums.shape) for ring in rings]
        return sums + multiply(self._sums.resized(*sums.shape).filled(0), weights) * jnp.concatenate(scales)

    def _load_weights(self, rings: SlabRings, stage: jax.Array) -> jax.Array:
        """Returns a step's [SLAB, depth] weights as a left operand. Each is rounded once at most."""
        blocking = self.blocking
        left = self.warpgroup.left(SLAB, blocking.depth)
        if blocking.scheme is None:
            return left.load(rings.weights.at[stage])
        dtype = self.rows.dtype
        interpret = self.warpgroup.interpret
        spans = range(blocking.depth // blocking.span)

        def per_row(ring: Ref | None, span: int) -> Any:
            return None if ring is None else left.per_row.load(ring.at[stage, span])

        if blocking.bits == 4:
            packed = self.warpgroup.fragment(rings.weights.shape[1:], PACKED).load(rings.weights.at[stage])
            parts = [
                dequantize_four_bits(
                    functools.partial(move_nibbles, _span_of(packed, span, len(spans)), left.layout),
                    blocking.scheme,
                    per_row(rings.scales, span),
                    per_row(rings.zeros, span),
                    dtype,
                    interpret,
                )
                for span in spans
            ]
            return jnp.concatenate(parts, axis=1)
        codes = lax.bitcast_convert_type(left.load(rings.weights.at[stage]), jnp.uint8)
        values = dequantize_float(functools.partial(move_bytes, codes, left.layout), "fp8", dtype, interpret)
        if blocking.scales_results or blocking.scales_products:
            return values
        scales = [across_columns(per_row(rings.scales, span), (SLAB, blocking.span)) for span in spans]
        return (values.astype(jnp.float32) * jnp.concatenate(scales, axis=1)).astype(dtype)


def _span_of(values: jax.Array, span: int, num_spans: int) -> jax.Array:
    width = values.shape[1] // num_spans
    return values[:, span * width : (span + 1) * width]
