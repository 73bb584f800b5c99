"""The products for Hopper GPUs, in Pallas's Mosaic GPU dialect."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....attention.kernels.mosaic import await_prior_kernel, interpreter, start_next_kernel
from ....attention.kernels.pallas import Ref, round_up
from ...quantization.array import QuantizedArray
from ..backend import Projection, unsupported_quantization
from ..config import Activation, MatmulBackend, MatmulShape, MatrixShape
from ..dense_tiling import DenseTiles, TaskOrder, cut_into_tiles, join_tiles, order_dense_tasks
from ..tiling import ExpertTiles, fitting_rows
from .activations import quantize_tiles
from .blocking import SLAB, Blocking
from .kernel import MatmulBlock, MatmulOperands, MatmulScratch
from .quantized import FourBitBlock, Fp8Block, split_halves

MAX_TILE_ROWS = 128


def unsupported_reason(shape: MatmulShape, capability: str | None) -> str | None:
    if shape.dtype not in ("bfloat16", "float16"):
        return f"takes bfloat16 and float16, not {shape.dtype}"
    for size in shape.matrices[0][:2]:
        if size % 16 or size < SLAB:
            return f"takes sizes that are multiples of 16 from {SLAB}, not {size}"
    return unsupported_quantization(shape)


def tile_rows(backend: MatmulBackend, num_tokens: int, rows_per_expert: float) -> int:
    return fitting_rows(num_tokens, rows_per_expert, least=8, most=MAX_TILE_ROWS)


def multiply(
    backend: MatmulBackend, rows: jax.Array, tiles: ExpertTiles, projection: Projection, activation: Activation | None
) -> jax.Array:
    _, tile_rows, in_size = rows.shape
    is_gated = activation is not None
    out_size = projection.weights.shape[1] // (2 if is_gated else 1)
    blocking = Blocking(tile_rows, in_size, out_size, is_gated, projection.scheme)
    order = TaskOrder(len(tiles.experts), -(-out_size // blocking.width))
    if blocking.shares_slab and isinstance(projection.weights, QuantizedArray):
        projection = projection._replace(weights=split_halves(projection.weights))
    name = "gated_matmul_kernel" if is_gated else "grouped_matmul_kernel"
    return _launch(backend, name, blocking, order, activation, MatmulOperands(rows, tiles, projection))


def multiply_dense(backend: MatmulBackend, inputs: jax.Array, weights: QuantizedArray, layer: jax.Array) -> jax.Array:
    _, out_size, in_size = weights.shape
    num_tiles = -(-len(inputs) // MAX_TILE_ROWS)
    rows = cut_into_tiles(inputs, round_up(-(-len(inputs) // num_tiles), 8))
    blocking = Blocking(rows.shape[1], in_size, out_size, is_gated=False, scheme=weights.scheme)
    matrix = MatrixShape(out_size, in_size, weights.scheme)
    order = order_dense_tasks(rows, matrix, blocking.width, blocking.depth, blocking.blocks_per_sm * backend.num_sms)
    operands = MatmulOperands(rows, DenseTiles(layer[None]), Projection(weights, bias=None))
    return join_tiles(_launch(backend, "dense_matmul_kernel", blocking, order, None, operands), inputs)


def _launch(
    backend: MatmulBackend,
    name: str,
    blocking: Blocking,
    order: TaskOrder,
    activation: Activation | None,
    operands: MatmulOperands,
) -> jax.Array:
    """Launches the kernel. Returns [splits * tiles, tile rows, out], in float32 if there are several splits."""
    dtype = operands.rows.dtype
    num_blocks = min(blocking.blocks_per_sm * backend.num_sms, order.num_tiles * order.tasks_per_tile)
    block_type = MatmulBlock if blocking.scheme is None else Fp8Block if blocking.is_fp8 else FourBitBlock
    if blocking.is_fp8 and not blocking.quantizes_rows:
        rows, row_scales = quantize_tiles(backend, operands.rows, operands.tiles, blocking.depth)
        operands = operands._replace(rows=rows, row_scales=row_scales)

    def kernel(operands: MatmulOperands, outputs: Ref, *, scratch: MatmulScratch) -> None:
        await_prior_kernel(backend.interpret)
        if blocking.is_gated:
            start_next_kernel(backend.interpret)  # only the down product's kernels read these results
        block_type(blocking, order, num_blocks, activation, backend.interpret, operands, outputs, scratch).run()

    out_shape = order.num_splits * order.num_tiles, blocking.tile_rows, blocking.out_size
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(out_shape, dtype if order.num_splits == 1 else jnp.float32),
        grid=(num_blocks,),
        grid_names=("block",),
        kernel_name=name,
        scratch_types={"scratch": block_type.scratch_types(blocking, order, operands, dtype)},
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpreter(backend.interpret),
    )(operands)
