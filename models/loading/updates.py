"""Matches new weights to a model's, by NNX path, by checkpoint name or from a folder, without reading their values."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental.layout import Format, Layout

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.sentence_transformers import sentence_files
from ..config import ModelConfig
from ..family import UNUSED_TENSORS, Family, RawConfig
from ..layers.quantized import QuantizedWeight, scheme_of
from ..model import declared_weights, named_weights
from ..quantization.config import read_quantization_config
from ..quantization.quantize import quantize_fp8
from ..registry import apply_overrides, read_config
from .layout import WeightLayout, own_copy
from .matching import LoadPlan
from .origin import Origin
from .quantized_tensors import StoredMatrix, has_cache_scales
from .quantized_writes import runs_in, writes_for, written_slices
from .slices import WeightMap, WeightSlice


class Update(NamedTuple):
    """New values for one weight, or for a slice of it."""

    leaf: int
    tensor: Any  # a JAX or NumPy array; with a slice, it may be a function that reads one
    weight_slice: WeightSlice | None  # None: it is the whole of that leaf

    def targets(self, layout: WeightLayout) -> list[tuple[int, WeightSlice | None]]:
        """Returns each leaf that the update writes to, with the slice, or with None for all of the leaf."""
        if self.weight_slice is None:
            return [(self.leaf, None)]
        return [(one.leaf, one) for one in written_slices(layout.weights[self.leaf], self.weight_slice)]

    def by_leaf(self, layout: WeightLayout) -> Iterator["Update"]:
        """Yields an update for each of the weight's arrays. It reads and quantizes only now, to hold one tensor."""
        source = self.tensor() if callable(self.tensor) else self.tensor
        source = own_copy(source) if source is self.tensor and isinstance(source, np.ndarray) else _row_major(source)
        if self.weight_slice is None:
            yield self._replace(tensor=source)
            return
        for target, tensor in writes_for(layout.weights[self.leaf], self.weight_slice, source, layout.device):
            yield Update(target.leaf, tensor, None if target.fills(layout.leaves[target.leaf]) else target)


def read_updates(weights: Any, shapes: Any, family: Family | None) -> list[Update]:
    """Returns the updates in NNX state or named arrays, once all fit. With no `family`, only NNX paths are known."""
    if not isinstance(weights, Mapping | nnx.Module):
        kinds = "NNX state, a mapping of checkpoint names to arrays, or a folder"
        raise TypeError(f"weights must be {kinds}, not {weights!r:.80}")
    leaves = jax.tree.leaves(shapes)
    given = _by_name(weights)
    by_path = {path: leaf for leaf, path in enumerate(named_weights(shapes))}
    quantized = {leaf: weight for leaf, weight in declared_weights(shapes).values() if scheme_of(weight)}
    whole_slices = _whole_quantized_slices(shapes)
    by_name = {}
    bare_name = str if family is None else family.bare_name
    is_flat = isinstance(weights, Mapping) and not any(isinstance(value, Mapping) for value in weights.values())
    if family is not None and is_flat:
        weight_map = WeightMap(shapes, family)
        by_name = weight_map.by_name
        if (head := weight_map.tied_head) and any(bare_name(name) == head.embedding.name for name, _ in given):
            given = [(name, tensor) for name, tensor in given if bare_name(name) != head.name]

    updates: dict[tuple[int, WeightSlice | None], Update] = {}
    for name, tensor in given:
        target = by_name.get(bare_name(name)) or whole_slices.get(name)
        if target is None and name not in by_path:
            if re.search(UNUSED_TENSORS, name) if family is None else family.is_unused(name, shapes.config):
                continue
            if ".adapter.pairs." in name:
                raise ValueError(f"weights has {name!r}, which is an adapter's; give its model to load_adapter")
            raise ValueError(
                f"weights has {name!r}, which this model has not; its names are like {next(iter(by_name or by_path))!r}"
            )
        leaf = by_path[name] if target is None else target.leaf
        if target is not None and leaf in quantized:
            _check_quantizable(name, tensor, target, quantized[leaf])
        else:
            _check_tensor(name, tensor, leaves[leaf].shape if target is None else target.shape, leaves[leaf].dtype)
            if target is not None and target.fills(leaves[leaf]):
                target = None
        if (leaf, target) in updates:
            raise ValueError(f"weights has {name!r} twice, under different names")
        updates[leaf, target] = Update(leaf, tensor, target)
    return sorted(updates.values(), key=lambda update: update.weight_slice is not None)


def read_folder_updates(checkpoint: Checkpoint, layout: WeightLayout, family: Family) -> list[Update]:
    """Returns the updates in a folder with the whole model, once all fit. Each tensor is read when its turn comes."""
    raw_config = checkpoint.config()
    quantization = read_quantization_config(family.text_config(raw_config) or raw_config)
    origin = layout.shapes.config.origin
    if quantization is None and origin is not None:  # it may be from hf_overrides
        quantization = read_quantization_config(origin.text_config)
    plan = LoadPlan(WeightMap(layout.shapes, family), checkpoint, quantization)
    for weight_slice, matrix in plan.matrices.items():
        _check_scheme(layout, weight_slice, matrix)
    head = plan.weight_map.tied_head
    if head and head.name in plan.tensors and not plan.tensors.are_equal(head.name, head.embedding.name):
        raise ValueError(f"{checkpoint.name!r} has a head that differs from its embedding, and this model ties the two")
    if origin is not None:
        _check_config(checkpoint, origin, family)
        _check_modules(checkpoint, origin)
    kept = () if has_cache_scales(plan.tensors) else plan.cache_scales  # the model keeps its own if the folder has none
    reads = {one: functools.partial(plan.read, one, layout.device) for one in plan.slices if one not in kept}
    zeros = {one: functools.partial(np.zeros, one.shape, np.float32) for one in sorted(plan.absent_biases)}
    return [Update(one.leaf, read, one) for one, read in (*reads.items(), *zeros.items())]


def compile_updates(layout: WeightLayout, family: Family | None) -> None:
    """Compiles the programs that convert, quantize and place tensors which come in the model's type or in float32."""
    slices = list(_whole_quantized_slices(layout.shapes).values())
    if family is not None:
        weight_map = WeightMap(layout.shapes, family)
        slices += [*weight_map.slices, *weight_map.pooler_slices]
    written = []
    for weight_slice in {(one.leaf, one.shape, one.start[1:]): one for one in slices}.values():
        weight = layout.weights[weight_slice.leaf]
        scheme = scheme_of(weight)
        if scheme is not None and scheme.kind != "fp8":
            continue
        written += written_slices(weight, weight_slice)
        if scheme is not None:
            for dtype in {weight.dtype, np.dtype(np.float32)}:
                quantize_fp8.compile(layout.on_device(weight_slice.model_shape, dtype), scheme)
    layout.compile_updates(written)


def _row_major(tensor: Any) -> Any:
    """Returns the tensor in the layout that programs are compiled for, which a transposed one from DLPack lacks."""
    usual = tuple(range(len(tensor.shape)))
    is_on_device = isinstance(tensor, jax.Array) and not jnp.issubdtype(tensor.dtype, jax.dtypes.prng_key)
    if not is_on_device or tensor.format.layout.major_to_minor == usual:
        return tensor
    return jax.device_put(tensor, Format(Layout(usual), tensor.sharding))


def _whole_quantized_slices(shapes: Any) -> dict[str, WeightSlice]:
    """Returns a slice for all of each quantized weight, by its path in the NNX state of the unquantized model."""
    weights = declared_weights(shapes).items()
    return {path: WeightSlice.whole(path, path, leaf, weight) for path, (leaf, weight) in weights if scheme_of(weight)}


def _by_name(tree: Any) -> list[tuple[str, Any]]:
    """Flattens nested weights to dotted names. A list or None is a leaf, so that it is refused by its name."""
    if isinstance(tree, nnx.Module):
        tree = named_weights(tree)
    named = []
    for key, value in tree.items():
        name = ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
        if isinstance(value, Mapping):
            named += [(f"{name}.{inner}", leaf) for inner, leaf in _by_name(value)]
        else:
            named.append((name, value.get_raw_value() if isinstance(value, nnx.Variable) else value))
    return named


def _check_quantizable(name: str, tensor: Any, weight_slice: WeightSlice, weight: QuantizedWeight) -> None:
    _check_tensor(name, tensor, weight_slice.shape, weight.dtype)
    scheme = weight.spec.scheme
    if scheme.kind != "fp8" and not all(run.is_plain for run in runs_in(weight, weight_slice)):
        raise ValueError(
            f"weights has {name!r}, which this model keeps in {scheme.kind}, and an update can only quantize to FP8; "
            "load the 16-bit checkpoint with quantization='fp8', or use an adapter"
        )
    if tensor.dtype.itemsize == 1:
        raise TypeError(f"weights[{name!r}] has type {tensor.dtype} and so lacks its scales; give 16 bits or more")


def _check_tensor(name: str, tensor: Any, shape: tuple[int, ...], dtype: Any) -> None:
    if not isinstance(tensor, jax.Array | np.ndarray) or isinstance(tensor, jax.core.Tracer):
        raise TypeError(f"weights[{name!r}] must be a JAX or NumPy array, outside any jit, not {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"weights[{name!r}] has shape {tensor.shape}, and the model needs {shape}")
    if tensor.dtype != dtype and np.dtype(dtype).itemsize == 1:
        raise TypeError(f"weights[{name!r}] has type {tensor.dtype}, and these quantized values must have {dtype}")
    if tensor.dtype != dtype and not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise TypeError(f"weights[{name!r}] has type {tensor.dtype}; it must be a floating-point type")
    if isinstance(tensor, jax.Array) and tensor.is_deleted():
        raise ValueError(f"weights[{name!r}] was donated to a jitted function or deleted; give its successor")


def _check_config(checkpoint: Checkpoint, origin: Origin, family: Family) -> None:
    """Raises if the folder describes another model. An update brings only weights, and never a config."""
    stored = apply_overrides(origin.stored_config, {})
    overrides = {name: value for name, value in origin.text_config.items() if stored.get(name) != value}
    theirs = apply_overrides(checkpoint.config(), {}) | overrides
    differing = sorted(
        name for name in {*theirs, *origin.text_config} if theirs.get(name) != origin.text_config.get(name)
    )
    if not differing:
        return

    def describe(fields: RawConfig) -> ModelConfig:
        config = family.configure(read_config(family, fields), "float32")
        return dataclasses.replace(config, max_positions=None, tied_embeddings=False)

    if describe(theirs) != describe(origin.text_config):
        raise ValueError(
            f"the config.json of {checkpoint.name!r} describes another model than this one (it differs in "
            f"{', '.join(differing):.200}); build a new LLM from that folder"
        )


def _check_modules(checkpoint: Checkpoint, origin: Origin) -> None:
    own = origin.held_files or sentence_files(origin.checkpoint)
    for name in sentence_files(checkpoint):
        if name.endswith(".safetensors") and name not in own and checkpoint.has(name):
            raise ValueError(f"{checkpoint.name!r} has {name}, a module that this model lacks; build a new LLM from it")


def _check_scheme(layout: WeightLayout, weight_slice: WeightSlice, matrix: StoredMatrix | None) -> None:
    weight = layout.weights[weight_slice.leaf]
    scheme = scheme_of(weight)
    if scheme is None or all(run.is_plain for run in runs_in(weight, weight_slice.in_model_order())):
        return
    stored = None if matrix is None else matrix.format.scheme
    if stored != scheme and not (stored is None and scheme.kind == "fp8"):
        raise ValueError(
            f"the folder's {weight_slice.name} is {stored or 'in another form'}, and this model keeps it in {scheme}"
        )
