"""The products in plain JAX, for any device, dtype and shape."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ...quantization.array import QuantizedArray
from ..backend import Projection
from ..config import Activation, MatmulBackend, MatmulShape
from ..tiling import ExpertTiles, fitting_rows
from .products import product
from .quantized import differentiable_products, quantized_product

_MAX_ROWS = 128
# On a CPU, a dot copies and repacks its expert first, which takes as long as about this many one-row products.
_ROWS_PER_DOT = 8


def unsupported(shape: MatmulShape, capability: str | None) -> str | None:
    return None


def tile_rows(backend: MatmulBackend, num_tokens: int, rows_per_expert: float) -> int:
    if backend.differentiable:  # with no limit, it copies at most one and a half times a layer's weights
        return fitting_rows(num_tokens, rows_per_expert, least=1, most=num_tokens)
    if backend.gpu is None and rows_per_expert <= _ROWS_PER_DOT:
        return 1
    return fitting_rows(num_tokens, rows_per_expert, least=1, most=_MAX_ROWS)


def multiply(
    backend: MatmulBackend, rows: jax.Array, tiles: ExpertTiles, projection: Projection, activation: Activation | None
) -> jax.Array:
    if backend.differentiable:
        return jax.checkpoint(functools.partial(_multiply_at_once, backend, activation))(rows, tiles, projection)
    weights, bias = projection

    def multiply_tile(tile: jax.Array, outputs: jax.Array) -> jax.Array:
        expert = tiles.experts[tile]
        own_rows = rows[tile if len(rows) > 1 else 0]
        if isinstance(weights, QuantizedArray):
            sums = quantized_product(backend, own_rows, weights, expert)
        else:
            sums = product(own_rows, weights[expert])
        results = _finish(activation, sums, None if bias is None else bias[expert])
        return outputs.at[tile].set(results.astype(rows.dtype))

    out_size = weights.shape[1] // (2 if activation else 1)
    outputs = jnp.zeros((len(tiles.experts), rows.shape[1], out_size), rows.dtype)
    return lax.fori_loop(0, tiles.num_used[0], multiply_tile, outputs)


def multiply_dense(backend: MatmulBackend, inputs: jax.Array, weights: QuantizedArray, layer: jax.Array) -> jax.Array:
    if backend.differentiable:
        return differentiable_products(backend, inputs[None], weights, layer[None])[0].astype(inputs.dtype)
    return quantized_product(backend, inputs, weights, layer).astype(inputs.dtype)


def _multiply_at_once(
    backend: MatmulBackend, activation: Activation | None, rows: jax.Array, tiles: ExpertTiles, projection: Projection
) -> jax.Array:
    """A loop's gradient would add up a whole stack of weights for every tile. A gather's is one scatter."""
    weights, bias = projection
    is_used = jnp.arange(len(rows)) < tiles.num_used[0]
    experts = jnp.where(is_used, tiles.experts, weights.shape[0])

    def gather(stack: jax.Array) -> jax.Array:
        return stack.at[experts].get(mode="fill", fill_value=0)

    if isinstance(weights, QuantizedArray):
        sums = jnp.where(is_used[:, None, None], differentiable_products(backend, rows, weights, experts), 0)
    else:
        sums = jax.vmap(product)(rows, gather(weights))
    results = jax.vmap(functools.partial(_finish, activation))(sums, None if bias is None else gather(bias))
    return results.astype(rows.dtype)


def _finish(activation: Activation | None, sums: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Of one tile, [tile rows, out]."""
    if bias is not None:
        sums += bias[None].astype(jnp.float32)
    return sums if activation is None else activation(*jnp.split(sums, 2, axis=1))
