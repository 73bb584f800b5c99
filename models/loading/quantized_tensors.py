"""Finds, checks and reads a checkpoint's quantized matrices, and its scales for an FP8 cache."""

import re
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from einops import rearrange

from ...compilation.stored_jit import stored_jit
from ..checkpoint.tensor_files import FLOAT_TYPES, TensorFiles
from ..family import Family
from ..layers.attention import AttentionSpec
from ..model import declared_weights
from ..quantization.array import QuantizedArray
from ..quantization.config import QuantizationConfig
from ..quantization.formats.base import Format, Part, Shape, module_of
from .slices import WeightMap, WeightSlice

# Queries and probabilities are never quantized here, so their scales are skipped.
CACHE_SCALE = re.compile(r"\.self_attn\.(\w+\.)?(k|v|kv|q|prob)_(scale|zero_point)$")
_SPELLINGS = ("{kind}_scale", "{kind}_proj.{kind}_scale", "attn.{kind}_scale", "qkv_proj.{kind}_scale", "kv_scale")


class StoredMatrix(NamedTuple):
    """A matrix that a checkpoint holds quantized, in several tensors."""

    format: Format
    weight: str  # the name from which the format makes those of its parts
    weight_slice: WeightSlice

    @property
    def parts(self) -> list[Part]:
        return self.format.parts(self.weight, self.weight_slice.model_shape)

    def check(self, tensors: TensorFiles) -> list[str]:
        """Raises unless the matrix's tensors fit its slice, and returns their names."""
        shape = self.weight_slice.model_shape
        if shape[-1] % self.format.packs_inputs_by:
            raise ValueError(
                f"{tensors.stored_name(self.weight)} has {shape[-1]} inputs; in {self.format.scheme}, only "
                f"multiples of {self.format.packs_inputs_by} are supported"
            )
        for part in self.parts:
            tensors.check_any(*part)
        return [*(part.name for part in self.parts), *self.format.check_extras(tensors, self.weight, shape)]

    def read(self, tensors: TensorFiles, device: jax.Device) -> QuantizedArray | jax.Array:
        """Returns a quantized array in the model's order of values, or a dequantized one in the checkpoint's."""
        parts = [jax.device_put(tensors.read(part.name), device) for part in self.parts]
        return _convert(
            parts,
            self.format,
            self.weight_slice.model_shape,
            self.weight_slice.interleaved,
            self.weight_slice.transposed,
        )


@stored_jit(static=["stored", "shape", "interleaved", "transposed"])
def _convert(
    parts: list[jax.Array], stored: Format, shape: Shape, interleaved: bool, transposed: bool
) -> QuantizedArray | jax.Array:
    if interleaved:
        parts = [rearrange(part, "expert (row half) ... -> expert (half row) ...", half=2) for part in parts]
    matrix = stored.convert(shape, *parts)
    return matrix.T if transposed and not isinstance(matrix, QuantizedArray) else matrix


def find_matrices(
    weight_map: WeightMap, config: QuantizationConfig | None, names: Container[str]
) -> dict[WeightSlice, StoredMatrix | None]:
    """Maps each slice, as a checkpoint with these tensors has it, to its quantized form, or to None if it is plain."""
    slices = weight_map.as_stored(names)
    return {one: None if config is None else _find_matrix(one, config, weight_map.family, names) for one in slices}


def _find_matrix(
    weight_slice: WeightSlice, config: QuantizationConfig, family: Family, names: Container[str]
) -> StoredMatrix | None:
    """Returns None for a plain tensor. The tensors' names decide, since configs list the exceptions loosely."""
    if len(weight_slice.shape) < 2:
        return None
    weights = (
        [weight_slice.name]
        if weight_slice.name.endswith(".weight")
        else [weight_slice.name, f"{weight_slice.name}.weight"]
    )
    candidates = [
        StoredMatrix(one, weight, weight_slice) for one in _formats_for(weight_slice, config) for weight in weights
    ]
    found = {matrix.format: matrix for matrix in candidates if matrix.parts[0].name in names}
    if len(found) > 1 and (chosen := config.format_for(_module_names(weight_slice, family), among=list(found))):
        return found[chosen]
    return next(iter(found.values()), None)


def declared_format(weight_slice: WeightSlice, config: QuantizationConfig, family: Family) -> Format | None:
    """Returns a tensor's format by the config alone, for a model that is planned without tensors."""
    return config.format_for(_module_names(weight_slice, family), among=[None, *_formats_for(weight_slice, config)])


def _formats_for(weight_slice: WeightSlice, config: QuantizationConfig) -> list[Format]:
    return [one for one in config.formats if one.takes(len(weight_slice.shape), weight_slice.transposed)]


def _module_names(weight_slice: WeightSlice, family: Family) -> list[str]:
    return [prefix + module_of(weight_slice.name) for prefix in ("", *family.prefixes)]


def has_cache_scales(names: Iterable[str]) -> bool:
    return any(map(CACHE_SCALE.search, names))


def cache_scales(model: Any, family: Family, tensors: TensorFiles | None) -> Iterator[tuple[WeightSlice, np.ndarray]]:
    """Yields each of the model's stacks of scales, [layers, kv_heads]. A scale that isn't stored is 1."""
    config = model.config
    for path, (leaf, weight) in declared_weights(model).items():
        if not (match := re.fullmatch(r"blocks\.(\d+)\.attention\.cache_scales\.([kv])_scale", path)):
            continue
        stack, kind = int(match[1]), match[2]
        spec = config.stacks.kinds[stack].mixer
        assert isinstance(spec, AttentionSpec)
        [projection] = family.sources(config)["blocks.attention.out"]
        module = projection.name.rpartition(".")[0]
        scales = np.ones(weight.shape, np.float32)
        for index, layer in enumerate(config.stacks.members[stack]):
            writer = module.format(layer=layer if spec.kv_source is None else spec.kv_source)
            names = [f"{writer}.{spelling.format(kind=kind)}" for spelling in _SPELLINGS]
            if tensors is not None and (name := next((name for name in names if name in tensors), None)):
                scales[index] = _read_scale(tensors, name, num_heads=weight.shape[1])
        yield WeightSlice.whole(path, path, leaf, weight), scales


def _read_scale(tensors: TensorFiles, name: str, num_heads: int) -> np.ndarray:
    tensors.check_any(name, FLOAT_TYPES, [(), (1,), (num_heads,), (num_heads, 1, 1)])
    scale = tensors.read(name).astype(np.float32).ravel()
    if not (np.isfinite(scale) & (scale >= np.finfo(np.float32).tiny)).all():
        raise ValueError(
            f"{tensors.stored_name(name)} is {scale.tolist()!r:.80}, and a scale must be above 0; calibrate the "
            "checkpoint again, or give kv_cache_dtype the model's own type"
        )
    return scale
