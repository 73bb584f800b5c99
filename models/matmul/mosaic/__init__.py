"""The products for Hopper GPUs, in Pallas's Mosaic GPU dialect."""

import jax

from ....attention.paged.mosaic.compat import CAN_INTERPRET
from ..backend import uneven_runs
from ..config import MatmulBackend, MatmulShape
from ..tiling import fitting_rows
from .blocking import SLAB
from .launch import MAX_TILE_ROWS, multiply, multiply_dense

__all__ = ["multiply", "multiply_dense", "tile_rows", "unsupported"]


def unsupported(shape: MatmulShape, capability: str | None) -> str | None:
    if capability is None and not CAN_INTERPRET:
        return f"needs JAX 0.12.1 or newer to be interpreted on a CPU, and this is {jax.__version__}"
    if capability not in (None, "9.0"):
        return f"needs a Hopper GPU, and this one has compute capability {capability}"
    if shape.dtype not in ("bfloat16", "float16"):
        return f"takes bfloat16 and float16, not {shape.dtype}"
    for size in shape.matrices[0][:2]:
        if size % 16 or size < SLAB:
            return f"takes sizes that are multiples of 16 from {SLAB}, not {size}"
    return uneven_runs(shape)


def tile_rows(backend: MatmulBackend, num_tokens: int, rows_per_expert: float) -> int:
    return fitting_rows(num_tokens, rows_per_expert, least=8, most=MAX_TILE_ROWS)
