"""Turns quantized values into 16-bit floats by their bits, inside a kernel. A GPU's conversions are slower."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..quantization.scheme import QuantScheme

# Takes a shift, a mask and the bits to flip, and returns ((code << shift) & mask) ^ flipped for each value, in 16 bits.
# The mask must lie within the shifted code.
type MoveBits = Callable[[int, int, int], jax.Array]

_FLOATS = {"fp8": jnp.float8_e4m3fn, "fp4": jnp.float4_e2m1fn}
_BOTH_HALVES = 0x10001
_AND_THEN_XOR = (0xF0 & 0xCC) ^ 0xAA  # as lop3's truth table


def dequantize_four_bits(
    move_bits: MoveBits,
    scheme: QuantScheme,
    scales: jax.Array,  # [rows] as they are stored
    zeros: jax.Array | None,  # [rows]; None: the scheme has none
    dtype: DTypeLike,
    interpret: bool,
) -> jax.Array:
    """Returns the [rows, inputs] weights of one group. Each is rounded once, as in a dequantized checkpoint."""
    if scheme.kind == "fp4":
        values = dequantize_float(move_bits, "fp4", dtype, interpret)
        scales = lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)  # a bare exponent
    else:
        values = dequantize_int4(move_bits, zeros, jnp.float16 if dtype == jnp.float32 else dtype).astype(dtype)
    return values * lax.broadcast_in_dim(scales.astype(dtype), values.shape, [0])


def dequantize_int4(move_bits: MoveBits, zeros: jax.Array | None, dtype: DTypeLike) -> jax.Array:
    """Returns each value less its row's zero, in a 16-bit type.

    A value's bits go below the power of two whose ulp is 1. Flipping the top bit of two's complement adds 8.
    """
    info = jnp.finfo(dtype)
    exponent = info.maxexp - 1 + info.nmant
    values = lax.bitcast_convert_type(move_bits(0, 15, exponent << info.nmant | 8), dtype)
    offset = 2 ** int(info.nmant) + 8
    if zeros is None:
        return values - jnp.asarray(offset, dtype)
    offsets = (zeros.astype(jnp.int32) + offset).astype(jnp.float32).astype(dtype)
    return values - lax.broadcast_in_dim(offsets, values.shape, [0])


def dequantize_float(move_bits: MoveBits, kind: str, dtype: DTypeLike, interpret: bool) -> jax.Array:
    """Moves FP8 or FP4 fields to the low end of a wider exponent, which keeps subnormals, and corrects the bias.

    E4M3's NaN becomes 480.
    """
    source = jnp.finfo(_FLOATS[kind])
    target = jnp.finfo(jnp.float16 if interpret else dtype)  # a CPU would flush bfloat16's subnormals
    shift = target.nmant - source.nmant
    sign = move_bits(target.bits - source.bits, 0x8000, 0)
    size = move_bits(shift, (2 ** (source.bits - 1) - 1) << shift, 0)
    values = lax.bitcast_convert_type(sign | size, target.dtype)
    return (values * jnp.asarray(2.0 ** (source.minexp - target.minexp), target.dtype)).astype(dtype)


def move_plainly(codes: jax.Array, shift: int, mask: int, flipped: int) -> jax.Array:
    """Implements `MoveBits` for a CPU, which runs no assembly."""
    return ((codes.astype(jnp.uint16) << shift) & jnp.uint16(mask)) ^ jnp.uint16(flipped)


def move_in_ptx(target: str, source: str, shift: int, mask: int, flipped: int) -> str:
    """Returns the PTX of `MoveBits` for the two codes in a register's halves. A negative shift goes to the right."""
    shifting = f"{'shl' if shift > 0 else 'shr'}.b32 {target}, {source}, {abs(shift)};"
    if not flipped:  # ptxas can join this with a later `or`
        return f"{shifting} and.b32 {target}, {target}, {mask * _BOTH_HALVES:#x};"
    # Left alone, it takes an instruction for each constant.
    constants = f"{mask * _BOTH_HALVES:#x}, {flipped * _BOTH_HALVES:#x}, {_AND_THEN_XOR:#x}"
    return f"{shifting} lop3.b32 {target}, {target}, {constants};"
