"""How 4-bit values lie in bytes. Only this module and the kernels know. It takes NumPy and JAX arrays alike."""

from typing import Any


def pack_nibbles(nibbles: Any) -> Any:
    """From [..., in] uint8 below 16 to [..., in / 2] uint8."""
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def unpack_nibbles(packed: Any) -> Any:
    """The reverse of `pack_nibbles`."""
    pairs = packed.__array_namespace__().stack([packed & 15, packed >> 4], axis=-1)
    return pairs.reshape(*packed.shape[:-1], -1)
