"""How weights lie on a mesh: each is one array that holds the devices' shards end to end."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from ...compilation.stored_jit import stored_jit, zeros
from ..layers.axes import SHARD_AXES
from ..loading.layout import Tensor, WeightLayout, WeightSlice, arrange, as_type, write_at
from .shards import Split


def partition(ndim: int, split: Split | None) -> PartitionSpec:
    return jax.P() if split is None else jax.P(*[None] * (ndim + split.axis), SHARD_AXES)


class MeshWeightLayout(WeightLayout):
    def __init__(self, shapes: Any, splits: Sequence[Split | None], mesh: Mesh) -> None:
        super().__init__(shapes, mesh.local_devices[0])
        self._splits = splits
        self._mesh = mesh

    def zeros(self, leaf: int) -> jax.Array:
        whole = self.leaves[leaf]
        split = self._splits[leaf]
        return zeros(_laid_out(whole.shape, split), whole.dtype, self._sharding(whole.ndim, split))

    def holds(self, leaf: int, tensor: Tensor) -> bool:
        return False  # it is only asked so as not to count memory twice, and fused weights are always copied

    def stored(self, leaf: int, tensor: Tensor) -> jax.Array:
        return as_type(self._spread(tensor, self._splits[leaf]), self.leaves[leaf].dtype)

    def plain(self, leaf: int, weight: jax.Array) -> jax.Array:
        if (split := self._splits[leaf]) is None:
            return weight
        _, places = np.unique(split.indices, return_index=True)
        is_even = len(places) % len(split.indices) == 0
        return self._take(weight, places, split.axis, self._sharding(weight.ndim, split if is_even else None))

    def place(self, weight: jax.Array, tensor: Tensor, weight_slice: WeightSlice) -> jax.Array:
        tensor = arrange(tensor, weight_slice.transposed, weight_slice.interleaved)
        split = self._splits[weight_slice.leaf]
        start = list(weight_slice.start)
        write: Any = write_at
        weight_partition = partition(weight.ndim, split)
        if split is not None and tensor.ndim < -split.axis:
            write = _write_expert
            split = None
        if split is not None:  # a slice is a run of whole parts, and so lies alike in every shard
            first = start[split.axis]
            length = tensor.shape[split.axis]
            own = np.flatnonzero((split.indices[0] >= first) & (split.indices[0] < first + length))
            split = Split(split.axis, split.indices[:, own] - first)
            start[split.axis] = own[0]
        arrays = weight, self._spread(tensor, split), self._spread(np.array(start, np.int32), None)
        return _write_shards(*arrays, write, self._mesh, (weight_partition, partition(tensor.ndim, split), jax.P()))

    def compile_updates(self, slices: Iterable[WeightSlice]) -> None:
        """Compiles nothing, since an update's programs depend on how its new weights are sharded."""

    def _sharding(self, ndim: int, split: Split | None) -> jax.NamedSharding:
        return jax.NamedSharding(self._mesh, partition(ndim, split))

    def _spread(self, tensor: Tensor, split: Split | None) -> jax.Array:
        """Lays a tensor out on the mesh. From the host, each device is sent only its shard."""
        sharding = self._sharding(tensor.ndim, split)
        if isinstance(tensor, jax.Array) and self._mesh.is_multi_process and tensor.is_fully_addressable:
            tensor = np.asarray(tensor)  # each process has made its own
        if isinstance(tensor, jax.Array):
            if split is None:
                return jax.device_put(tensor, sharding)
            return self._take(tensor, split.indices.ravel(), split.axis, sharding)

        def cut(index: Any) -> np.ndarray:
            return tensor.copy() if split is None else tensor.take(split.indices.ravel()[index[split.axis]], split.axis)

        return jax.make_array_from_callback(_laid_out(tensor.shape, split), sharding, cut)

    def _take(self, array: jax.Array, indices: np.ndarray, axis: int, sharding: jax.NamedSharding) -> jax.Array:
        if np.array_equal(indices, np.arange(array.shape[axis])):
            return jax.device_put(array, sharding)
        # While it is split along another axis, its rows can be rearranged without any device holding all of it.
        shards = self._mesh.size // self._mesh.shape["data"]
        across = Split(-1, indices) if axis < -1 and array.shape[-1] % shards == 0 else None
        array = jax.device_put(array, self._sharding(array.ndim, across))
        return jax.device_put(_take(array, self._spread(indices.astype(np.int32), None), axis), sharding)


def _laid_out(shape: tuple[int, ...], split: Split | None) -> tuple[int, ...]:
    sizes = list(shape)
    if split is not None:
        sizes[split.axis] = split.indices.size
    return tuple(sizes)


def _write_expert(weight: jax.Array, tensor: jax.Array, start: jax.Array) -> jax.Array:
    """Writes one expert into [layers, this device's experts, rows, columns]. Other devices write what they had."""
    num_own = weight.shape[1]
    is_own = start[1] // num_own == lax.axis_index(SHARD_AXES)
    start = start.at[1].set(start[1] % num_own)
    before = lax.dynamic_slice(weight, [*start], (1, 1, *tensor.shape))[0, 0]
    return write_at(weight, jnp.where(is_own, tensor.astype(weight.dtype), before), start)


@stored_jit(static=["write", "mesh", "partitions"], donate=["weight"])
def _write_shards(
    weight: jax.Array,
    tensor: jax.Array,
    start: jax.Array,
    write: Any,
    mesh: Mesh,
    partitions: tuple[PartitionSpec, ...],  # of the three arrays
) -> jax.Array:
    write = jax.shard_map(write, mesh=mesh, in_specs=partitions, out_specs=partitions[0], check_vma=False)
    return write(weight, tensor, start)


@stored_jit(static=["axis"])
def _take(array: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    return jnp.take(array, indices, axis, mode="clip")
