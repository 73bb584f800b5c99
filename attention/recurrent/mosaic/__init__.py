"""The backend for Hopper GPUs: decode in Pallas's Mosaic GPU dialect, and prefill with the Triton backend's kernels."""

import jax

from ...paged.mosaic.compat import CAN_INTERPRET
from ...paged.mosaic.layouts import ROWS
from .. import triton
from ..config import ScanShape
from ..triton import prefill
from .decode_kernel import TILE_COLUMNS, decode

__all__ = ["decode", "prefill", "unsupported"]


def unsupported(shape: ScanShape, capability: str | None) -> str | None:
    if capability is None and not CAN_INTERPRET:
        return f"can't be interpreted by JAX {jax.__version__}"
    if capability not in (None, "9.0"):
        return f"is for compute capability 9.0, not {capability}"
    if shape.value_dim % ROWS or shape.key_dim % TILE_COLUMNS:
        return f"takes states in multiples of {ROWS} by {TILE_COLUMNS}, not {shape.value_dim} by {shape.key_dim}"
    return triton.unsupported(shape, capability)
