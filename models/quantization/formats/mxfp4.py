"""MXFP4: E2M1 values, two to a byte, with a power of two for every 32."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from ..array import QuantizedArray
from ..packing import pack_nibbles
from ..scheme import QuantScheme
from .base import Format, Part, Shape, nibbles_of

_GROUP_SIZE = 32
_BYTES = ["U8"]
_EXPONENTS = ["U8", "F8_E8M0"]


@dataclasses.dataclass(frozen=True)
class PackedMxfp4Format(Format):
    """compressed-tensors' "mxfp4-pack-quantized"."""

    packs_inputs_by = _GROUP_SIZE

    @property
    def scheme(self) -> QuantScheme:
        return QuantScheme("fp4", _GROUP_SIZE)

    def parts(self, weight: str, shape: Shape) -> list[Part]:
        *rows, inputs = shape
        values = Part(f"{weight}_packed", _BYTES, [(*rows, inputs // 2)])
        return [values, Part(f"{weight}_scale", _EXPONENTS, [(*rows, inputs // _GROUP_SIZE)])]

    def convert(self, shape: Shape, *parts: jax.Array) -> QuantizedArray:
        values, scales = parts
        exponents = lax.bitcast_convert_type(scales, jnp.uint8).swapaxes(-1, -2)
        return QuantizedArray(pack_nibbles(nibbles_of(values).reshape(shape)), exponents, None, self.scheme)


@dataclasses.dataclass(frozen=True)
class Mxfp4Format(PackedMxfp4Format):
    """gpt-oss's format for a layer's experts. The rows come first, although they don't in the unquantized tensor."""

    def takes(self, ndim: int, is_transposed: bool) -> bool:
        return ndim == 3

    def parts(self, weight: str, shape: Shape) -> list[Part]:
        groups = (*shape[:-1], shape[-1] // _GROUP_SIZE)
        values = Part(f"{weight}_blocks", _BYTES, [(*groups, _GROUP_SIZE // 2)])
        return [values, Part(f"{weight}_scales", _EXPONENTS, [groups])]
