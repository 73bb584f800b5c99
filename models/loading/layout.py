"""How weights lie on one device, and how tensors get into them."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax

from ...compilation.stored_jit import stored_jit, zeros
from ..model import declared_weights
from .slices import WeightSlice

type Tensor = np.ndarray | jax.Array

_ALIGNMENT = 64  # bytes; XLA copies an array that has less


class WeightLayout:
    """Writes tensors into a model's weights on one device. A weight goes by its index among the model's leaves."""

    def __init__(self, shapes: Any, device: jax.Device) -> None:
        self.shapes = shapes
        self.leaves = jax.tree.leaves(shapes)
        self.weights = dict(declared_weights(shapes).values())  # by their first leaves
        self.device = device

    def zeros(self, leaf: int) -> jax.Array:
        return zeros(self.leaves[leaf].shape, self.leaves[leaf].dtype, self.device)

    def holds(self, leaf: int, tensor: Tensor) -> bool:
        """Returns whether `stored` would take the tensor's own memory."""
        is_there = isinstance(tensor, jax.Array) and tensor.devices() == {self.device}
        return is_there and tensor.dtype == self.leaves[leaf].dtype

    def stored(self, leaf: int, tensor: Tensor) -> jax.Array:
        """Returns a whole weight as the engine keeps it, which may share the tensor's memory."""
        return as_type(jax.device_put(tensor, self.device, may_alias=True), self.leaves[leaf].dtype)

    def plain(self, leaf: int, weight: jax.Array) -> jax.Array:
        """Undoes `stored`. On one device there is nothing to undo."""
        return weight

    def place(self, weight: jax.Array, tensor: Tensor, weight_slice: WeightSlice) -> jax.Array:
        """Writes the tensor into the weight, which is donated."""
        start = np.array(weight_slice.start, np.int32)
        return write_at(
            weight, jax.device_put(tensor, self.device), start, weight_slice.transposed, weight_slice.interleaved
        )

    def fill(self, writes: Iterable[tuple[WeightSlice, Tensor]]) -> list[jax.Array]:
        """Returns all the weights, with zeros wherever no tensor is written."""
        weights = list(map(self.zeros, range(len(self.leaves))))
        for weight_slice, tensor in writes:
            # Waiting keeps tensors from piling up in the device's queue.
            weights[weight_slice.leaf] = self.place(
                weights[weight_slice.leaf], tensor, weight_slice
            ).block_until_ready()
        return weights

    def on_device(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.device_put(np.int32(0), self.device).sharding)

    def compile_updates(self, slices: Iterable[WeightSlice]) -> None:
        """Compiles the small programs that convert and place tensors which come in their own type or in float32."""
        on_device = self.on_device
        leaves = [on_device(leaf.shape, leaf.dtype) for leaf in self.leaves]
        for leaf in leaves:
            if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype != jnp.float32:
                _cast.compile(on_device(leaf.shape, jnp.float32), leaf.dtype)
        for weight_slice in {(one.leaf, one.shape): one for one in slices}.values():
            if not weight_slice.fills(leaf := leaves[weight_slice.leaf]):
                for dtype in {leaf.dtype, np.dtype(np.float32)}:
                    start = np.zeros(leaf.ndim, np.int32)
                    tensor = on_device(weight_slice.shape, dtype)
                    write_at.compile(leaf, tensor, start, weight_slice.transposed, weight_slice.interleaved)


class CpuWeightLayout(WeightLayout):
    def fill(self, writes: Iterable[tuple[WeightSlice, Tensor]]) -> list[jax.Array]:
        """Fills the weights with NumPy, which needs no program and takes huge pages. JAX takes them without a copy."""
        weights = [_aligned_zeros(leaf.shape, leaf.dtype) for leaf in self.leaves]
        for weight_slice, tensor in writes:
            weight = weights[weight_slice.leaf]
            values = arrange(np.asarray(tensor), weight_slice.transposed, weight_slice.interleaved)
            with np.errstate(over="ignore"):  # a value that is too large becomes infinite, as on any device
                weight[weight_slice.ranges(weight.ndim)] = values
        return jax.device_put(weights, self.device)


def own_copy(tensor: np.ndarray) -> np.ndarray:
    """Copies a caller's array. JAX reads a NumPy array at any later time, and on a CPU it keeps using its memory."""
    copy = _aligned_zeros(tensor.shape, tensor.dtype)
    copy[...] = tensor
    return copy


def _aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def as_type(array: jax.Array, dtype: Any) -> jax.Array:
    return array if array.dtype == dtype and not getattr(array, "weak_type", False) else _cast(array, dtype)


def arrange(tensor: Any, transposed: bool, interleaved: bool) -> Any:
    """Reorders a tensor's values from the checkpoint's order to the model's."""
    if interleaved:
        tensor = rearrange(tensor, "... (row part) -> ... (part row)", part=2)
    return tensor.swapaxes(-1, -2) if transposed else tensor


@stored_jit(static=["transposed", "interleaved"], donate=["weight"])
def write_at(
    weight: jax.Array, tensor: jax.Array, start: jax.Array, transposed: bool = False, interleaved: bool = False
) -> jax.Array:
    tensor = arrange(tensor, transposed, interleaved).astype(weight.dtype)
    return lax.dynamic_update_slice(weight, lax.broadcast_to_rank(tensor, weight.ndim), [*start])


@stored_jit(static=["dtype"])
def _cast(array: jax.Array, dtype: Any) -> jax.Array:
    return lax.convert_element_type(array, dtype)
