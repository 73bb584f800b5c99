"""The backend for Hopper GPUs, in Pallas's Mosaic GPU dialect."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..rope import Rope
from .compat import CAN_INTERPRET
from .decode_kernel import decode
from .prefill_kernel import prefill
from .rope_kernel import rope_and_write

__all__ = ["decode", "prefill", "rope_and_write", "unsupported"]


def unsupported(head_dim: int, rope: Rope, dtype: DTypeLike, device: jax.Device) -> str | None:
    if device.platform == "cpu":
        if not CAN_INTERPRET:
            return f"needs JAX 0.12.1 or newer to be interpreted on a CPU, and this is {jax.__version__}"
    elif getattr(device, "compute_capability", None) != "9.0":
        return f"needs a Hopper GPU, and this is {device.device_kind}"
    if head_dim not in (64, 128):
        return f"takes head sizes 64 and 128, and this model's is {head_dim}"
    if len(rope.frequencies) % 8:
        return f"rotates dimensions in multiples of 16, and this model rotates {2 * len(rope.frequencies)}"
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 and float16, not {jnp.dtype(dtype)}"
    return None
