"""Lets engines take turns on a GPU.

When a notebook runs `llm = LLM(...)` again, the old engine lives until the new one is built, and holds nearly all the
memory. So an engine that finds too little asks the idle ones to move out. One that is used again moves back in.
"""

import weakref
from typing import Protocol

import jax

from .device import gpu_memory


class Tenant(Protocol):
    @property
    def devices(self) -> list[jax.Device]: ...

    def move_out(self, weights_too: bool) -> None:
        """Frees the cache, and perhaps moves the weights to the host, unless another thread is using them."""


tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()


def make_room(device: jax.Device, wanted: int, asker: Tenant | None = None) -> int:
    """Frees memory until `wanted` bytes are free or nobody is left to ask. Returns the bytes that are free."""

    def free() -> int:
        memory = gpu_memory(device)
        return wanted if memory is None else memory.free

    for weights_too in (False, True):
        for tenant in list(tenants):
            if tenant is not asker and device in tenant.devices and free() < wanted:
                tenant.move_out(weights_too)
    return free()
