"""Layouts of registers and of shared memory that the kernels share."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ..tasks import Ref

THREADS = 128  # of a warpgroup
ROWS = 64  # the height of a wgmma
MAX_COLUMNS = 256  # of a wgmma, of a TMA box, and of the results that a warpgroup has registers for
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def swizzle_width(*lengths: int) -> int:
    """It must divide an operand's width, and the length that a wgmma sums over."""
    return math.gcd(*lengths, 64)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, width: int | None = None) -> Any:
    """Shared memory that wgmma can read. TMA fills it in whole groups of 8 rows. `width` defaults to the widest."""
    width = width or swizzle_width(shape[-1])
    line_bytes = width * jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(line_bytes)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def row_addressable(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory that TMA can fill and drain from any even row: a copy must start at a multiple of 128 bytes.

    JAX infers the layout, and may swizzle it in tiles of under 8 rows. Registers must then be moved in whole rows, from
    a multiple of 8: a slice that starts inside the pattern is addressed wrongly, which only the emulator shows.
    """
    return plgpu.SMEM(shape, dtype, transforms=())


def strided(width: int) -> Any:
    """A vector in which each thread has one run of neighbours."""
    return plgpu.Layout.WG_STRIDED((width,), vec_size=width // THREADS)


def load_any(ref: Ref, layout: Any = MATRIX) -> jax.Array:
    """Loads registers from memory that may have no conflict-free pattern."""
    return plgpu.load(ref, layout=layout, optimized=False)


def filled(shape: tuple[int, ...], value: float, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A matrix, or one value per row."""
    return plgpu.layout_cast(jnp.full(shape, value, dtype), MATRIX if len(shape) == 2 else PER_ROW)


def indices(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Each element's row (axis 0) or column (axis 1)."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def across_columns(per_row: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcast_in_dim(per_row, shape, [0])


def across_rows(per_column: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcast_in_dim(per_column, shape, [1])
