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
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


class GpuMemory(NamedTuple):
    card: int  # bytes on the GPU
    free: int  # bytes that JAX's allocator can still give


def open_device(memory_fraction: float) -> jax.Device:
    """JAX's default device. If JAX hasn't started, it is started with room for this share of a GPU."""
    if xla_bridge.backends_are_initialized():
        return _default_device()
    if has_cuda_plugin(only=True) and not jax.config.values["jax_platforms"] and _driver() is None:
        jax.config.update("jax_platforms", "cpu")  # or the plugin prints a traceback on its way to the CPU
    ours = {}
    if not any(os.environ.get(name) for name in FRACTION_VARIABLES):
        if memory_fraction > _JAX_DEFAULT_FRACTION:
            ours[FRACTION_VARIABLES[0]] = str(memory_fraction)
        elif _PREALLOCATE not in os.environ:
            ours[_PREALLOCATE] = (
                "false"  # the rest may be meant for this process or for another, so neither is shut out
            )
    os.environ.update(ours)
    try:
        return _default_device()
    except (RuntimeError, AssertionError) as error:
        platforms = jax.config.values["jax_platforms"]
        raise ValueError(
            f"JAX can't start with JAX_PLATFORMS={platforms}: {str(error) or 'no device was found'}"
        ) from error
    finally:
        for name in ours:
            del os.environ[name]  # child processes must not inherit them


def has_cuda_plugin(only: bool = False) -> bool:
    is_cuda = ["cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")]
    return any(is_cuda) and (all(is_cuda) or not only)


def gpu_memory(device: jax.Device) -> GpuMemory | None:
    """None for a CPU."""
    if device.platform != "gpu":
        return None
    stats, by_driver = device.memory_stats() or {}, _driver_memory(device.local_hardware_id)
    if not stats.get("bytes_limit"):  # the "platform" allocator keeps no account
        return by_driver
    free = stats["bytes_limit"] - stats["bytes_in_use"]
    if by_driver is None:
        return GpuMemory(stats["bytes_limit"], free)
    if "pool_bytes" in stats:  # a pool that grows on demand finds only what other processes have left
        free = min(free, by_driver.free + stats["pool_bytes"] - stats["bytes_in_use"])
    return GpuMemory(by_driver.card, free)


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


def _driver() -> ctypes.CDLL | None:
    """None without an NVIDIA GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def _driver_memory(ordinal: int) -> GpuMemory | None:
    """JAX tells only its allocator's limit, and which share of the card that is depends on its version and settings."""
    driver, handle, context = _driver(), ctypes.c_int(), ctypes.c_void_p()
    if driver is None or driver.cuDeviceGet(ctypes.byref(handle), ordinal):
        return None
    if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle):  # the one that JAX uses
        return None
    free, card = ctypes.c_size_t(), ctypes.c_size_t()
    if not driver.cuCtxPushCurrent_v2(context):
        driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(card))
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    driver.cuDevicePrimaryCtxRelease_v2(handle)
    return GpuMemory(card.value, free.value) if card.value else None
