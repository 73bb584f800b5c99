"""Describes the machine, and measures the bandwidth and the matrix rate that kernels are held against."""

import itertools
import traceback
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from ....attention import AttentionConfig
from ....attention.kernels.backends import KERNEL_SETS, import_kernels
from ....attention.paged.selection import ATTENTION
from ....runner.device.allocator import unclaimed_bytes
from ....runner.device.startup import driver_failure, host_memory
from ..worker import CheckTask, Result, Timer, task
from .measuring import capability, kernel_timer, seeded

_LEAST_GIB_FOR_8B = 20  # the weights take 15 GiB
_KERNEL_PACKAGES = ("attention.paged", "attention.recurrent", "models.matmul")


def identify() -> Iterator[CheckTask]:
    yield CheckTask("the machine", _describe_machine)


def measure() -> Iterator[CheckTask]:
    num_elements, side = (1 << 28, 8192) if capability() else (1 << 18, 256)
    yield task("copy", _time_copy, num_elements)
    yield task("matrix product", _time_product, side)


def models_for(free_gib: float | None) -> list[str]:
    """Returns the models to run on a card with this much free, or on a CPU for None. The largest comes first."""
    if free_gib is None:
        return ["tiny"]
    return ["Llama-3.1-8B", "Llama-3.2-1B"] if free_gib >= _LEAST_GIB_FOR_8B else ["Llama-3.2-1B"]


def _describe_machine() -> Result:
    if failure := driver_failure():  # on the CPU, every part would pass
        return {"error": failure}
    shape = AttentionConfig(num_heads=1, num_kv_heads=1, head_dim=128)
    reasons = {name: ATTENTION.unsupported_reason(shape, name, capability()) for name in KERNEL_SETS}
    device = jax.local_devices()[0]
    free_gib = unclaimed_bytes(device) / 2**30 if capability() else None
    import_errors = "\n".join(_import_errors())
    return {
        "platform": "gpu" if capability() else "cpu",
        "device": device.device_kind,
        "num_devices": jax.local_device_count(),
        "compute_capability": capability(),
        "free_gib": free_gib,
        "host_gib": host_memory() / 2**30,
        "jax": jax.__version__,
        "models": models_for(free_gib),
        "backends": [name for name, reason in reasons.items() if not reason],
        "unusable_backends": {name: reason for name, reason in reasons.items() if reason},
    } | ({"error": import_errors} if import_errors else {})


def _import_errors() -> Iterator[str]:
    """Yields an error for each set of kernels that can't be imported, since the other parts would just leave it out."""
    for package, kernels in itertools.product(_KERNEL_PACKAGES, KERNEL_SETS):
        try:
            import_kernels(f"jax_runner.{package}", kernels)
        except Exception:
            yield f"the {kernels} kernels of {package} can't be imported: {traceback.format_exc()}"


def _time_copy(num_elements: int) -> Timer:
    num_bytes = 2 * 4 * num_elements  # read and written
    timer = kernel_timer(jax.jit(jnp.negative), lambda: (jnp.ones(num_elements, jnp.float32),), num_bytes=num_bytes)
    return lambda: {"copy_gb_per_s": timer()["gb_per_s"]}


def _time_product(side: int) -> Timer:
    program = jax.jit(jnp.matmul, compiler_options={"xla_gpu_enable_triton_gemm": False})  # no minutes of autotuning
    timer = kernel_timer(program, lambda: (seeded(0, side, side), seeded(1, side, side)), flops=2 * side**3)
    return lambda: {"matmul_tflop_per_s": timer()["tflop_per_s"]}
