"""A block takes one tile, a run of its output columns and one split of the inputs.

The blocks of unused tiles come last, and exit at once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from ....attention.paged.tasks import Ref
from ....attention.paged.triton import launch  # noqa: F401  # it silences JAX's deprecation warning
from ...quantization.array import QuantizedArray
from ..backend import Projection
from ..config import Activation, MatmulBackend, MatrixShape
from ..dense_tiling import DenseTiles, TaskOrder, Tiles, cut_into_tiles, join_tiles, matrix_of, order_dense_tasks
from ..tiling import fitting_rows
from .steps import Run, StepScales, in_words, load_scales, multiply_step, step_depth

MIN_SIZE = 16  # of each dimension of Triton's products

type Carry = tuple[list[jax.Array], list[StepScales | None]]  # for each run of columns, its sums and a step's scales


class TritonBlocking(NamedTuple):
    weight_rows: int  # of a block; a gated product divides them between gate and up
    depth: int  # inputs per step, at most
    warps: int
    stages: int
    blocks_per_sm: int  # that a dense layer tries to give work


# By tile rows. They fit 99 KiB of shared memory and compile without spills. None has been timed.
BLOCKINGS = {
    16: TritonBlocking(64, 128, warps=4, stages=4, blocks_per_sm=4),
    32: TritonBlocking(64, 128, warps=4, stages=4, blocks_per_sm=3),
    64: TritonBlocking(128, 64, warps=4, stages=4, blocks_per_sm=2),
    128: TritonBlocking(128, 64, warps=8, stages=3, blocks_per_sm=1),
}


def multiply_dense(backend: MatmulBackend, inputs: jax.Array, weights: QuantizedArray, layer: jax.Array) -> jax.Array:
    rows = cut_into_tiles(inputs, fitting_rows(len(inputs), len(inputs), least=min(BLOCKINGS), most=max(BLOCKINGS)))
    return join_tiles(multiply(backend, rows, DenseTiles(layer[None]), Projection(weights, bias=None), None), inputs)


def multiply(
    backend: MatmulBackend, rows: jax.Array, tiles: Tiles, projection: Projection, activation: Activation | None
) -> jax.Array:
    """[splits * tiles, tile rows, out]. Only a dense layer may have several splits, which are then in float32."""
    _, height, in_size = rows.shape
    blocking = BLOCKINGS[height]
    if height == 64 and projection.scheme is not None and projection.scheme.kind == "fp8":
        blocking = blocking._replace(warps=8)  # four would spill on a B200
    num_parts = 1 if activation is None else 2
    out_size = projection.weights.shape[1] // num_parts
    width = min(blocking.weight_rows // num_parts, 1 << (out_size.bit_length() - 1))
    depth = step_depth(in_size, projection.scheme, blocking.depth)
    if isinstance(tiles, DenseTiles):
        name = "dense_matmul_kernel"
        matrix = MatrixShape(out_size, in_size, projection.scheme)
        order = order_dense_tasks(rows, matrix, width, depth, blocking.blocks_per_sm * backend.num_sms)
    else:
        name = "grouped_matmul_kernel" if activation is None else "gated_matmul_kernel"
        order = TaskOrder(len(tiles.experts), pl.cdiv(out_size, width))
    num_steps = in_size // depth // order.num_splits
    if isinstance(projection.weights, QuantizedArray):
        projection = projection._replace(weights=in_words(projection.weights))

    def kernel(rows: Ref, tiles: Tiles, projection: Projection, outputs: Ref) -> None:
        tile, column_run, split = order.locate(pl.program_id(0))
        own_start = column_run * width
        # A tile's last block moves back to fit, and stores only the columns that are its own.
        start = pl.multiple_of(jnp.minimum(own_start, out_size - width), MIN_SIZE)
        is_own = start + jnp.arange(width, dtype=jnp.int32) >= own_start
        parts = [pl.ds(part * out_size + start, width) for part in range(num_parts)]

        @pl.when(pl.program_id(0) < order.count_tasks(tiles))
        def multiply_tile() -> None:
            expert = matrix_of(tiles, tile)
            own_rows = tile if rows.shape[0] > 1 else 0
            runs = [Run(projection.weights, expert, part) for part in parts]
            first_step = split * num_steps

            def add_step(step_in_split: jax.Array, carry: Carry) -> Carry:
                step = first_step + step_in_split
                left = rows[own_rows, :, pl.ds(step * depth, depth)]
                next_step = first_step + jnp.minimum(step_in_split + 1, num_steps - 1)
                next_scales = [load_scales(run, next_step, depth) for run in runs]
                sums = [
                    total + multiply_step(left, run, step, scales, backend.interpret)
                    for run, total, scales in zip(runs, *carry, strict=True)
                ]
                return sums, next_scales

            zeros = [jnp.zeros((height, width), jnp.float32)] * num_parts
            first_scales = [load_scales(run, first_step, depth) for run in runs]
            sums, _ = lax.fori_loop(0, num_steps, add_step, (zeros, first_scales))
            if projection.bias is not None:
                biases = [projection.bias[expert, part].astype(jnp.float32) for part in parts]
                sums = [total + bias[None] for total, bias in zip(sums, biases, strict=True)]
            results = sums[0] if activation is None else activation(*sums)
            target = outputs.at[split * order.num_tiles + tile, :, parts[0]]
            plt.store(target, results.astype(outputs.dtype), mask=is_own[None])

    out_shape = order.num_splits * order.num_tiles, height, out_size
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(out_shape, rows.dtype if order.num_splits == 1 else jnp.float32),
        grid=(order.num_tiles * order.tasks_per_tile,),
        compiler_params=plt.CompilerParams(num_warps=blocking.warps, num_stages=blocking.stages),
        interpret=backend.interpret,
        name=name,
    )(rows, tiles, projection)
