"""Lets engines take turns on a GPU.

When a notebook runs `llm = LLM(...)` again, the old engine lives until the new one is built, and holds nearly all the
memory. So an engine that finds too little asks the idle ones to move out. One that is used again moves back in.
"""

import weakref
from typing import Protocol

import jax

from ..device import allocator


class Tenant(Protocol):
    @property
    def devices(self) -> list[jax.Device]: ...

    def move_out(self, weights_too: bool) -> None:
        """Frees the cache, and perhaps moves the weights to the host, unless another thread is using them."""


tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()


def make_room(device: jax.Device, wanted: int, asker: Tenant | None = None, in_one_block: bool = False) -> None:
    """Frees memory until `wanted` bytes are free or nobody is left to ask."""

    def has_room() -> bool:
        memory = allocator.gpu_memory(device)
        return memory is None or (memory.contiguous if in_one_block else memory.free) >= wanted

    for weights_too in (False, True):
        for tenant in list(tenants):
            if tenant is not asker and device in tenant.devices and not has_room():
                tenant.move_out(weights_too)
