"""The shapes of the model that a checkpoint holds, where its config alone doesn't settle them."""

import dataclasses
import logging
from typing import Any

from ..checkpoint.checkpoint import Checkpoint
from ..config import ModelConfig
from ..decoder import Decoder
from ..family import Family
from ..quantization.config import QuantizationConfig
from .matching import embedding_piece, open_tensors, plain_name, tied_head
from .pieces import pieces_of
from .quantized.cache_scales import has_cache_scales
from .quantized.planning import declared_schemes, stored_schemes, with_fp8, with_schemes
from .weights import abstract_model

logger = logging.getLogger("jax_runner")

FP8_CACHE = ("fp8", "fp8_e4m3")  # vLLM's two names for it


def with_stored_head(shapes: Any, family: Family, checkpoint: Checkpoint) -> Any:
    """The model, untied if its config ties the embeddings and the checkpoint has a head that differs from them."""
    head = tied_head(shapes, family)
    if head is None:
        return shapes
    # Without a head to compare, the download can wait until the model is known to fit.
    remote_names = checkpoint.remote_tensor_names()
    if remote_names is not None and not any(plain_name(name, family) == head for name in remote_names):
        return shapes
    tensors = open_tensors(checkpoint.weight_files(), family)
    embedding = embedding_piece(pieces_of(shapes, family)).name
    if head not in tensors or embedding not in tensors or tensors.are_equal(head, embedding):
        return shapes
    logger.warning(
        "config.json ties the embeddings, but %s differs from %s; as in transformers, both are used. "
        'Set "tie_word_embeddings" to false to silence this',
        tensors.stored_name(head),
        tensors.stored_name(embedding),
    )
    return abstract_model(dataclasses.replace(shapes.config, tied_embeddings=False), family)


def with_quantization(
    shapes: Any,
    family: Family,
    stored: QuantizationConfig | None,
    checkpoint: Checkpoint | None,  # None: there are no tensors, so the config says which would be quantized
    quantization: str | None,
    kv_cache_dtype: str,
) -> Any:
    """The model, with the weights quantized that the checkpoint has so, or that `quantization` asks for."""
    _check_method(quantization, stored)
    config = shapes.config
    if stored is not None:
        if checkpoint is None:
            config = with_schemes(shapes, declared_schemes(shapes, family, stored))
            has_scales = stored.has_cache_scheme
        else:
            names = tensor_names(checkpoint, family)
            config = with_schemes(shapes, stored_schemes(shapes, family, stored, names))
            has_scales = has_cache_scales(names)
        config = dataclasses.replace(config, prefers_fp8_cache=stored.has_cache_scheme)
        if has_scales and has_fp8_cache(config, kv_cache_dtype):
            if type(shapes) is not Decoder:
                raise ValueError(
                    "your own architecture can't apply the checkpoint's k_scale and v_scale to an FP8 cache; "
                    f"pass kv_cache_dtype={config.dtype!r}"
                )
            config = dataclasses.replace(config, has_cache_scales=True)
    if quantization == "fp8" and config.quantized is None:
        config = dataclasses.replace(config, quantized=with_fp8(shapes).quantized)
    return shapes if config == shapes.config else abstract_model(config, family)


def has_fp8_cache(config: ModelConfig, kv_cache_dtype: str) -> bool:
    if kv_cache_dtype not in ("auto", *FP8_CACHE, config.dtype):
        raise ValueError(f"kv_cache_dtype={kv_cache_dtype!r} must be 'auto', 'fp8' or the model's {config.dtype!r}")
    return kv_cache_dtype in FP8_CACHE or (kv_cache_dtype == "auto" and config.prefers_fp8_cache)


def _check_method(asked: str | None, stored: QuantizationConfig | None) -> None:
    """vLLM's users may repeat the checkpoint's method, or name the kernel that vLLM has for it."""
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


def tensor_names(checkpoint: Checkpoint, family: Family) -> set[str]:
    """If the Hub tells them, the download can wait until the model is known to fit."""
    remote_names = checkpoint.remote_tensor_names()
    if remote_names is None:
        return set(open_tensors(checkpoint.weight_files(), family))
    return {plain_name(name, family) for name in remote_names}
