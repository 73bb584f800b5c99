"""Finds the text model in a checkpoint that also reads images or sound."""

from collections.abc import Callable
from typing import Any

from ..family import RawConfig

TEXT_PREFIXES = (
    "model.",
    "language_model.",
    "language_model.model.",
    "model.language_model.",
    "language_model.model.model.",  # transformers 5.10 to 5.23 could write these two
    "model.language_model.model.",
)
_OUTER_FIELDS = ("dtype", "torch_dtype", "eos_token_id", "quantization_config", "tie_word_embeddings")


def outer_fields(raw_config: RawConfig) -> dict[str, Any]:
    """Returns the fields of a multimodal config that hold for its text model too."""
    return {name: raw_config[name] for name in _OUTER_FIELDS if raw_config.get(name) is not None}


def text_config_of(model_type: str, architecture: str) -> Callable[[RawConfig], RawConfig | None]:
    """A family's `text_config`, from the whole model's type and the text model's architecture."""

    def text_config(raw_config: RawConfig) -> RawConfig | None:
        if raw_config.get("model_type") != model_type or not isinstance(text := raw_config.get("text_config"), dict):
            return None
        if not str(text.get("model_type") or model_type).startswith(model_type.partition("_")[0]):
            raise ValueError(
                f"config.json has a text_config of the type {text['model_type']!r}, and the text model of a "
                f"{model_type} must be a {model_type}_text"
            )
        return text | outer_fields(raw_config) | {"architectures": [architecture], "model_type": f"{model_type}_text"}

    return text_config
