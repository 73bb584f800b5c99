"""What differs between JAX 0.11.2 and 0.12.1, and between a GPU and the interpreter."""

import os
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....utils.cores import usable_cores
from ..tasks import Ref

# The older interpreter takes no wgmma operands from registers.
CAN_INTERPRET = jax.__version_info__ >= (0, 12, 1)
# The tests turn this on. Unless it is told to pass over registers, it takes their reuse by the next block for a race.
DETECT_RACES = False


def interpreter(interpret: bool) -> Any:
    """The `interpret` argument of `plgpu.kernel`."""
    return plgpu.InterpretGPUParams(detect_races=DETECT_RACES) if interpret else None


def await_prior_kernel(interpret: bool) -> None:
    """Every block calls this before it touches global memory.

    It makes the launch a dependent one: the kernel may start before the one in front of it has ended.
    """
    if not interpret:
        plgpu.griddepcontrol_wait()


def start_next_kernel(interpret: bool) -> None:
    """After `await_prior_kernel`, lets the next kernel start before this one ends.

    Only for a kernel whose results no kernel of XLA's reads. Those load with `ld.global.nc`, which ptxas may move in
    front of their wait.
    """
    if not interpret:
        plgpu.griddepcontrol_launch_dependents()


def can_specialise(interpret: bool) -> bool:
    """Whether a block may have several warpgroups.

    Each interpreted one blocks a thread of XLA's CPU pool while it waits for another, so a small pool deadlocks.
    """
    return not interpret or int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or usable_cores()) >= 4


def store_any(ref: Ref, value: jax.Array) -> None:
    """Stores registers to memory that may have no conflict-free pattern."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
