"""XLA's GPU allocator: how to start it, and what it can still give.

The allocator takes regions from the driver and keeps them, and an array must lie within one. With preallocation it
takes one region, of a fraction of the card that is fixed when JAX starts. Without, it takes regions of doubling sizes
as they are needed, which soon leaves none that is large enough for the cache.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...compilation.stored_jit import zeros
from . import driver

FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
JAX_DEFAULT_FRACTION = 0.75
_SMALLEST_FRACTION = 0.001  # so that JAX starts, and the engine can refuse a smaller fraction with its numbers
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_OFF = ("false", "False", "0")  # JAX's spellings
_CLIENT_OPTIONS = "jax_pjrt_client_create_options"
_RESERVATION_CAN_GROW = jax.__version_info__ >= (0, 12, 1)
_BACKOFF = 0.9  # where the driver refuses a region, the allocator tries again with this much of it
_MIB = 1 << 20


class GpuMemory(NamedTuple):
    card: int  # bytes on the GPU
    free: int  # bytes that the allocator can still give, in all
    largest_block: int  # of those, the most that lie together in a region that it has
    largest_growth: int = 0  # the largest new region that it is sure to get

    @property
    def contiguous(self) -> int:
        """The largest array that can be allocated."""
        return max(self.largest_block, self.largest_growth)


@contextlib.contextmanager
def settings(fraction: float, preallocate: bool, is_cuda: bool) -> Iterator[None]:
    """Makes a JAX that starts inside take this fraction of each GPU, at once or as needed. The user's settings win."""
    fraction_text = f"{max(fraction, _SMALLEST_FRACTION):.6f}"
    variables = _variables(fraction_text, preallocate)
    # JAX's own reservation grows when it is full. A smaller one must too, or it would shut out a trainer.
    may_grow = FRACTION_VARIABLES[0] in variables and fraction <= JAX_DEFAULT_FRACTION
    sets_policy = may_grow and is_cuda and _RESERVATION_CAN_GROW and jax.config.values[_CLIENT_OPTIONS] is None
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    if sets_policy:
        jax.config.update(_CLIENT_OPTIONS, {"memory_fraction_policy": f"{fraction_text}+"})
    try:
        yield
    finally:
        if sets_policy:
            jax.config.update(_CLIENT_OPTIONS, None)
        for name, value in before.items():  # child processes must not inherit ours
            del os.environ[name]
            if value is not None:
                os.environ[name] = value


def gpu_memory(device: jax.Device) -> GpuMemory | None:
    """Returns what the allocator can still give on a GPU, or None for a CPU."""
    if device.platform != "gpu":
        return None
    stats = device.memory_stats() or {}
    card = driver.memory(device.local_hardware_id)
    if not (limit := stats.get("bytes_limit")):  # the "platform" allocator keeps no account
        return card and GpuMemory(card.total, card.free, largest_block=card.free)
    total = card.total if card else limit
    if "pool_bytes" not in stats:  # the "cuda_async" allocator has no regions
        free = limit - stats["bytes_in_use"]
        return GpuMemory(total, free, largest_block=free)
    untaken = limit - stats["pool_bytes"]
    largest_growth = untaken
    if card and card.free < untaken:  # other processes have some of it
        untaken = card.free
        largest_growth = int(card.free * _BACKOFF)
    free_in_pool = stats["pool_bytes"] - stats["bytes_in_use"]
    largest_block = stats.get("largest_free_block_bytes") or free_in_pool
    return GpuMemory(total, free_in_pool + untaken, largest_block, largest_growth)


def is_unused(device: jax.Device) -> bool:
    """Returns whether the allocator takes regions, and has none yet."""
    return (device.memory_stats() or {}).get("pool_bytes") == 0


def unclaimed_bytes(device: jax.Device) -> int:
    """Returns the bytes that no process has taken, or the allocator's limit if the driver can't be asked."""
    card = driver.memory(device.local_hardware_id)
    return card.free if card else device.memory_stats()["bytes_limit"]


def reserve(device: jax.Device, size: int) -> None:
    """Has the allocator take these bytes as one region, or as many of them as it can, unless it has such a block."""
    jax.block_until_ready(zeros((1,), jnp.uint32, device))  # a preallocation is made only at the first use
    memory = gpu_memory(device)
    assert memory is not None
    rows = min(-(-size // _MIB), memory.largest_growth // _MIB)
    if rows * _MIB > memory.largest_block:
        jax.block_until_ready(zeros((rows, _MIB // 4), jnp.uint32, device))  # the region outlives the array


def is_exhausted(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def _variables(fraction_text: str, preallocate: bool) -> dict[str, str]:
    if any(os.environ.get(name) for name in FRACTION_VARIABLES):
        return {}
    users_choice = os.environ.get(_PREALLOCATE)
    if preallocate or users_choice in _OFF:
        return {FRACTION_VARIABLES[0]: fraction_text}
    if users_choice:
        return {}  # they asked for JAX's own reservation, and the fraction is only meant as a limit
    return {FRACTION_VARIABLES[0]: fraction_text, _PREALLOCATE: "false"}
