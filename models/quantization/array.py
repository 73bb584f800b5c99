"""A quantized weight as one pytree."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from .packing import unpack_nibbles
from .scheme import QuantScheme

FP8 = jnp.float8_e4m3fn
FP8_MAX = 448.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedArray:
    """It stands for [..., out, in]. The fields are arrays outside a kernel, and refs inside."""

    values: Any  # fp8: [..., out, in] E4M3. 4 bits: [..., out, in / 2] uint8; int4 is in two's complement
    scales: Any  # [..., groups, out]. fp8: float32. int4: the model's type. fp4: uint8 s, which means 2^(s - 127)
    zeros: Any | None  # [..., groups, out] int8, from -8 to 8; None unless the scheme has them
    scheme: QuantScheme = dataclasses.field(metadata={"static": True})

    @classmethod
    def abstract(cls, scheme: QuantScheme, shape: tuple[int, ...], dtype: Any) -> Self:
        """With shapes in place of arrays, for a model of this type."""
        *stack, out_size, in_size = shape
        by_group = (*stack, scheme.num_groups(in_size), out_size)
        scale_types = {"fp8": jnp.float32, "int4": dtype, "fp4": jnp.uint8}
        value_type = FP8 if scheme.kind == "fp8" else jnp.uint8
        return cls(
            values=jax.ShapeDtypeStruct((*stack, out_size, in_size * scheme.bits // 8), value_type),
            scales=jax.ShapeDtypeStruct(by_group, scale_types[scheme.kind]),
            zeros=jax.ShapeDtypeStruct(by_group, jnp.int8) if scheme.has_zeros else None,
            scheme=scheme,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.values.shape[-1] * 8 // self.scheme.bits)


def dequantize(array: QuantizedArray) -> jax.Array:
    """[..., out, in] in float32. Give it a part of a large weight at a time."""
    in_size = array.shape[-1]

    def by_input(by_group: jax.Array) -> jax.Array:
        repeated = jnp.repeat(by_group.swapaxes(-1, -2), array.scheme.group_size or in_size, axis=-1)
        return repeated[..., :in_size]

    values = _decode_values(array)
    if array.zeros is not None:
        values -= by_input(array.zeros.astype(jnp.float32))
    return values * by_input(_decode_scales(array))


def _decode_values(array: QuantizedArray) -> jax.Array:
    if array.scheme.kind == "fp8":
        return array.values.astype(jnp.float32)
    nibbles = unpack_nibbles(array.values).astype(jnp.int32)
    if array.scheme.kind == "int4":
        return ((nibbles ^ 8) - 8).astype(jnp.float32)
    # E2M1's two bits of exponent and one of mantissa, moved into a float32. Its one subnormal is 0.5.
    size = nibbles & 7
    magnitude = jnp.where(size < 2, 0.5 * size.astype(jnp.float32), _from_bits((size + 252) << 22))
    return jnp.where(nibbles < 8, magnitude, -magnitude)


def _decode_scales(array: QuantizedArray) -> jax.Array:
    if array.scheme.kind == "fp4":
        return _from_bits(array.scales.astype(jnp.int32) << 23)
    return array.scales.astype(jnp.float32)


def _from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
