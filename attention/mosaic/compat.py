"""What differs between JAX 0.11.2 and 0.12.1."""

from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

type Ref = Any  # a buffer or barrier inside a kernel; Pallas has no one public type for these

# The older interpreter takes no wgmma operands from registers.
CAN_INTERPRET = jax.__version_info__ >= (0, 12, 1)


def interpreter(interpret: bool) -> Any:
    """The `interpret` argument of `plgpu.kernel`."""
    return plgpu.InterpretGPUParams(detect_races=True) if interpret else None


def store_untiled(ref: Ref, value: jax.Array) -> None:
    """Stores registers to untiled shared memory, which has no conflict-free pattern."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
