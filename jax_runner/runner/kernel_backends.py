"""Chooses the backends of the kernels that aren't attention's: matrix products, and the recurrent mixers."""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from ..attention.kernels.backends import KernelBackend
from ..attention.kernels.operation import Operation
from ..attention.recurrent.backend import RECURRENT
from ..compilation.disk_cache import DiskCache
from ..models.matmul import MATMUL, ExpertShape, LinearShape

type KernelChoice = Callable[[Any], Hashable]  # from one of a model's `kernel_shapes` to its backend


def tried_backend(kernel_shape: Any, name: str, device: jax.Device) -> KernelBackend:
    """Returns a backend that works on the device. A trial that has passed in an earlier process is not run again."""
    operation, shape = _operation_and_shape(kernel_shape)
    return operation.select(shape, name, device, DiskCache.from_settings().run_trial)


def untried_backend(kernel_shape: Any, name: str = "xla", capability: str | None = None) -> KernelBackend:
    """Returns the backend that `tried_backend` would try first on a GPU of this compute capability (None: a CPU)."""
    operation, shape = _operation_and_shape(kernel_shape)
    return operation.first_choice(shape, name, capability)


def _operation_and_shape(kernel_shape: Any) -> tuple[Operation, Any]:
    if isinstance(kernel_shape, ExpertShape | LinearShape):
        return MATMUL, kernel_shape
    return RECURRENT, kernel_shape.scan_shape
