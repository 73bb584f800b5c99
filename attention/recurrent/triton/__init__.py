"""The backend for Ampere GPUs and newer ones, in Pallas's Triton dialect."""

from ..config import ScanShape
from .decode_kernel import decode
from .prefill_kernels import prefill

__all__ = ["decode", "prefill", "unsupported"]

_MAX_KEY_DIM = 128  # a block keeps whole rows of the state, and a chunk's keys and queries


def unsupported(shape: ScanShape, capability: str | None) -> str | None:
    if capability is not None and float(capability) < 8:
        return f"needs an Ampere GPU or newer, and this one has compute capability {capability}"
    if shape.key_dim > _MAX_KEY_DIM:
        return f"takes keys of up to {_MAX_KEY_DIM} dimensions, not {shape.key_dim}"
    return None
