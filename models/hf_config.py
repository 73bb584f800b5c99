"""The spellings of `config.json` in transformers 4 and 5."""

import importlib
import inspect
import logging
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ..utils.checks import with_integers

ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")  # transformers takes the first that is set
_SHARED_BY_ROPE_TYPES = ("rope_theta", "partial_rotary_factor")
_TRAINED_LEN = "original_max_position_embeddings"
ROPE_FIELDS = (*ROPE_SPELLINGS, *_SHARED_BY_ROPE_TYPES, _TRAINED_LEN)
OPTIONAL_FIELDS = (*ROPE_FIELDS, "head_dim", "torch_dtype", "quantization_config", "is_matryoshka")


def import_transformers() -> ModuleType:
    """Imports transformers, which is slow, without its warning that PyTorch is missing."""

    def is_useful(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_useful)
    try:
        return importlib.import_module("transformers")
    finally:
        logger.removeFilter(is_useful)


def with_integer_fields(raw_config: Mapping[str, Any], config_class: type) -> dict[str, Any]:
    """Applies `with_integers` to all fields but those that transformers' class wants as floats."""
    # Versions of transformers declare the fields either on the class or in `__init__`.
    owners = *config_class.__mro__, inspect.getattr_static(config_class, "__init__")
    declared = (field for owner in owners for field in inspect.get_annotations(owner).items())
    floats = {name for name, kind in declared if "float" in str(kind)} | {*ROPE_SPELLINGS, *_SHARED_BY_ROPE_TYPES}
    fields = {name: value if name in floats else with_integers(value) for name, value in raw_config.items()}
    for name in ROPE_SPELLINGS:
        if isinstance(rope := fields.get(name), Mapping) and _TRAINED_LEN in rope:
            fields[name] = {**rope, _TRAINED_LEN: with_integers(rope[_TRAINED_LEN])}
    return fields


def merge_overrides(raw_config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `hf_overrides`, however the two spell a field. A new RoPE type keeps the checkpoint's `rope_theta`."""
    merged = {**raw_config, **overrides}
    if overrides.keys() & set(ROPE_FIELDS):
        merged = _flatten_rope(raw_config, _SHARED_BY_ROPE_TYPES)
        merged |= _flatten_rope(overrides, (*_SHARED_BY_ROPE_TYPES, _TRAINED_LEN))
        if merged.get("rope_scaling") and _TRAINED_LEN in merged:  # families differ in where they look for it
            merged["rope_scaling"] = merged["rope_scaling"] | {_TRAINED_LEN: merged[_TRAINED_LEN]}
    if "torch_dtype" in overrides and "dtype" not in overrides:
        merged["dtype"] = overrides["torch_dtype"]
    return merged


def rope_parameters(raw_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns RoPE's parameters as transformers 5 spells them. It derives them only for families that it knows."""
    scaling = given_rope(raw_config)
    older = {name: raw_config[name] for name in _SHARED_BY_ROPE_TYPES if name in raw_config}
    return {"rope_type": scaling.get("type", "default"), "rope_theta": 10_000.0, **older, **scaling}


def given_rope(raw_config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the config's RoPE dictionary under either spelling, or an empty one."""
    return rope_dictionary(next(filter(None, map(raw_config.get, ROPE_SPELLINGS)), {}))


def without_rope(raw_config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in raw_config.items() if name not in ROPE_SPELLINGS}


def rope_dictionary(rope: Any) -> Mapping[str, Any]:
    if not isinstance(rope, Mapping):
        raise ValueError(f"rope_parameters and rope_scaling must be dictionaries, not {rope!r:.80}")
    return rope


def _flatten_rope(config: Mapping[str, Any], lifted: tuple[str, ...]) -> dict[str, Any]:
    """Returns the config in the spelling of transformers 4, which keeps the `lifted` fields at the top level."""
    flat = without_rope(config)
    if config.keys() & set(ROPE_SPELLINGS):
        rope = given_rope(config)
        flat |= {name: rope[name] for name in lifted if name in rope}
        flat["rope_scaling"] = {name: value for name, value in rope.items() if name not in lifted} or None
    return flat
