"""Applies `hf_overrides` to a `config.json`."""

from collections.abc import Mapping
from typing import Any

from .families.gemma3 import text_part
from .families.llama import FULL, SLIDING
from .registry import find_family, read_config

_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")  # transformers takes the first that is set
_SHARED_BY_ROPE_TYPES = ("rope_theta", "partial_rotary_factor")
_TRAINED_LEN, _LOCAL_THETA = "original_max_position_embeddings", "rope_local_base_freq"
_ROPE_FIELDS = (*_ROPE_SPELLINGS, *_SHARED_BY_ROPE_TYPES, _TRAINED_LEN, _LOCAL_THETA)
_OPTIONAL_FIELDS = (*_ROPE_FIELDS, "head_dim", "torch_dtype", "quantization_config", "sliding_window_pattern")


def apply_overrides(raw_config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override replaces a field however the two spell it. A new RoPE type keeps the checkpoint's `rope_theta`."""
    raw_config = text_part(raw_config)
    if not overrides:
        return dict(raw_config)
    merged = {**raw_config, **overrides}
    if overrides.keys() & set(_ROPE_FIELDS):
        merged = _flatten_rope(raw_config, _SHARED_BY_ROPE_TYPES)
        merged |= _flatten_rope(overrides, (*_SHARED_BY_ROPE_TYPES, _TRAINED_LEN))
        if merged.get("rope_scaling") and _TRAINED_LEN in merged:  # families differ in where they look for it
            merged["rope_scaling"] = merged["rope_scaling"] | {_TRAINED_LEN: merged[_TRAINED_LEN]}
    if "torch_dtype" in overrides and "dtype" not in overrides:
        merged["dtype"] = overrides["torch_dtype"]
    family = find_family(merged)
    defaults = read_config(family, {})
    for name in overrides:
        if name not in (*raw_config, *_OPTIONAL_FIELDS) and not hasattr(defaults, str(name)):
            raise ValueError(f"hf_overrides has {name!r}, which is not a field of a {family.model_type} config")
    return merged


def _flatten_rope(config: Mapping[str, Any], lifted: tuple[str, ...]) -> dict[str, Any]:
    """In the spelling of transformers 4, which keeps the `lifted` fields at the top level."""
    flat = {name: value for name, value in config.items() if name not in _ROPE_SPELLINGS}
    if config.keys() & set(_ROPE_SPELLINGS):
        rope = _dictionary(next(filter(None, map(config.get, _ROPE_SPELLINGS)), {}))
        if rope.keys() & {FULL, SLIDING}:  # Gemma's, by type of layer
            local = _dictionary(rope.get(SLIDING) or {})
            if local.get("rope_type", "default") != "default":
                raise ValueError("hf_overrides can't change RoPE where sliding layers scale it; edit config.json")
            flat |= {_LOCAL_THETA: local["rope_theta"]} if "rope_theta" in local else {}
            if FULL not in rope:
                return flat
            rope = _dictionary(rope[FULL] or {})
        flat |= {name: rope[name] for name in lifted if name in rope}
        flat["rope_scaling"] = {name: value for name, value in rope.items() if name not in lifted} or None
    return flat


def _dictionary(rope: Any) -> Mapping[str, Any]:
    if not isinstance(rope, Mapping):
        raise ValueError(f"rope_parameters and rope_scaling must be dictionaries, not {rope!r:.80}")
    return rope
