"""Finds the family of a `config.json`, and reads its `ModelConfig`."""

import copy
import dataclasses
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..utils.checks import with_integers
from .config import ModelConfig
from .families import BUILT_IN, fields
from .family import Family, RawConfig, outer_fields
from .hf_config import OPTIONAL_FIELDS, import_transformers, rope_parameters, with_integer_fields

logger = logging.getLogger("jax_runner")

CLASSIFIER_SUFFIX = "ForSequenceClassification"
DTYPES = ("bfloat16", "float16", "float32")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_HEAD_SUFFIX = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")  # of an architecture's name
# Features that aren't built, each by a field that shows it anywhere in a config. An error names the last one found.
_UNBUILT_VARIANTS = {
    '"vision_config"': "a tower for images",
    '"kv_lora_rank"': "latent attention",
    '"index_topk"': "sparse attention",
}

_families = {family.architecture: family for family in BUILT_IN}


def register_model(family: Family) -> None:
    """Lets `LLM` load the family's checkpoints in this process. It replaces any family of the same architecture."""
    if not isinstance(family, Family):
        raise TypeError(f"register_model takes a jax_runner.models.Family, not {family!r:.80}")
    _families[family.architecture] = family


def resolve_model(
    raw_config: Mapping[str, Any], dtype: Any, on_gpu: bool, *, has_bfloat16: bool = True
) -> tuple[Family, ModelConfig]:
    """Returns a config's family and model.

    `has_bfloat16` is False for a GPU before Ampere, where XLA would compute every bfloat16 product in float32.
    """
    family = find_family(raw_config)
    if (architectures := raw_config.get("architectures")) and _named_family(architectures) is not family:
        logger.warning(
            "config.json has architectures=%s; as in transformers, its model_type decides, so it is loaded as %s",
            architectures,
            family.architecture,
        )
    if family in BUILT_IN:
        _refuse_general_variants(raw_config, family)
    stored_dtype = raw_config.get("dtype") or raw_config.get("torch_dtype")
    if is_auto(dtype) and not has_bfloat16:
        dtype = "float32" if family.overflows_float16 else "float16"
    name = resolve_dtype(dtype, stored_dtype, on_gpu)
    if name == "float16" and family.overflows_float16:
        raise ValueError(f"{family.architecture}'s activations overflow in float16; use dtype='bfloat16' or 'float32'")
    config = family.configure(read_config(family, raw_config), name)
    return family, dataclasses.replace(config, architecture=family.architecture)


def _refuse_general_variants(raw_config: RawConfig, family: Family) -> None:
    """Refuses the unsupported settings that transformers would follow in any family."""
    if raw_config.get("is_causal") is False:
        raise ValueError("config.json has is_causal=False; attention that isn't causal is not supported")
    by_layer = raw_config.get("per_layer_config") or {}
    if not isinstance(by_layer, Mapping) or not all(isinstance(own, Mapping) for own in by_layer.values()):
        raise ValueError(f"config.json has per_layer_config={by_layer!r:.80}; it must map layers to their fields")
    if others := {name for own in by_layer.values() for name in own} - set(family.fields_by_layer):
        raise ValueError(f"config.json has a per_layer_config; a {min(others)} that differs by layer is not supported")


def family_of(config: ModelConfig) -> Family | None:
    return _families.get(config.architecture or "")


def read_config(family: Family, raw_config: RawConfig) -> Any:
    """Returns transformers' config object, which settles defaults and the spellings of its different versions."""
    transformers = import_transformers()
    model_type = _config_type(family, raw_config)
    is_known = model_type in transformers.CONFIG_MAPPING
    if not is_known and family in BUILT_IN:
        raise ValueError(
            f"{family.architecture} needs a newer transformers than {transformers.__version__}; upgrade it"
        )
    own_names = transformers.CONFIG_MAPPING[model_type].attribute_map if is_known else {}
    for name in ("num_hidden_layers", own_names.get("num_hidden_layers", "")):  # transformers makes lists so long
        if name in raw_config:
            fields.checked_size(name, with_integers(raw_config[name]), fields.MAX_LAYERS)
    given = {name: value for name, value in copy.deepcopy(dict(raw_config)).items() if name != "model_type"}
    try:
        if is_known:
            given = with_integer_fields(given, transformers.CONFIG_MAPPING[model_type])
            return transformers.AutoConfig.for_model(model_type, **given)
        given = with_integer_fields(given, transformers.PreTrainedConfig)
        config = transformers.PreTrainedConfig(**{"tie_word_embeddings": False} | given)
        config.rope_parameters = rope_parameters(raw_config)
        return config
    except Exception as error:  # its validators raise many unrelated types
        raise ValueError(f"config.json is not a valid {model_type} config: {error}") from error


def _config_type(family: Family, raw_config: RawConfig) -> str:
    """Returns the model type whose class reads the config. A family may go by the type of a whole multimodal model."""
    own_type = raw_config.get("model_type")
    is_text_model = family not in BUILT_IN and family.text_config is not Family.text_config
    return own_type if is_text_model and isinstance(own_type, str) else family.model_type


def _text_config(family: Family, raw_config: RawConfig) -> RawConfig | None:
    """Returns the text model's config. A registered family claims it even if its type is another family's."""
    text = family.text_config(raw_config)
    if not text or family in BUILT_IN:
        return text
    return {**outer_fields(raw_config), **text, "architectures": [family.architecture]}


def apply_overrides(raw_config: RawConfig, overrides: RawConfig) -> dict[str, Any]:
    """Returns the text model's config, with `hf_overrides` applied."""
    text_configs = (_text_config(family, raw_config) for family in (*_families.values(), *BUILT_IN))
    raw_config = next(filter(None, text_configs), raw_config)
    if not overrides:
        return dict(raw_config)
    if isinstance(nested := overrides.get("text_config"), Mapping) and "text_config" not in raw_config:
        overrides = {**{name: value for name, value in overrides.items() if name != "text_config"}, **nested}
    chosen = overrides.get("architectures")
    if isinstance(chosen, list) and (named := _named_family(chosen)):
        # Otherwise the checkpoint's model_type would overrule the choice.
        overrides = {"model_type": named.model_type, **overrides}
    family = find_family({**raw_config, **overrides})
    merged = family.merge_overrides(raw_config, overrides)
    defaults = read_config(family, {"model_type": merged.get("model_type")})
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
    named = _named_family(architectures or [])
    typed = next((family for family in _families.values() if family.model_type == model_type), None)
    if named is not None:
        # transformers goes by the model type alone. A registered family is meant for the architecture that it names.
        return typed if typed is not None and typed in BUILT_IN and named in BUILT_IN else named
    if typed is not None and not (architectures and _is_another_model(raw_config, typed)):
        return typed
    advice = "register_model adds others"
    for name, variant in _UNBUILT_VARIANTS.items():
        if name in json.dumps(raw_config, default=str):
            advice = f"It has {variant}, which is not built"
    if isinstance(text := raw_config.get("text_config"), Mapping) and (inner := text.get("model_type")):
        advice += f". Its text model, of the type {inner!r:.80}, needs a registered family with a `text_config`"
    if typed is not None:
        advice += f'. To load it by its model_type, pass hf_overrides={{"architectures": ["{typed.architecture}"]}}'
    raise ValueError(
        f"the architecture {architectures or model_type} is not supported; these are: {', '.join(_families)}. {advice}"
    )


def _named_family(architectures: Sequence[Any]) -> Family | None:
    for family in _families.values():
        # A checkpoint that was saved from the base model is named after that.
        base_model = re.sub("(ForCausalLM|LMHeadModel|ForConditionalGeneration)$", "Model", family.architecture)
        classifier = base_model.removesuffix("Model") + CLASSIFIER_SUFFIX
        if any(name in architectures for name in (family.architecture, base_model, classifier)):
            return family
    return None


def _is_another_model(raw_config: RawConfig, family: Family) -> bool:
    """Returns whether `architectures` names other code, not a wrapper, a subclass or another head of this family."""
    if raw_config.get("auto_map"):
        return True
    stems = {_HEAD_SUFFIX.sub("", str(name)) for name in raw_config["architectures"]}
    stems.discard(_HEAD_SUFFIX.sub("", family.architecture))
    configs = [getattr(import_transformers(), f"{stem}Config", None) for stem in stems]
    return any(getattr(config, "model_type", family.model_type) != family.model_type for config in configs)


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
