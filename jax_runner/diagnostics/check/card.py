"""The device, and the ceilings that kernels are measured against."""

import importlib
import traceback
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from ...attention import AttentionConfig
from ...attention.paged.backend import BACKENDS
from ...attention.paged.selection import objection_to
from ...runner.device.allocator import unclaimed_bytes
from ...runner.device.startup import driver_failure, host_memory
from .measuring import capability, seeded, timer_of
from .worker import CheckTask, Result, Timer, task

_LEAST_GIB_FOR_8B = 20  # its weights take 15
_KERNEL_PACKAGES = ("attention.paged", "attention.recurrent", "models.matmul")


def identify() -> Iterator[CheckTask]:
    yield CheckTask("the machine", _describe_machine)


def measure() -> Iterator[CheckTask]:
    elements, side = (1 << 28, 8192) if capability() else (1 << 18, 256)
    yield task("copy", _copy, elements)
    yield task("matrix product", _multiply, side)


def models_for(free_gib: float | None) -> list[str]:
    """Returns the models to run on a card with this much free, or on a CPU for None. The largest comes first."""
    if free_gib is None:
        return ["tiny"]
    return ["Llama-3.1-8B", "Llama-3.2-1B"] if free_gib >= _LEAST_GIB_FOR_8B else ["Llama-3.2-1B"]


def _describe_machine() -> Result:
    if failure := driver_failure():  # on the CPU, every part would pass
        return {"error": failure}
    shape = AttentionConfig(num_heads=1, num_kv_heads=1, head_dim=128)
    objections = {name: objection_to(shape, name, capability()) for name in BACKENDS}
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
        "backends": [name for name, objection in objections.items() if not objection],
        "unusable_backends": {name: objection for name, objection in objections.items() if objection},
    } | ({"error": import_errors} if import_errors else {})


def _import_errors() -> Iterator[str]:
    """The parts pass over a backend that can't be imported, as they do one that isn't meant for this card."""
    for module in (f"{package}.{backend}" for package in _KERNEL_PACKAGES for backend in BACKENDS):
        try:
            importlib.import_module(f"...{module}", __package__)
        except Exception:
            yield f"the kernels of {module} can't be imported: {traceback.format_exc()}"


def _copy(elements: int) -> Timer:
    """The rate counts the bytes that are read and those that are written."""
    return timer_of(
        jax.jit(jnp.negative),
        lambda: (jnp.ones(elements, jnp.float32),),
        lambda seconds, copy: {"copy_gb_per_s": 2 * copy.nbytes / seconds / 1e9},
    )


def _multiply(side: int) -> Timer:
    return timer_of(
        jax.jit(jnp.matmul, compiler_options={"xla_gpu_enable_triton_gemm": False}),  # no minutes of autotuning
        lambda: (seeded(0, side, side), seeded(1, side, side)),
        lambda seconds, _: {"matmul_tflop_per_s": 2 * side**3 / seconds / 1e12},
    )
