"""The backend in plain JAX: for CPUs, for gradients, and for GPUs and shapes that the kernels don't take."""

from ..config import ScanShape
from .chunks import prefill
from .step import decode

__all__ = ["decode", "prefill", "unsupported"]


def unsupported(shape: ScanShape, capability: str | None) -> str | None:
    return None
