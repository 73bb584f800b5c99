"""From a `config.json` to a family and its model's shape."""

import copy
from collections.abc import Mapping
from typing import Any

from . import llama, phi3
from .config import ModelConfig
from .family import Family
from .hf import import_transformers

FAMILIES = (llama.FAMILY, phi3.FAMILY)
DTYPES = ("bfloat16", "float16", "float32")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def resolve_model(raw_config: Mapping[str, Any], dtype: Any, on_gpu: bool) -> tuple[Family, ModelConfig]:
    family = find_family(raw_config)
    if raw_config.get("quantization_config"):
        raise ValueError("config.json has a quantization_config; quantized checkpoints are not supported")
    fields = {name: value for name, value in copy.deepcopy(dict(raw_config)).items() if name != "model_type"}
    try:
        # This settles defaults and the spellings of different transformers versions.
        hf_config = import_transformers().AutoConfig.for_model(family.model_type, **fields)
    except Exception as error:  # its validators raise many unrelated types
        raise ValueError(f"config.json is not a valid {family.model_type} config: {error}") from error
    stored_dtype = raw_config.get("dtype") or raw_config.get("torch_dtype")
    return family, family.configure(hf_config, _resolve_dtype(dtype, stored_dtype, on_gpu))


def find_family(raw_config: Mapping[str, Any]) -> Family:
    architectures, model_type = raw_config.get("architectures"), raw_config.get("model_type")
    if architectures is not None and not isinstance(architectures, list):
        raise ValueError(f"config.json has architectures={architectures!r}; it must be a list of names")
    for family in FAMILIES:
        if family.architecture in architectures if architectures else family.model_type == model_type:
            return family
    supported = ", ".join(family.architecture for family in FAMILIES)
    raise ValueError(f"the architecture {architectures or model_type} is not supported; these are: {supported}")


def _resolve_dtype(dtype: Any, stored_dtype: str | None, on_gpu: bool) -> str:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if name == "auto":
        if stored_dtype in ("bfloat16", "float16"):
            return str(stored_dtype)
        return "bfloat16" if on_gpu else "float32"
    name = _DTYPE_ALIASES.get(name, name)
    if name not in DTYPES:
        raise ValueError(f"dtype={dtype!r} is not supported; use 'auto', {str(DTYPES)[1:-1]}")
    return name
