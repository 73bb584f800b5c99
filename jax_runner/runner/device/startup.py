"""Starts JAX, and says what kind of machine it runs on."""

import functools
import importlib.metadata
import os
from pathlib import Path

import jax

from ...attention.kernels.failures import extend_summary
from . import allocator, cuda_plugin, driver

_fell_back_to_cpu = False  # so `jax_platforms` is ours, and not the user's choice
_owner_pid: int | None = None  # of the process in which the first engine started


def open_device(memory_fraction: float, preallocate: bool = True) -> jax.Device:
    """Returns JAX's default device. If JAX hasn't started, it takes this fraction of a GPU, at once or as needed.

    Raises ValueError if the machine has an NVIDIA GPU that can't be used, unless the user has chosen another platform.
    """
    global _owner_pid
    check_not_forked()
    # This comes first, since JAX would print a traceback for a broken driver, and would start a mismatched plugin.
    if has_cuda_plugin(only=True) and (failure := driver_failure() or _plugin_mismatch()):
        raise _unusable_gpu(failure)
    try:
        device = _default_device() if _has_started() else _start(memory_fraction, preallocate)
    except (RuntimeError, AssertionError) as error:
        platforms = jax.config.values["jax_platforms"]
        cause = driver_failure() or _plugin_failure() or str(error) or "no device was found"
        raise _error_with_advice(f"JAX can't start with JAX_PLATFORMS={platforms or ''}: {cause}") from error
    _owner_pid = os.getpid()
    if device.platform == "cpu" and (failure := driver_failure()):
        raise _unusable_gpu(failure)
    if device.platform == "cpu" and _expects_gpu():
        raise _unusable_gpu(_plugin_failure() or "JAX was started without it earlier in this process")
    return device


def check_not_forked() -> None:
    """Raises RuntimeError in a forked child, which has none of JAX's threads and would wait for them for ever."""
    if _owner_pid not in (None, os.getpid()):
        raise RuntimeError(
            "an LLM can't be used in a process that was forked after JAX started; use threads, or start the process "
            'with multiprocessing.get_context("spawn") and build an LLM there'
        )


def driver_failure() -> str | None:
    """Returns why the NVIDIA driver doesn't start, or None if it does, is absent, or no GPU is there or wanted."""
    return driver.status().failure if may_use_gpu() else None


def _expects_gpu() -> bool:
    """Returns whether the driver has a GPU, and the user hasn't chosen another platform."""
    return may_use_gpu() and driver.status().works


def _plugin_mismatch() -> str | None:
    return cuda_plugin.version_mismatch() if _expects_gpu() else None


def _plugin_failure() -> str | None:
    """Says why JAX doesn't find a GPU that the driver has. Returns None if it would find it in a new process."""
    if not _expects_gpu():
        return None
    if not has_cuda_plugin():
        return f"JAX's CUDA plugin is not installed; {cuda_plugin.INSTALL_ADVICE}"
    return cuda_plugin.version_mismatch() or cuda_plugin.start_failure()


def _unusable_gpu(failure: str) -> ValueError:
    return _error_with_advice(f"the GPU can't be used, because {failure}")


def _error_with_advice(message: str) -> ValueError:
    return ValueError(extend_summary(message, ". To run on the CPU, set JAX_PLATFORMS=cpu in the environment."))


def _has_started() -> bool:
    try:
        from jax._src.xla_bridge import backends_are_initialized  # there is no public way to ask
    except ImportError:
        return False  # what `_start` sets has no effect on a JAX that runs
    return backends_are_initialized()


def _start(memory_fraction: float, preallocate: bool) -> jax.Device:
    _fall_back_to_cpu()
    with allocator.settings(memory_fraction, preallocate, is_cuda=has_cuda_plugin(only=True)):
        return _default_device()


def has_cuda_plugin(only: bool = False) -> bool:
    is_cuda = ["cuda" in name for name in _plugin_names()]
    return any(is_cuda) and (all(is_cuda) or not only)


@functools.cache
def _plugin_names() -> list[str]:
    """Returns the names of JAX's plugins, which takes a pass over every installed package."""
    return [plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")]


def has_bfloat16(capability: str | None) -> bool:
    """Returns False for an NVIDIA GPU before Ampere, and True for any other device."""
    return capability is None or float(capability) >= 8


def host_memory() -> int:
    """Returns the bytes of RAM, or the container's limit if that is lower."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return physical


def _default_device() -> jax.Device:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def may_use_gpu() -> bool:
    """Returns False if the user has chosen another platform, in any of JAX's ways."""
    default = jax.config.values["jax_default_device"]
    platforms = None if _fell_back_to_cpu else jax.config.values["jax_platforms"]
    choices = getattr(default, "platform", default), jax.config.values.get("jax_platform_name"), platforms
    chosen = next(filter(None, choices), "gpu")
    return chosen.split(",")[0].strip() in ("cuda", "gpu")


def _fall_back_to_cpu() -> None:
    """Selects the CPU if no driver works. JAX would too, but its CUDA plugin would print a traceback first."""
    global _fell_back_to_cpu
    if has_cuda_plugin(only=True) and not jax.config.values["jax_platforms"] and not driver.status().works:
        jax.config.update("jax_platforms", "cpu")
        _fell_back_to_cpu = True
