"""The grouped product in plain JAX, for any device, dtype and shape."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from .backend import Projection
from .config import Activation, ExpertShape, MatmulBackend
from .tiling import ExpertTiles, fitting_rows

_MAX_ROWS = 128
# On a CPU, a dot copies and repacks its expert first, which takes as long as about this many one-row products.
_ROWS_PER_DOT = 8


def unsupported(shape: ExpertShape, capability: str | None) -> str | None:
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
        return jax.checkpoint(functools.partial(_multiply_at_once, activation))(rows, tiles, projection)

    def multiply_tile(tile: jax.Array, outputs: jax.Array) -> jax.Array:
        own = jax.tree.map(lambda stack: stack[tiles.experts[tile]], projection)
        return outputs.at[tile].set(_project(activation, rows[tile if len(rows) > 1 else 0], own))

    out_size = projection.weights.shape[1] // (2 if activation else 1)
    outputs = jnp.zeros((len(tiles.experts), rows.shape[1], out_size), rows.dtype)
    return lax.fori_loop(0, tiles.num_used[0], multiply_tile, outputs)


def _multiply_at_once(
    activation: Activation | None, rows: jax.Array, tiles: ExpertTiles, projection: Projection
) -> jax.Array:
    """A loop's gradient would add up a whole stack of weights for every tile. A gather's is one scatter."""
    is_used = jnp.arange(len(rows)) < tiles.num_used[0]
    experts = jnp.where(is_used, tiles.experts, len(projection.weights))
    own = jax.tree.map(lambda stack: stack.at[experts].get(mode="fill", fill_value=0), projection)
    return jax.vmap(functools.partial(_project, activation))(rows, own)


def _project(activation: Activation | None, rows: jax.Array, expert: Projection) -> jax.Array:
    """[tile rows, in] times one expert's [out, in]."""
    if len(rows) == 1:
        # This reads the expert where it lies in the stack, and a dot would copy it first.
        sums = (rows.astype(jnp.float32) * expert.weights.astype(jnp.float32)).sum(axis=1)[None]
    else:
        # Left alone, a GPU rounds float32 operands to ten bits.
        precision = lax.Precision.HIGHEST if rows.dtype == jnp.float32 else None
        sums = jnp.einsum("ri,oi->ro", rows, expert.weights, precision=precision, preferred_element_type=jnp.float32)
    if expert.bias is not None:
        sums += expert.bias[None].astype(jnp.float32)
    if activation is not None:
        sums = activation(*jnp.split(sums, 2, axis=1))
    return sums.astype(rows.dtype)
