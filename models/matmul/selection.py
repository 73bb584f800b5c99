"""Chooses the grouped product's backend for a device."""

import jax

from .config import ExpertShape, MatmulBackend


def select_matmul_backend(shape: ExpertShape, name: str = "auto", device: jax.Device | None = None) -> MatmulBackend:
    return MatmulBackend()


def untried_matmul_backend(shape: ExpertShape, name: str, capability: str | None) -> MatmulBackend:
    return MatmulBackend()
