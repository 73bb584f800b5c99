"""The device, and the ceilings that kernels are measured against."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from ..attention import AttentionConfig
from ..attention.paged.backend import BACKENDS
from ..attention.paged.selection import objection_to
from ..runner.device.startup import driver_failure
from .check import Result
from .measuring import attempt, capability, seconds_per_call


def identify() -> Iterator[Result]:
    if failure := driver_failure():  # JAX would go on to the CPU, where every part passes
        yield {"error": failure}
        return
    shape = AttentionConfig(num_heads=1, num_kv_heads=1, head_dim=128)
    objections = {name: objection_to(shape, name, capability()) for name in BACKENDS}
    yield {
        "platform": "gpu" if capability() else "cpu",
        "device": jax.local_devices()[0].device_kind,
        "num_devices": jax.local_device_count(),
        "compute_capability": capability(),
        "jax": jax.__version__,
        "backends": [name for name, objection in objections.items() if not objection],
        "unusable_backends": {name: objection for name, objection in objections.items() if objection},
    }


def measure(_: Result) -> Iterator[Result]:
    elements, side = (1 << 28, 8192) if capability() else (1 << 18, 256)
    yield attempt("copy", _copy, elements)
    yield attempt("matrix product", _multiply, side)


def _copy(elements: int) -> Result:
    """Bytes read plus bytes written."""
    source = jnp.ones(elements, jnp.float32)
    return {"copy_gb_per_s": 2 * source.nbytes / seconds_per_call(jax.jit(jnp.negative), source) / 1e9}


def _multiply(side: int) -> Result:
    # Random, since a card draws less power on constants and so runs faster.
    left, right = jax.random.normal(jax.random.key(0), (2, side, side), jnp.bfloat16)
    product = jax.jit(jnp.matmul, compiler_options={"xla_gpu_enable_triton_gemm": False})  # no minutes of autotuning
    return {"matmul_tflop_per_s": 2 * side**3 / seconds_per_call(product, left, right) / 1e12}
