"""The grouped product for Ampere, Ada and Blackwell GPUs, in Pallas's Triton dialect.

A block takes one tile and a run of its output columns. The blocks of unused tiles come last, and exit at once.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from ....attention.paged.tasks import Ref
from ....attention.paged.triton import launch  # noqa: F401  # it silences JAX's deprecation warning
from ..backend import Projection
from ..config import Activation, MatmulBackend, MatmulShape
from ..tiling import ExpertTiles, fitting_rows

_MIN_SIZE = 16  # of each dimension of Triton's products


class TritonBlocking(NamedTuple):
    weight_rows: int  # of a block; a gated product divides them between gate and up
    depth: int  # inputs per step, at most
    warps: int
    stages: int


# By tile rows. They fit 99 KiB of shared memory and compile without spills. None has been timed.
_BLOCKINGS = {
    16: TritonBlocking(64, 128, warps=4, stages=4),
    32: TritonBlocking(64, 128, warps=4, stages=4),
    64: TritonBlocking(128, 64, warps=4, stages=4),
    128: TritonBlocking(128, 64, warps=8, stages=3),
}


def unsupported(shape: MatmulShape, capability: str | None) -> str | None:
    if capability is not None and float(capability) < 8:
        return f"needs an Ampere GPU or newer, and this one has compute capability {capability}"
    if capability is not None and shape.dtype == "float32":
        return "takes bfloat16 and float16 on a GPU, not float32"
    if any(matrix.scheme for matrix in shape.matrices):
        return "takes no quantized weights"
    for size in shape.matrices[0][:2]:
        if size % _MIN_SIZE:
            return f"takes sizes that are multiples of {_MIN_SIZE}, not {size}"
    return None


def tile_rows(backend: MatmulBackend, num_tokens: int, rows_per_expert: float) -> int:
    return fitting_rows(num_tokens, rows_per_expert, least=min(_BLOCKINGS), most=max(_BLOCKINGS))


def multiply(
    backend: MatmulBackend, rows: jax.Array, tiles: ExpertTiles, projection: Projection, activation: Activation | None
) -> jax.Array:
    num_tiles = len(tiles.experts)
    _, height, in_size = rows.shape
    blocking = _BLOCKINGS[height]
    num_parts = 1 if activation is None else 2
    out_size = projection.weights.shape[1] // num_parts
    width = min(blocking.weight_rows // num_parts, 1 << (out_size.bit_length() - 1))
    depth = math.gcd(in_size, blocking.depth)
    blocks_per_tile = pl.cdiv(out_size, width)

    def kernel(rows: Ref, tiles: ExpertTiles, projection: Projection, outputs: Ref) -> None:
        tile = lax.div(pl.program_id(0), jnp.int32(blocks_per_tile))
        own_start = lax.rem(pl.program_id(0), jnp.int32(blocks_per_tile)) * width
        # A tile's last block moves back to fit, and stores only the columns that are its own.
        start = pl.multiple_of(jnp.minimum(own_start, out_size - width), _MIN_SIZE)
        is_own = start + jnp.arange(width, dtype=jnp.int32) >= own_start
        parts = [pl.ds(part * out_size + start, width) for part in range(num_parts)]

        @pl.when(tile < tiles.num_used[0])
        def multiply_tile() -> None:
            expert = tiles.experts[tile]

            def add_step(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
                inputs = pl.ds(step * depth, depth)
                left = rows[tile if rows.shape[0] > 1 else 0, :, inputs]
                weights: Ref = projection.weights
                rights = [weights[expert, part, inputs] for part in parts]
                return [total + _dot(left, right) for total, right in zip(sums, rights, strict=True)]

            sums = lax.fori_loop(0, in_size // depth, add_step, [jnp.zeros((height, width), jnp.float32)] * num_parts)
            if projection.bias is not None:
                biases = [projection.bias[expert, part].astype(jnp.float32) for part in parts]
                sums = [total + bias[None] for total, bias in zip(sums, biases, strict=True)]
            results = sums[0] if activation is None else activation(*sums)
            plt.store(outputs.at[tile, :, parts[0]], results.astype(outputs.dtype), mask=is_own[None])

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((num_tiles, height, out_size), rows.dtype),
        grid=(num_tiles * blocks_per_tile,),
        compiler_params=plt.CompilerParams(num_warps=blocking.warps, num_stages=blocking.stages),
        interpret=backend.interpret,
        name="grouped_matmul_kernel" if activation is None else "gated_matmul_kernel",
    )(rows, tiles, projection)


def _dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """[rows, depth] times [columns, depth]."""
    return lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
