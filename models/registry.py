"""From a `config.json` to a family and its model's shape."""

import copy
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from .config import ModelConfig
from .families import BUILT_IN, fields
from .family import Family, RawConfig
from .hf_config import OPTIONAL_FIELDS, import_transformers, rope_parameters

DTYPES = ("bfloat16", "float16", "float32")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}

_families = {family.architecture: family for family in BUILT_IN}


def register_model(family: Family) -> None:
    """Lets `LLM` load the family's checkpoints in this process. It replaces any family of the same architecture."""
    if not isinstance(family, Family):
        raise TypeError(f"register_model takes a jax_runner.models.Family, not {family!r:.80}")
    _families[family.architecture] = family


def resolve_model(
    raw_config: Mapping[str, Any], dtype: Any, on_gpu: bool, *, has_bfloat16: bool = True
) -> tuple[Family, ModelConfig]:
    """`has_bfloat16` is False for a GPU before Ampere, where XLA would compute every bfloat16 product in float32."""
    family = find_family(raw_config)
    if quantization := raw_config.get("quantization_config"):
        method = quantization.get("quant_method", "") if isinstance(quantization, Mapping) else ""
        raise ValueError(f"config.json has a quantization_config {method!r}; quantized checkpoints are not supported")
    stored_dtype = raw_config.get("dtype") or raw_config.get("torch_dtype")
    if is_auto(dtype) and not has_bfloat16:
        dtype = "float32" if family.overflows_float16 else "float16"
    name = resolve_dtype(dtype, stored_dtype, on_gpu)
    if name == "float16" and family.overflows_float16:
        raise ValueError(f"{family.architecture}'s activations overflow in float16; use dtype='bfloat16' or 'float32'")
    config = family.configure(read_config(family, raw_config), name)
    return family, dataclasses.replace(config, architecture=family.architecture)


def family_of(config: ModelConfig) -> Family | None:
    return _families.get(config.architecture or "")


def read_config(family: Family, raw_config: RawConfig) -> Any:
    """transformers' object, which settles defaults and the spellings of its different versions."""
    transformers = import_transformers()
    is_known = family.model_type in transformers.CONFIG_MAPPING
    own_names = transformers.CONFIG_MAPPING[family.model_type].attribute_map if is_known else {}
    for name in ("num_hidden_layers", own_names.get("num_hidden_layers", "")):  # it makes lists of this length
        if name in raw_config:
            fields.checked_size(name, raw_config[name], fields.MAX_LAYERS)
    given = {name: value for name, value in copy.deepcopy(dict(raw_config)).items() if name != "model_type"}
    try:
        if is_known:
            return transformers.AutoConfig.for_model(family.model_type, **given)
        config = transformers.PreTrainedConfig(**{"tie_word_embeddings": False} | given)
        config.rope_parameters = rope_parameters(raw_config)
        return config
    except Exception as error:  # its validators raise many unrelated types
        raise ValueError(f"config.json is not a valid {family.model_type} config: {error}") from error


def apply_overrides(raw_config: RawConfig, overrides: RawConfig) -> dict[str, Any]:
    """The text model's config, with `hf_overrides`."""
    text_configs = (family.text_config(raw_config) for family in (*_families.values(), *BUILT_IN))
    raw_config = next(filter(None, text_configs), raw_config)
    if not overrides:
        return dict(raw_config)
    family = find_family({**raw_config, **overrides})
    merged = family.merge_overrides(raw_config, overrides)
    defaults = read_config(family, {})
    for name in overrides:
        if name not in (*raw_config, *OPTIONAL_FIELDS, *family.older_fields) and not hasattr(defaults, str(name)):
            raise ValueError(f"hf_overrides has {name!r}, which is not a field of a {family.model_type} config")
    return merged


def find_family(raw_config: Mapping[str, Any]) -> Family:
    architectures = raw_config.get("architectures")
    model_type = raw_config.get("model_type")
    if architectures is not None and not isinstance(architectures, list):
        raise ValueError(f"config.json has architectures={architectures!r}; it must be a list of names")
    if not architectures and model_type is None:
        raise ValueError("config.json has no architectures and no model_type; use a checkpoint in transformers' format")
    for family in _families.values():
        # A checkpoint that was saved from the base model is named after that.
        names = (family.architecture, re.sub("(ForCausalLM|LMHeadModel)$", "Model", family.architecture))
        if any(name in architectures for name in names) if architectures else family.model_type == model_type:
            return family
    raise ValueError(
        f"the architecture {architectures or model_type} is not supported; these are: {', '.join(_families)}. "
        "register_model adds others"
    )


def is_auto(dtype: Any) -> bool:
    return isinstance(dtype, str) and dtype == "auto"


def resolve_dtype(dtype: Any, stored_dtype: str | None, on_gpu: bool) -> str:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if name == "auto":
        if stored_dtype in ("bfloat16", "float16"):
            return str(stored_dtype)
        return "bfloat16" if on_gpu else "float32"
    name = _DTYPE_ALIASES.get(name, name)
    if name not in DTYPES:
        raise ValueError(f"dtype={dtype!r} is not supported; use 'auto', {str(DTYPES)[1:-1]}")
    return name
