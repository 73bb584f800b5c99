"""GPTQ in the widths that no kernel takes. Such a matrix is dequantized as it loads."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from .base import FLOAT_TYPES, Format, Part, Shape, StoredTensors, module_of
from .int4 import INDEX_TYPES, WORDS, check_group_order, check_symmetric, in_every_field, zero_bias

WIDENED_BITS = (2, 8)


@dataclasses.dataclass(frozen=True)
class WidenedGptqFormat(Format):
    """A word of `qweight` holds neighbouring inputs, and one of `qzeros` neighbouring rows, from its lowest bits up."""

    bits: int
    group_size: int | None
    has_zeros: bool
    is_v1: bool  # one was taken from every zero, by a subtraction from the whole word
    is_reordered: bool = False  # `g_idx` gives each input's group

    @property
    def scheme(self) -> None:
        return None

    def takes(self, ndim: int, is_transposed: bool) -> bool:
        return ndim == 2

    def parts(self, weight: str, shape: Shape) -> list[Part]:
        module = module_of(weight)
        rows, inputs = shape
        return [
            Part(f"{module}.qweight", WORDS, [(self._num_words(inputs), rows)]),
            Part(f"{module}.scales", FLOAT_TYPES, [(self._num_groups(inputs), rows)]),
            *([self._zeros(weight, shape)] if self.has_zeros else []),
            *([Part(f"{module}.g_idx", INDEX_TYPES, [(inputs,)])] if self.is_reordered else []),
        ]

    def convert(self, shape: Shape, *parts: jax.Array) -> jax.Array:
        rows, inputs = shape
        groups = parts[-1] if self.is_reordered else jnp.arange(inputs) // (self.group_size or inputs)
        values = self._unpack(parts[0].T)[:, :inputs]  # [out, in]
        if self.has_zeros:
            offset = in_every_field(int(self.is_v1), self.bits)
            values -= self._unpack(parts[2] + offset)[groups, :rows].T
        else:
            values -= 1 << (self.bits - 1)
        return values.astype(jnp.float32) * parts[1].astype(jnp.float32)[groups].T

    def check_extras(self, tensors: StoredTensors, weight: str, shape: Shape) -> list[str]:
        order = f"{module_of(weight)}.g_idx"
        zeros = self._zeros(weight, shape)
        if not self.is_reordered:
            check_group_order(tensors, order, shape[1], self.group_size)
        elif not set(tensors.read(order).tolist()) <= set(range(self._num_groups(shape[1]))):
            raise ValueError(f"{tensors.stored_name(order)} names a group that has no scales; download it again")
        if not self.has_zeros:
            check_symmetric(tensors, zeros, shape[0], self.bits)
        return [order, zeros.name, *zero_bias(tensors, weight)]

    def _zeros(self, weight: str, shape: Shape) -> Part:
        return Part(f"{module_of(weight)}.qzeros", WORDS, [(self._num_groups(shape[1]), self._num_words(shape[0]))])

    def _num_groups(self, num_inputs: int) -> int:
        return -(-num_inputs // (self.group_size or num_inputs))

    def _num_words(self, num_values: int) -> int:
        return -(-num_values * self.bits // 32)

    def _unpack(self, words: jax.Array) -> jax.Array:
        """Turns [any, words] into [any, values] in int32."""
        shifts = jnp.arange(0, 32, self.bits, dtype=jnp.int32)[None, None]
        return lax.collapse((words[..., None] >> shifts) & ((1 << self.bits) - 1), 1)
