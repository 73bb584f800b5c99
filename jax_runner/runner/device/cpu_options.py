"""The compiler's options for programs that run on a CPU."""

import functools
from typing import Any

import jax
import numpy as np

WIDE_VECTORS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
_FUSED_SUMS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}


@functools.cache
def fused_sums() -> dict[str, Any]:
    """Returns options that fuse a sum with its operands, which makes a one-row `matmul` at least twice as fast.

    By default XLA hands sums to a library or splits them into trees, and either way their operands are copied first.
    """
    try:
        with jax.default_device("cpu"):
            jax.jit(abs).lower(np.float32(0)).compile(_FUSED_SUMS)
    except (jax.errors.JaxRuntimeError, ValueError):
        return {}  # a JAX that has renamed the experimental option is only slower
    return _FUSED_SUMS
