"""Chooses the backends of the kernels that aren't attention's: matrix products, and the recurrent mixers."""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from ..attention.recurrent.backend import select_recurrent_backend, untried_recurrent_backend
from ..models.matmul import ExpertShape, LinearShape, select_matmul_backend, untried_matmul_backend

type KernelChoice = Callable[[Any], Hashable]  # from one of a model's `kernel_shapes` to its backend


def tried_backend(shape: Any, name: str, device: jax.Device) -> Hashable:
    if isinstance(shape, ExpertShape | LinearShape):
        return select_matmul_backend(shape, name, device)
    return select_recurrent_backend(shape, name, device)


def untried_backend(shape: Any, name: str = "xla", capability: str | None = None) -> Hashable:
    if isinstance(shape, ExpertShape | LinearShape):
        return untried_matmul_backend(shape, name, capability)
    return untried_recurrent_backend(shape, name, capability)
