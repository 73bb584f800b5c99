"""Shapes and layouts that the kernels share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from .compat import Ref

ROWS = 64  # the height of a wgmma
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory that wgmma can read. TMA fills it in whole groups of 8 rows."""
    transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def untiled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory that TMA can fill and drain at any row."""
    return plgpu.SMEM(shape, dtype, transforms=())


def load_untiled(ref: Ref) -> jax.Array:
    return plgpu.load(ref, layout=MATRIX, optimized=False)


def indices(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Each element's row (axis 0) or column (axis 1)."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def across_columns(per_row: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcast_in_dim(per_row, shape, [0])


def across_rows(per_column: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcast_in_dim(per_column, shape, [1])
