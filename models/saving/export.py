"""Takes a model's weights back to a checkpoint's names and layouts, a layer at a time."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.experimental import multihost_utils

from ..checkpoint.tensor_files import QUANTIZED
from ..config import ModelConfig
from ..family import Family
from ..layers.quantized import QuantizedWeight
from ..loading.matching import unwrapped
from ..loading.origin import Origin
from ..loading.slices import WeightMap, WeightSlice
from ..loading.updates import Update
from ..model import declared_weights
from ..quantization.array import dequantize


def _stored_names(weight_map: WeightMap, origin: Origin | None) -> dict[WeightSlice, list[str]]:
    """Returns each slice's names in the model's checkpoint, or else transformers'. A tied embedding may have two."""
    if origin is None or origin.tensors is None:
        prefix = "".join(weight_map.family.prefixes[:1])
        return {one: [one.name if one.module == "lm_head" else prefix + one.name] for one in weight_map.slices}
    tensors = origin.tensors
    names = {one: [unwrapped(tensors.stored_name(one.name))] for one in weight_map.as_stored(tensors)}
    if (head := weight_map.tied_head) and head.name in tensors:
        held = (name for name in (head.embedding.name, head.name) if name in tensors)
        names[head.embedding] = list(dict.fromkeys(unwrapped(tensors.stored_name(name)) for name in held))
    return names


class Export:
    """A model's tensors under the checkpoint's names. Quantized weights are dequantized to the model's type."""

    def __init__(
        self,
        shapes: Any,
        origin: Origin | None,
        family: Family,
        read_leaf: Callable[[int], jax.Array],
        given: Sequence[Update] = (),  # whole weights, which take the place of those leaves and keep their types
    ) -> None:
        self.config: ModelConfig = dataclasses.replace(shapes.config, origin=origin)
        self.family = family
        weight_map = WeightMap(shapes, family)
        pooler_names = {one: [one.name] for one in weight_map.pooler_slices}
        self.num_pooler_tensors = len(pooler_names)  # they come first, and have files of their own
        self._names = pooler_names | _stored_names(weight_map, origin)
        self._declared = dict(declared_weights(shapes).values())
        self._read_leaf = read_leaf
        self._leaves = {update.leaf: update.tensor for update in given if update.weight_slice is None}
        self._unquantized = {update.leaf: update.tensor for update in given if update.weight_slice is not None}
        self.tensors = self._read_tensors()  # they can be read once

    @property
    def dtype(self) -> str:
        """The type that holds all the weights, leaving out those that are in float32 in any model."""
        types = self._types()
        return types.pop() if len(types) == 1 else "float32"

    @property
    def precision(self) -> str:
        """How many bits the weights have, as a `SaveMark` says it."""
        return QUANTIZED if any(map(self._is_quantized, self._declared)) else "+".join(sorted(self._types()))

    @property
    def is_all_given(self) -> bool:
        """Whether `read_leaf` is never called."""
        needed = {weight_slice.leaf for weight_slice in self._names} - self._unquantized.keys()
        return all(index in self._leaves for leaf in needed for index in self._leaves_of(leaf))

    def _types(self) -> set[str]:
        own = self.config.dtype
        usual = (leaf for leaf, weight in self._declared.items() if weight.dtype == own)
        given = {**self._leaves, **self._unquantized}
        types = {given[leaf].dtype.name if leaf in given and not self._is_quantized(leaf) else own for leaf in usual}
        return {name if name in ("bfloat16", "float16") else "float32" for name in types}

    def _is_quantized(self, leaf: int) -> bool:
        return isinstance(self._declared[leaf], QuantizedWeight) and leaf not in self._unquantized

    def _leaves_of(self, leaf: int) -> range:
        return range(leaf, leaf + len(jax.tree.leaves(self._declared[leaf])))

    def _weight(self, leaf: int) -> Any:
        if leaf in self._unquantized:
            return self._unquantized[leaf]
        arrays = [self._leaves[at] if at in self._leaves else self._read_leaf(at) for at in self._leaves_of(leaf)]
        if self._is_quantized(leaf):
            return jax.tree.unflatten(jax.tree.structure(self._declared[leaf]), arrays)
        return arrays[0]

    def _read_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        for leaf, slices in itertools.groupby(self._names, lambda weight_slice: weight_slice.leaf):
            weight = self._weight(leaf)
            if isinstance(weight, jax.Array) and weight.sharding.shard_shape(weight.shape)[:1] != weight.shape[:1]:
                weight = to_host(weight)  # a layer can't be sliced from a stack that is split by layer
            for layer, own_slices in itertools.groupby(slices, functools.partial(_layer_of, ndim=len(weight.shape))):
                if layer is None:
                    values = to_host(weight[...])
                else:
                    values = to_host(weight[layer] if isinstance(weight, np.ndarray) else _take_layer(weight, layer))
                for weight_slice in own_slices:
                    tensor = _as_stored(values, weight_slice)
                    yield from ((name, tensor) for name in self._names[weight_slice])


def to_host(array: Any) -> np.ndarray:
    """Copies an array to the host. On several hosts, every process must make the call."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(array, tiled=True))
    return np.array(array)


def _layer_of(weight_slice: WeightSlice, ndim: int) -> int | None:
    """Returns the index of a slice's layer in its stack, or None for a weight that isn't stacked."""
    return weight_slice.start[0] if len(weight_slice.shape) < ndim else None


@jax.jit
def _take_layer(weight: Any, layer: int) -> jax.Array:
    if not isinstance(weight, QuantizedWeight):
        return weight[layer]
    values = dequantize(jax.tree.map(lambda stack: stack[layer], weight.array)).astype(weight.dtype)
    if weight.plain_rows is None:
        return values
    return jnp.transpose(weight.join(values.T, weight.plain_rows[layer].T))


def _as_stored(values: np.ndarray, weight_slice: WeightSlice) -> np.ndarray:
    """Cuts a slice's tensor out of one layer's values, or a whole weight's, and gives it the checkpoint's layout."""
    tensor = values[weight_slice.ranges(values.ndim)].reshape(weight_slice.model_shape)
    if weight_slice.transposed:
        tensor = tensor.swapaxes(-1, -2)
    if weight_slice.interleaved:
        tensor = rearrange(tensor, "... (part row) -> ... (row part)", part=2)
    return np.asarray(tensor, order="C")
