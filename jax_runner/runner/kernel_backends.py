"""Chooses the backends of an engine's kernels: attention, matrix products and recurrent scans."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax

from ..attention import AttentionConfig, select_backend
from ..attention.kernels.backends import KernelBackend, compute_capability
from ..attention.kernels.failures import extend_summary
from ..attention.kernels.operation import Operation
from ..attention.paged.selection import ATTENTION
from ..attention.recurrent.backend import RECURRENT
from ..compilation.disk_cache import DiskCache
from ..models.matmul import MATMUL, ExpertShape, LinearShape

type KernelChoice = Callable[[Any], Hashable]  # from one of a model's `kernel_shapes` to its backend


def tried_attention(
    layer: AttentionConfig, name: str, device: jax.Device, decode_query_lens: Collection[int]
) -> AttentionConfig:
    """Returns the attention layer with a backend that works on the device."""
    _check_fits(layer, name, compute_capability(device))
    run_trial = DiskCache.from_settings().run_trial
    return select_backend(layer, name, device, decode_query_lens=decode_query_lens, run_trial=run_trial)


def untried_attention(layer: AttentionConfig, name: str, capability: str | None) -> AttentionConfig:
    """Returns the attention layer with the backend that `tried_attention` would try first."""
    _check_fits(layer, name, capability)
    return layer.with_backend(ATTENTION.first_choice(layer, name, capability))


def tried_backend(kernel_shape: Any, name: str, device: jax.Device) -> KernelBackend:
    """Returns a backend that works on the device. A trial that has passed in an earlier process is not run again."""
    operation, shape = _operation_and_shape(kernel_shape)
    return operation.select(shape, name, device, DiskCache.from_settings().run_trial)


def untried_backend(kernel_shape: Any, name: str = "xla", capability: str | None = None) -> KernelBackend:
    """Returns the backend that `tried_backend` would try first on a GPU of this compute capability (None: a CPU)."""
    operation, shape = _operation_and_shape(kernel_shape)
    return operation.first_choice(shape, name, capability)


def _check_fits(layer: AttentionConfig, name: str, capability: str | None) -> None:
    """Refuses an `attention_backend` that attention itself would have to pass over."""
    if name != "auto" and (reason := ATTENTION.unsupported_reason(layer, name, capability)):
        raise ValueError(extend_summary(f"attention_backend={name!r} {reason}", "; use 'auto' or 'xla'"))


def _operation_and_shape(kernel_shape: Any) -> tuple[Operation, Any]:
    if isinstance(kernel_shape, ExpertShape | LinearShape):
        return MATMUL, kernel_shape
    return RECURRENT, kernel_shape.scan_shape
