"""Products with quantized weights in plain JAX. They widen a block of rows at a time, and their loops are static."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ...quantization.array import FP8, QuantizedArray, dequantize, dequantize_halves
from ...quantization.packing import split_like_nibbles
from ..backend import has_whole_runs
from ..config import MatmulBackend
from .products import product, sum_of_products

# Weights that are widened at a time. A GPU pays for each block with launches, and a CPU's should stay in its cache.
_GPU_BLOCK = 1 << 22
_CPU_BLOCK = 1 << 20


def quantized_product(backend: MatmulBackend, rows: jax.Array, weights: QuantizedArray, index: jax.Array) -> jax.Array:
    """[rows, in] times matrix `index` of the stack: [rows, out] in float32."""
    _, out_size, in_size = weights.shape
    height = _block_height(backend, weights)
    is_halved = weights.scheme.bits == 4 and has_whole_runs(in_size, weights.scheme)
    # The barrier keeps XLA from reordering the rows again for every weight.
    parts = lax.optimization_barrier(split_like_nibbles(rows)) if is_halved else [rows]

    def multiply_block(block: jax.Array, sums: jax.Array) -> jax.Array:
        start = jnp.minimum(block * height, out_size - height)  # the last block moves back to fit
        own = _cut(weights, index, start, height)
        widened = dequantize_halves(own) if is_halved else [dequantize(own)]
        return lax.dynamic_update_slice_in_dim(sums, sum_of_products(parts, widened), start, axis=1)

    return lax.fori_loop(0, -(-out_size // height), multiply_block, jnp.zeros((len(rows), out_size), jnp.float32))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def differentiable_products(
    backend: MatmulBackend, rows: jax.Array, weights: QuantizedArray, indices: jax.Array
) -> jax.Array:
    """[tiles, rows, in] times a matrix for each tile. Only the rows get a gradient, for which it widens again."""
    return lax.map(lambda tile: quantized_product(backend, tile[0], weights, tile[1]), (rows, indices))


type _Saved = tuple[jax.Array, QuantizedArray, jax.Array]  # an empty array of the rows' type, the weights, the indices


def _forward(
    backend: MatmulBackend, rows: jax.Array, weights: QuantizedArray, indices: jax.Array
) -> tuple[jax.Array, _Saved]:
    return differentiable_products(backend, rows, weights, indices), (jnp.zeros(0, rows.dtype), weights, indices)


def _backward(backend: MatmulBackend, saved: _Saved, cotangents: jax.Array) -> tuple[jax.Array, None, None]:
    like_rows, weights, indices = saved
    # Or XLA could see that both passes widen the same weights, and keep them in between.
    tiles = lax.optimization_barrier((cotangents.astype(like_rows.dtype), indices))
    gradients = lax.map(lambda tile: _transposed_product(backend, tile[0], weights, tile[1]), tiles)
    return gradients.astype(like_rows.dtype), None, None


differentiable_products.defvjp(_forward, _backward)


def _transposed_product(
    backend: MatmulBackend, rows: jax.Array, weights: QuantizedArray, index: jax.Array
) -> jax.Array:
    """From [rows, out] to [rows, in] in float32."""
    _, out_size, in_size = weights.shape
    height = _block_height(backend, weights)

    def add_block(block: jax.Array, sums: jax.Array) -> jax.Array:
        start = jnp.minimum(block * height, out_size - height)
        is_new = start + jnp.arange(height) >= block * height
        columns = jnp.where(is_new[None], lax.dynamic_slice_in_dim(rows, start, height, axis=1), 0)
        return sums + product(columns, dequantize(_cut(weights, index, start, height)).T)

    return lax.fori_loop(0, -(-out_size // height), add_block, jnp.zeros((len(rows), in_size), jnp.float32))


def _block_height(backend: MatmulBackend, weights: QuantizedArray) -> int:
    """Blocks are of nearly equal heights, so that the last repeats few rows."""
    _, out_size, in_size = weights.shape
    is_on_cpu = backend.gpu is None and not backend.differentiable  # that one doesn't know its device
    most = max(1, (_CPU_BLOCK if is_on_cpu else _GPU_BLOCK) // in_size)
    num_blocks = -(-out_size // most)
    return -(-out_size // num_blocks)


def _cut(weights: QuantizedArray, index: jax.Array, start: jax.Array, height: int) -> QuantizedArray:
    """[height, in], with FP8 values as their bits."""
    values = weights.values
    if values.dtype == FP8:
        # To slice FP8, a CPU would widen the whole stack. Without the barrier, it would copy it in front of the loop.
        values, index, start = lax.optimization_barrier((values, index, start))
        values = lax.bitcast_convert_type(values, jnp.uint8)

    def cut(stack: jax.Array, axis: int) -> jax.Array:
        starts = [index, jnp.int32(0), jnp.int32(0)]
        sizes = [1, *stack.shape[1:]]
        starts[axis] = start.astype(jnp.int32)
        sizes[axis] = height
        return lax.dynamic_slice(stack, starts, sizes)[0]

    zeros = None if weights.zeros is None else cut(weights.zeros, 2)
    return QuantizedArray(cut(values, 1), cut(weights.scales, 2), zeros, weights.scheme)
