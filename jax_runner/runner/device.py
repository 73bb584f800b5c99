"""Starts JAX, and says how much memory its device has."""

import ctypes
import importlib.metadata
import os
from pathlib import Path
from typing import NamedTuple

import jax
from jax._src import xla_bridge  # there is no public way to ask whether JAX has started

FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_JAX_DEFAULT_FRACTION = 0.75
_started_with_fraction = _JAX_DEFAULT_FRACTION


class GpuMemory(NamedTuple):
    card: int  # bytes on the GPU
    free: int  # bytes that JAX's allocator can still give


def open_device(memory_fraction: float) -> jax.Device:
    """JAX's default device. If JAX hasn't started, it is started with room for this share of a GPU."""
    if xla_bridge.backends_are_initialized():
        return _default_device()
    plugins = [plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")]
    only_cuda = plugins and all("cuda" in name for name in plugins)
    if only_cuda and not jax.config.values["jax_platforms"] and not _has_nvidia_gpu():
        jax.config.update("jax_platforms", "cpu")  # or the plugin prints a traceback on its way to the CPU
    if memory_fraction <= _JAX_DEFAULT_FRACTION or any(os.environ.get(name) for name in FRACTION_VARIABLES):
        return _default_device()
    os.environ[FRACTION_VARIABLES[0]] = str(memory_fraction)
    try:
        device = _default_device()
    finally:
        del os.environ[FRACTION_VARIABLES[0]]  # child processes must not inherit it
    global _started_with_fraction
    _started_with_fraction = memory_fraction
    return device


def gpu_memory(device: jax.Device) -> GpuMemory | None:
    """None where the allocator keeps no account, as on a CPU."""
    stats = device.memory_stats()
    if not stats or not stats.get("bytes_limit"):
        return None
    fraction = next(filter(None, map(os.environ.get, FRACTION_VARIABLES)), _started_with_fraction)
    return GpuMemory(int(stats["bytes_limit"] / float(fraction)), stats["bytes_limit"] - stats["bytes_in_use"])


def host_memory() -> int:
    """Bytes of RAM, or the container's limit if that is lower."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return physical


def _default_device() -> jax.Device:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def _has_nvidia_gpu() -> bool:
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False
