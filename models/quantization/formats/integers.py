"""Integers packed into int32 words: AWQ, GPTQ and compressed-tensors. All store value + 8 and zero + 8 in 4 bits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax

from ..array import QuantizedArray
from ..packing import pack_nibbles
from ..scheme import QuantScheme
from .base import FLOAT_TYPES, Format, Part, Shape, StoredTensors, module_of, nibbles_of
from .fp8 import calibration_names

REORDERED_GROUPS = "reordered groups (desc_act, or actorder='group')"
_WORDS = ["I32"]
_INDEX_TYPES = ["I32", "I64"]

DEQUANTIZED_BITS = (2, 8)


@dataclasses.dataclass(frozen=True)
class _IntegerFormat(Format):
    packs_inputs_by = 8

    group_size: int | None
    has_zeros: bool
    bits: int = 4

    @property
    def scheme(self) -> QuantScheme | None:
        return QuantScheme("int4", self.group_size, self.has_zeros) if self.bits == 4 else None

    def _array(self, nibbles: jax.Array, scales: jax.Array, zeros: jax.Array | None) -> QuantizedArray:
        """Makes an array of [..., out, in] nibbles, and of scales and zeros that are [..., groups, out]."""
        assert self.scheme is not None
        signed_zeros = None if zeros is None else zeros.astype(jnp.int8) - 8
        return QuantizedArray(pack_nibbles(nibbles ^ 8), scales, signed_zeros, self.scheme)

    def _check_order(self, tensors: StoredTensors, name: str, num_inputs: int) -> None:
        """Raises if the tensor `name`, which gives each input's group, puts the groups out of order."""
        if name not in tensors:
            return
        tensors.check_any(name, _INDEX_TYPES, [(num_inputs,)])
        if not np.array_equal(tensors.read(name), np.arange(num_inputs) // (self.group_size or num_inputs)):
            raise ValueError(
                f"{tensors.stored_name(name)} shows {REORDERED_GROUPS}, which are not supported; "
                "use a checkpoint that was quantized without them"
            )

    def _num_groups(self, num_inputs: int) -> int:
        return -(-num_inputs // (self.group_size or num_inputs))

    def _num_words(self, num_values: int) -> int:
        return -(-num_values * self.bits // 32)


@dataclasses.dataclass(frozen=True)
class PackedInt4Format(_IntegerFormat):
    """compressed-tensors' "pack-quantized". Values are packed along the inputs, and zeros along the rows."""

    def parts(self, weight: str, shape: Shape) -> list[Part]:
        *outer, rows, inputs = shape
        groups = self._num_groups(inputs)
        parts = [
            Part(f"{weight}_packed", _WORDS, [(*outer, rows, self._num_words(inputs))]),
            Part(f"{weight}_scale", FLOAT_TYPES, [(*outer, rows, groups)]),
        ]
        if self.has_zeros:
            parts.append(Part(f"{weight}_zero_point", _WORDS, [(*outer, self._num_words(rows), groups)]))
        return parts

    def convert(self, shape: Shape, *parts: jax.Array) -> QuantizedArray:
        zeros = nibbles_of(parts[2].swapaxes(-1, -2))[..., : shape[-2]] if self.has_zeros else None
        return self._array(nibbles_of(parts[0]), parts[1].swapaxes(-1, -2), zeros)

    def check_extras(self, tensors: StoredTensors, weight: str, shape: Shape) -> list[str]:
        self._check_order(tensors, f"{weight}_g_idx", shape[-1])
        return [f"{weight}_g_idx", f"{weight}_shape", *calibration_names(weight)]


@dataclasses.dataclass(frozen=True)
class _InputMajorFormat(_IntegerFormat):
    """A format whose `qweight` has the inputs first, however the unquantized matrix is stored."""

    def takes(self, ndim: int, is_transposed: bool) -> bool:
        return ndim == 2

    def check_extras(self, tensors: StoredTensors, weight: str, shape: Shape) -> list[str]:
        zeros = self._zeros(weight, shape)
        if not self.has_zeros:
            _check_symmetric(tensors, zeros, shape[0], self.bits)
        return [zeros.name]

    def _parts(self, weight: str, shape: Shape, qweight_shape: Shape) -> list[Part]:
        module = module_of(weight)
        parts = [
            Part(f"{module}.qweight", _WORDS, [qweight_shape]),
            Part(f"{module}.scales", FLOAT_TYPES, [(self._num_groups(shape[1]), shape[0])]),
        ]
        return [*parts, self._zeros(weight, shape)] if self.has_zeros else parts

    def _zeros(self, weight: str, shape: Shape) -> Part:
        return Part(f"{module_of(weight)}.qzeros", _WORDS, [(self._num_groups(shape[1]), self._num_words(shape[0]))])


@dataclasses.dataclass(frozen=True)
class AwqFormat(_InputMajorFormat):
    """AutoAWQ's GEMM layout. A word holds eight rows: first the even ones, and then the odd."""

    def parts(self, weight: str, shape: Shape) -> list[Part]:
        return self._parts(weight, shape, qweight_shape=(shape[1], self._num_words(shape[0])))

    def convert(self, shape: Shape, *parts: jax.Array) -> QuantizedArray:
        def in_order(words: jax.Array) -> jax.Array:
            ordered = rearrange(nibbles_of(words), "any (word odd pair) -> any (word pair odd)", odd=2, pair=4)
            return ordered[:, : shape[0]]

        return self._array(in_order(parts[0]).T, parts[1], in_order(parts[2]) if self.has_zeros else None)


@dataclasses.dataclass(frozen=True)
class GptqFormat(_InputMajorFormat):
    """A word of `qweight` holds neighbouring inputs, and one of `qzeros` neighbouring rows, from its lowest bits up."""

    is_v1: bool = True  # one was taken from every zero, by a subtraction from the whole word

    def parts(self, weight: str, shape: Shape) -> list[Part]:
        return self._parts(weight, shape, qweight_shape=(self._num_words(shape[1]), shape[0]))

    def convert(self, shape: Shape, *parts: jax.Array) -> QuantizedArray | jax.Array:
        offset = _in_every_field(int(self.is_v1), self.bits)
        zeros = nibbles_of(parts[2] + offset)[:, : shape[0]] if self.has_zeros else None
        return self._array(nibbles_of(parts[0].T), parts[1], zeros)

    def check_extras(self, tensors: StoredTensors, weight: str, shape: Shape) -> list[str]:
        order = f"{module_of(weight)}.g_idx"
        self._check_order(tensors, order, shape[1])
        return [order, *super().check_extras(tensors, weight, shape), *_zero_bias(tensors, weight)]


@dataclasses.dataclass(frozen=True)
class DequantizedGptqFormat(GptqFormat):
    """GPTQ in the widths that no kernel takes, which is dequantized as it loads."""

    packs_inputs_by = 1

    is_reordered: bool = False  # `g_idx` gives each input's group

    def parts(self, weight: str, shape: Shape) -> list[Part]:
        order = Part(f"{module_of(weight)}.g_idx", _INDEX_TYPES, [(shape[1],)])
        return super().parts(weight, shape) + ([order] if self.is_reordered else [])

    def convert(self, shape: Shape, *parts: jax.Array) -> jax.Array:
        rows, inputs = shape
        groups = parts[-1] if self.is_reordered else jnp.arange(inputs) // (self.group_size or inputs)
        values = self._unpack(parts[0].T)[:, :inputs]  # [out, in]
        if self.has_zeros:
            offset = _in_every_field(int(self.is_v1), self.bits)
            values -= self._unpack(parts[2] + offset)[groups, :rows].T
        else:
            values -= 1 << (self.bits - 1)
        return values.astype(jnp.float32) * parts[1].astype(jnp.float32)[groups].T

    def _check_order(self, tensors: StoredTensors, name: str, num_inputs: int) -> None:
        if not self.is_reordered:
            super()._check_order(tensors, name, num_inputs)
        elif not set(tensors.read(name).tolist()) <= set(range(self._num_groups(num_inputs))):
            raise ValueError(f"{tensors.stored_name(name)} names a group that has no scales; download it again")

    def _unpack(self, words: jax.Array) -> jax.Array:
        """Turns [any, words] into [any, values] in int32."""
        shifts = jnp.arange(0, 32, self.bits, dtype=jnp.int32)[None, None]
        return lax.collapse((words[..., None] >> shifts) & ((1 << self.bits) - 1), 1)


def _in_every_field(value: int, bits: int) -> int:
    """Returns the 32-bit word that holds `value` in each of its fields of this width."""
    return sum(value << shift for shift in range(0, 32, bits))


def _check_symmetric(tensors: StoredTensors, zeros: Part, num_rows: int, bits: int) -> None:
    """Raises if the checkpoint stores zeros that are not in the middle of the values' range."""
    if zeros.name not in tensors:
        return
    tensors.check_any(*zeros)
    whole_words = tensors.read(zeros.name).view(np.uint32)[:, : num_rows * bits // 32]
    middle = 1 << (bits - 1)
    # Some writers take one from every zero and some don't, whatever format they name.
    if not any((whole_words == _in_every_field(zero, bits)).all() for zero in (middle - 1, middle)):
        raise ValueError(
            f"config.json says that the weights are symmetric, and {tensors.stored_name(zeros.name)} says "
            "otherwise; correct its quantization_config's sym or zero_point"
        )


def _zero_bias(tensors: StoredTensors, weight: str) -> list[str]:
    """Returns the name of the weight's bias if it holds only zeros. AutoGPTQ gives every layer such a bias."""
    bias = f"{module_of(weight)}.bias"
    return [bias] if bias in tensors and not tensors.read(bias).any() else []
