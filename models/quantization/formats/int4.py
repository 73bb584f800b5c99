"""4-bit integers, eight to an int32: AWQ, GPTQ and compressed-tensors. All store value + 8, and zero + 8."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from ..array import QuantizedArray
from ..packing import pack_nibbles
from ..scheme import QuantScheme
from .base import FLOAT_TYPES, Format, Part, Shape, StoredTensors, module_of, nibbles_of
from .fp8 import calibration_names

REORDERED_GROUPS = "reordered groups (desc_act, or actorder='group')"
WORDS = ["I32"]
INDEX_TYPES = ["I32", "I64"]


@dataclasses.dataclass(frozen=True)
class _Int4Format(Format):
    packs_inputs_by = 8

    group_size: int | None
    has_zeros: bool

    @property
    def scheme(self) -> QuantScheme:
        return QuantScheme("int4", self.group_size, self.has_zeros)

    def _array(self, nibbles: jax.Array, scales: jax.Array, zeros: jax.Array | None) -> QuantizedArray:
        """From [..., out, in] and [..., groups, out]."""
        signed_zeros = None if zeros is None else zeros.astype(jnp.int8) - 8
        return QuantizedArray(pack_nibbles(nibbles ^ 8), scales, signed_zeros, self.scheme)


@dataclasses.dataclass(frozen=True)
class PackedInt4Format(_Int4Format):
    """compressed-tensors' "pack-quantized". Values are packed along the inputs, and zeros along the rows."""

    def parts(self, weight: str, shape: Shape) -> list[Part]:
        *outer, rows, inputs = shape
        groups = self.scheme.num_groups(inputs)
        parts = [
            Part(f"{weight}_packed", WORDS, [(*outer, rows, inputs // 8)]),
            Part(f"{weight}_scale", FLOAT_TYPES, [(*outer, rows, groups)]),
        ]
        if self.has_zeros:
            parts.append(Part(f"{weight}_zero_point", WORDS, [(*outer, -(-rows // 8), groups)]))
        return parts

    def convert(self, shape: Shape, *parts: jax.Array) -> QuantizedArray:
        zeros = nibbles_of(parts[2].swapaxes(-1, -2))[..., : shape[-2]] if self.has_zeros else None
        return self._array(nibbles_of(parts[0]), parts[1].swapaxes(-1, -2), zeros)

    def check_extras(self, tensors: StoredTensors, weight: str, shape: Shape) -> list[str]:
        check_group_order(tensors, f"{weight}_g_idx", shape[-1], self.group_size)
        return [f"{weight}_g_idx", f"{weight}_shape", *calibration_names(weight)]


@dataclasses.dataclass(frozen=True)
class _InputMajorFormat(_Int4Format):
    """Its `qweight` has the inputs first, however the unquantized matrix is stored."""

    def takes(self, ndim: int, is_transposed: bool) -> bool:
        return ndim == 2

    def check_extras(self, tensors: StoredTensors, weight: str, shape: Shape) -> list[str]:
        zeros = self._zeros(weight, shape)
        if not self.has_zeros:
            check_symmetric(tensors, zeros, shape[0], bits=4)
        return [zeros.name]

    def _parts(self, weight: str, shape: Shape, qweight_shape: Shape) -> list[Part]:
        module = module_of(weight)
        groups = self.scheme.num_groups(shape[1])
        parts = [
            Part(f"{module}.qweight", WORDS, [qweight_shape]),
            Part(f"{module}.scales", FLOAT_TYPES, [(groups, shape[0])]),
        ]
        return [*parts, self._zeros(weight, shape)] if self.has_zeros else parts

    def _zeros(self, weight: str, shape: Shape) -> Part:
        return Part(f"{module_of(weight)}.qzeros", WORDS, [(self.scheme.num_groups(shape[1]), -(-shape[0] // 8))])


@dataclasses.dataclass(frozen=True)
class AwqFormat(_InputMajorFormat):
    """AutoAWQ's GEMM layout. A word holds eight rows: first the even ones, and then the odd."""

    def parts(self, weight: str, shape: Shape) -> list[Part]:
        return self._parts(weight, shape, qweight_shape=(shape[1], -(-shape[0] // 8)))

    def convert(self, shape: Shape, *parts: jax.Array) -> QuantizedArray:
        def in_order(words: jax.Array) -> jax.Array:
            ordered = rearrange(nibbles_of(words), "any (word odd pair) -> any (word pair odd)", odd=2, pair=4)
            return ordered[:, : shape[0]]

        return self._array(in_order(parts[0]).T, parts[1], in_order(parts[2]) if self.has_zeros else None)


@dataclasses.dataclass(frozen=True)
class GptqFormat(_InputMajorFormat):
    """A word of `qweight` holds eight inputs, and one of `qzeros` eight rows."""

    is_v1: bool = True  # one was taken from every zero, by a subtraction from the whole word

    def parts(self, weight: str, shape: Shape) -> list[Part]:
        return self._parts(weight, shape, qweight_shape=(shape[1] // 8, shape[0]))

    def convert(self, shape: Shape, *parts: jax.Array) -> QuantizedArray:
        offset = in_every_field(int(self.is_v1), bits=4)
        zeros = nibbles_of(parts[2] + offset)[:, : shape[0]] if self.has_zeros else None
        return self._array(nibbles_of(parts[0].T), parts[1], zeros)

    def check_extras(self, tensors: StoredTensors, weight: str, shape: Shape) -> list[str]:
        module = module_of(weight)
        check_group_order(tensors, f"{module}.g_idx", shape[1], self.group_size)
        return [f"{module}.g_idx", *super().check_extras(tensors, weight, shape), *zero_bias(tensors, weight)]


def in_every_field(value: int, bits: int) -> int:
    """Returns the 32-bit word that holds `value` in each of its fields of this width."""
    return sum(value << shift for shift in range(0, 32, bits))


def check_group_order(tensors: StoredTensors, name: str, num_inputs: int, group_size: int | None) -> None:
    """Raises if the tensor `name`, which gives each input's group, puts the groups out of order."""
    if name not in tensors:
        return
    tensors.check_any(name, INDEX_TYPES, [(num_inputs,)])
    if not np.array_equal(tensors.read(name), np.arange(num_inputs) // (group_size or num_inputs)):
        raise ValueError(
            f"{tensors.stored_name(name)} shows {REORDERED_GROUPS}, which are not supported; "
            "use a checkpoint that was quantized without them"
        )


def check_symmetric(tensors: StoredTensors, zeros: Part, num_rows: int, bits: int) -> None:
    """Raises if the checkpoint stores zeros that are not in the middle of the values' range."""
    if zeros.name not in tensors:
        return
    tensors.check_any(*zeros)
    whole_words = tensors.read(zeros.name).view(np.uint32)[:, : num_rows * bits // 32]
    middle = 1 << (bits - 1)
    # Some writers take one from every zero and some don't, whatever format they name.
    if not any((whole_words == in_every_field(zero, bits)).all() for zero in (middle - 1, middle)):
        raise ValueError(
            f"config.json says that the weights are symmetric, and {tensors.stored_name(zeros.name)} says "
            "otherwise; correct its quantization_config's sym or zero_point"
        )


def zero_bias(tensors: StoredTensors, weight: str) -> list[str]:
    """Returns the name of the weight's bias if it holds only zeros. AutoGPTQ gives every layer such a bias."""
    bias = f"{module_of(weight)}.bias"
    return [bias] if bias in tensors and not tensors.read(bias).any() else []
