"""The grouped product of a layer of experts, and its kernels. docs/experts.md describes it."""

from .config import Activation, ExpertShape, MatmulBackend
from .experts import ExpertWeights, apply_experts
from .selection import select_matmul_backend, untried_matmul_backend

__all__ = [
    "Activation",
    "ExpertShape",
    "ExpertWeights",
    "MatmulBackend",
    "apply_experts",
    "select_matmul_backend",
    "untried_matmul_backend",
]
