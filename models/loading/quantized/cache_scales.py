"""Reads the scales with which a checkpoint was calibrated for an FP8 cache."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...checkpoint.tensor_files import FLOAT_TYPES, TensorFiles
from ...family import Family
from ...layers.attention import AttentionSpec
from ...model import declared_weights
from ..layout import Piece

# Queries and probabilities are never quantized here, so their scales are skipped.
CACHE_SCALE = re.compile(r"\.self_attn\.(\w+\.)?(k|v|kv|q|prob)_(scale|zero_point)$")
_SPELLINGS = ("{kind}_scale", "{kind}_proj.{kind}_scale", "attn.{kind}_scale", "qkv_proj.{kind}_scale", "kv_scale")


def has_cache_scales(names: Iterable[str]) -> bool:
    return any(map(CACHE_SCALE.search, names))


def cache_scales(model: Any, family: Family, tensors: TensorFiles | None) -> Iterator[tuple[Piece, np.ndarray]]:
    """Each of the model's stacks of scales, [layers, kv_heads]. One that isn't stored is 1."""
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
        yield Piece(path, weight.shape, transposed=False, path=path, leaf=leaf, start=(0, 0)), scales


def _read_scale(tensors: TensorFiles, name: str, num_heads: int) -> np.ndarray:
    tensors.check_any(name, FLOAT_TYPES, [(), (1,), (num_heads,), (num_heads, 1, 1)])
    scale = tensors.read(name).astype(np.float32).ravel()
    if not (np.isfinite(scale) & (scale >= np.finfo(np.float32).tiny)).all():
        raise ValueError(
            f"{tensors.stored_name(name)} is {scale.tolist()!r:.80}, and a scale must be above 0; calibrate the "
            "checkpoint again, or give kv_cache_dtype the model's own type"
        )
    return scale
