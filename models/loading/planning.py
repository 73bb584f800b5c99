"""Settles what config.json alone doesn't: whether the head is tied, and which weights stay quantized."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..checkpoint.checkpoint import Checkpoint
from ..config import ModelConfig
from ..family import Family
from ..layers.axes import Axis, ModuleWithAxes, axes_by_path, named_modules
from ..layers.quantized import QuantizedSpec
from ..quantization.config import QuantizationConfig
from ..quantization.scheme import QuantScheme
from .matching import open_tensors, plain_name
from .quantized_tensors import declared_format, find_matrices, has_cache_scales
from .slices import WeightMap, WeightSlice, embedding_and_head

logger = logging.getLogger("jax_runner")

_FP8_CACHE = ("fp8", "fp8_e4m3")  # vLLM's two names for it
_FP8_BY_CHANNEL = QuantScheme("fp8")

type _Schemes = Mapping[WeightSlice, QuantScheme | None]  # None: that tensor isn't quantized


def tensor_names(checkpoint: Checkpoint, family: Family) -> set[str]:
    """Returns the tensors' bare names. If the Hub tells them, the download waits until the model is known to fit."""
    if checkpoint.has_weights() or checkpoint.remote_tensor_names is None:
        return set(open_tensors(checkpoint.headers(), family))
    return {plain_name(name, family) for name in checkpoint.remote_tensor_names}


def with_stored_head(config: ModelConfig, family: Family, checkpoint: Checkpoint) -> ModelConfig:
    """Unties the embeddings, if the config ties them and the checkpoint has a head that differs from them."""
    embedding, head = embedding_and_head(config, family)
    if not (config.generates and config.tied_embeddings and head and head in tensor_names(checkpoint, family)):
        return config
    tensors = open_tensors(checkpoint.headers(), family)
    if head not in tensors or embedding not in tensors or tensors.are_equal(head, embedding):
        return config
    logger.warning(
        "config.json ties the embeddings, but %s differs from %s; as in transformers, both are used. "
        'Set "tie_word_embeddings" to false to silence this',
        tensors.stored_name(head),
        tensors.stored_name(embedding),
    )
    return dataclasses.replace(config, tied_embeddings=False)


def with_quantization(
    shapes: Any,
    family: Family,
    stored: QuantizationConfig | None,
    checkpoint: Checkpoint | None,  # None: there are no tensors, so the config says which would be quantized
    quantization: str | None,
    kv_cache_dtype: str,
) -> ModelConfig:
    """Returns the model's config, with the weights quantized that the checkpoint has so or `quantization` asks for."""
    _check_method(quantization, stored)
    config = shapes.config
    if stored is not None:
        weight_map = WeightMap(shapes, family)
        if checkpoint is None:
            schemes = _declared_schemes(weight_map, stored)
            has_scales = stored.has_cache_scheme
        else:
            names = tensor_names(checkpoint, family)
            matrices = find_matrices(weight_map, stored, names)
            schemes = {one: None if matrix is None else matrix.format.scheme for one, matrix in matrices.items()}
            has_scales = has_cache_scales(names)
        config = dataclasses.replace(_with_schemes(shapes, schemes), prefers_fp8_cache=stored.has_cache_scheme)
        if has_scales and has_fp8_cache(config, kv_cache_dtype):
            if not shapes.layer_stacks():
                raise ValueError(
                    "your own architecture can't apply the checkpoint's k_scale and v_scale to an FP8 cache; "
                    f"pass kv_cache_dtype={config.dtype!r}"
                )
            config = dataclasses.replace(config, has_cache_scales=True)
    if quantization == "fp8" and config.quantized is None:
        config = dataclasses.replace(config, quantized=with_fp8(shapes).quantized)
    return config


def has_fp8_cache(config: ModelConfig, kv_cache_dtype: str) -> bool:
    if kv_cache_dtype not in ("auto", *_FP8_CACHE, config.dtype):
        raise ValueError(f"kv_cache_dtype={kv_cache_dtype!r} must be 'auto', 'fp8' or the model's {config.dtype!r}")
    return kv_cache_dtype in _FP8_CACHE or (kv_cache_dtype == "auto" and config.prefers_fp8_cache)


def _check_method(asked: str | None, stored: QuantizationConfig | None) -> None:
    """Raises unless `quantization` is 'fp8', the checkpoint's method, or the name of vLLM's kernel for that."""
    if asked is None:
        return
    if stored is None:
        if asked != "fp8":
            raise ValueError(
                f"quantization={asked!r} needs a checkpoint that is quantized so, and config.json has no "
                "quantization_config; only 'fp8' quantizes a model as it loads"
            )
        return
    is_all_fp8 = all(one.scheme is not None and one.scheme.kind == "fp8" for one in stored.formats)
    if asked.removesuffix("_marlin") != stored.method and not (asked == "fp8" and is_all_fp8):
        raise ValueError(f"quantization={asked!r} differs from the checkpoint's {stored.method!r}; leave it out")


def _declared_schemes(weight_map: WeightMap, config: QuantizationConfig) -> _Schemes:
    """Returns each matrix's scheme by the config alone. A layer's first expert stands for them all."""
    schemes = {}
    for weight_slice in weight_map.slices:
        if len(weight_slice.shape) > 1:
            stored = declared_format(next(weight_slice.by_expert(), weight_slice), config, weight_map.family)
            schemes[weight_slice] = None if stored is None else stored.scheme
    return schemes


def _with_schemes(shapes: Any, schemes: _Schemes) -> ModelConfig:
    """Returns the config of a model that keeps these tensors quantized wherever it can."""
    if not shapes.layer_stacks():
        if any(schemes.values()):
            logger.warning("your own architecture has no quantized layers, so its weights are widened as they load")
        return shapes.config
    by_weight: dict[tuple[str, int], dict[WeightSlice, QuantScheme | None]] = {}
    for weight_slice, scheme in schemes.items():
        by_weight.setdefault((weight_slice.path, weight_slice.start[0]), {})[weight_slice] = scheme
    axes = axes_by_path(shapes)
    dequantized: list[str] = []

    def spec_of(path: str, index: int, own_path: str) -> QuantizedSpec | None:
        own = by_weight.get((path, index), {})
        found = set(filter(None, own.values()))
        has_plain_experts = len(axes[path]) > 2 and None in own.values()
        if len(found) == 1 and not has_plain_experts:
            plain = [weight_slice for weight_slice, scheme in own.items() if scheme is None]
            return QuantizedSpec(own_path, found.pop(), _parts_in(axes[path][0], plain))
        dequantized.extend(weight_slice.name for weight_slice, scheme in own.items() if scheme is not None)
        return None

    config = _with_specs(shapes, spec_of)
    if dequantized:
        logger.warning(
            "%s and %d more are widened as they load, because they are fused with tensors of another scheme",
            dequantized[0],
            len(dequantized) - 1,
        )
    return config


def with_fp8(shapes: Any) -> ModelConfig:
    """Returns the config of the same model with every quantizable weight in FP8."""
    if not shapes.layer_stacks():
        raise ValueError("quantization='fp8' needs the built-in layers; your own architecture has no quantized layers")
    return _with_specs(shapes, lambda path, index, own_path: QuantizedSpec(own_path, _FP8_BY_CHANNEL))


def _with_specs(shapes: Any, spec_of: Callable[[str, int, str], QuantizedSpec | None]) -> ModelConfig:
    """Returns the model's config, with what `spec_of` gives for each weight that a module declares as quantizable.

    `spec_of` takes the weight's path, the layer's index in its stack, and the weight's path within the layer.
    """
    by_layer = {}
    for stack, layers in enumerate(shapes.config.stacks.members):
        modules = [pair for pair in named_modules(shapes.blocks[stack]) if isinstance(pair[1], ModuleWithAxes)]
        paths = [f"{path}.{name}" for path, module in modules for name in module.quantizable]
        for index, layer in enumerate(layers):
            by_layer[layer] = tuple(filter(None, (spec_of(f"blocks.{stack}.{path}", index, path) for path in paths)))
    quantized = tuple(by_layer[layer] for layer in sorted(by_layer))
    return dataclasses.replace(shapes.config, quantized=quantized if any(quantized) else None)


def _parts_in(rows: Axis, slices: Iterable[WeightSlice]) -> tuple[int, ...]:
    """Returns the indices of the parts of a weight's rows that these slices fill."""
    spans = [range(one.start[-2], one.start[-2] + one.model_shape[-2]) for one in slices]
    starts = itertools.accumulate((part.size for part in rows[:-1]), initial=0)
    return tuple(index for index, start in enumerate(starts) if any(start in span for span in spans))
