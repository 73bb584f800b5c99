"""The interface of a quantized checkpoint format.

To add a format:
1. Subclass `Format` in this folder. It names a matrix's tensors, and converts them.
2. In quantization/config.py, return it in the rules that `_READERS` makes for its `quant_method`.
3. Add a case to `CASES` in tests/support/tiny_quantized.py.
"""

import abc
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..array import QuantizedArray
from ..scheme import QuantScheme

type Shape = tuple[int, ...]

FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class StoredTensors(Protocol):
    """A checkpoint's tensors, by their bare names."""

    def __contains__(self, name: object) -> bool: ...

    def stored_name(self, name: str) -> str: ...

    def check_any(self, name: str, types: Collection[str], shapes: Sequence[Shape]) -> None: ...

    def read(self, name: str) -> np.ndarray: ...


class Part(NamedTuple):
    """One of the tensors in which a matrix is stored."""

    name: str
    types: Collection[str]  # as safetensors calls them
    shapes: Sequence[Shape]  # it may have any of these


class Format(abc.ABC):
    """A way to store a quantized matrix. A subclass is a frozen dataclass.

    In each method, `weight` is what the unquantized tensor would be called, and `shape` is [..., out, in].
    """

    packs_inputs_by: ClassVar[int] = 1  # the number of inputs must be a multiple of this

    @property
    @abc.abstractmethod
    def scheme(self) -> QuantScheme | None:
        """The form that a matrix has on the device. It is None if the matrix is dequantized as it loads."""

    @abc.abstractmethod
    def parts(self, weight: str, shape: Shape) -> list[Part]:
        """Returns the tensors that hold a matrix. The first is one that only a quantized matrix has."""

    @abc.abstractmethod
    def convert(self, shape: Shape, *parts: jax.Array) -> QuantizedArray | jax.Array:
        """Joins the parts, under jit. The scales of int4 may keep any float type. With no scheme, it gives float32."""

    def takes(self, ndim: int, is_transposed: bool) -> bool:
        """Returns whether the format's writers can quantize such a tensor, in a layout that is known."""
        return not is_transposed

    def check_extras(self, tensors: StoredTensors, weight: str, shape: Shape) -> list[str]:
        """Returns the names of other tensors that may stand beside the parts. It raises if one changes the matrix."""
        return []


def module_of(weight: str) -> str:
    return weight.removesuffix(".weight")


def nibbles_of(words: Any) -> jax.Array:
    """Turns [..., n] integers into [..., n * nibbles in each] uint8, with the lowest nibble first."""
    octets = lax.bitcast_convert_type(words, jnp.uint8)
    return jnp.stack([octets & 15, octets >> 4], axis=-1).reshape(*words.shape[:-1], -1)
