"""Products of experts and of quantized weights. docs/kernels.md describes them."""

from .config import Activation, ExpertShape, LinearShape, MatmulBackend
from .layers import ExpertWeights, apply_experts, apply_linear, weighted_rows
from .selection import MATMUL, select_matmul_backend

__all__ = [
    "MATMUL",
    "Activation",
    "ExpertShape",
    "ExpertWeights",
    "LinearShape",
    "MatmulBackend",
    "apply_experts",
    "apply_linear",
    "select_matmul_backend",
    "weighted_rows",
]
