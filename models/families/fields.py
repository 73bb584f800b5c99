"""Reads the fields of a transformers config, and refuses values that are wrong or absurd."""

import math
from typing import Any

from ...attention import AttentionConfig
from ..layers.activations import ACTIVATIONS, GatedActivation
from ..layers.mlp import MLPSpec
from ..layers.moe import ExpertsSpec

# Each is far above any published model's, and low enough that nothing large is built before memory is checked.
MAX_LAYERS = 1 << 10
MAX_HEADS = MAX_HEAD_DIM = 1 << 12
MAX_POSITIONS = 1 << 30
_MAX_WIDTH = 1 << 24
_MAX_CONV_LEN = 64
_MAX_EXPERTS = 1 << 14

# The settings of the original transformer, which GPT-2, BERT and Whisper keep.
ORIGINAL_TRANSFORMER: dict[str, Any] = {
    "gated_mlp": False,
    "norm": "layer",
    "qkv_bias": True,
    "out_bias": True,
    "mlp_bias": True,
    "learned_positions": True,
}


def size(hf_config: Any, name: str, most: int = _MAX_WIDTH) -> int:
    if not hasattr(hf_config, name):
        raise ValueError(f"config.json has no {name}")
    return checked_size(name, getattr(hf_config, name), most)


def checked_size(name: str, value: Any, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"config.json has {name}={value!r}; it must be an integer from 1 to {most:,}")
    return value


def num_layers(hf_config: Any) -> int:
    return size(hf_config, "num_hidden_layers", MAX_LAYERS)


def number(hf_config: Any, name: str) -> float:
    return positive_number(name, getattr(hf_config, name, None))


def optional_number(hf_config: Any, name: str) -> float | None:
    return None if getattr(hf_config, name) is None else number(hf_config, name)


def positive_number(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"config.json has {name}={value!r}; it must be a positive number")
    return value


def activation(hf_config: Any, name: str) -> str:
    if (value := getattr(hf_config, name, None)) not in tuple(ACTIVATIONS):
        raise ValueError(f"config.json has {name}={value!r}; these are supported: {', '.join(ACTIVATIONS)}")
    return str(value)


def divisor(hf_config: Any, name: str, of: str) -> int:
    part = size(hf_config, name)
    whole = size(hf_config, of)
    if whole % part:
        raise ValueError(f"config.json has {name}={part}; it must divide {of}={whole}")
    return part


def multi_head_attention(hf_config: Any, heads_field: str, width_field: str, dtype: str) -> AttentionConfig:
    """Returns the original attention: the heads divide the width, each has its own keys, and nothing is rotated."""
    heads = checked_size(heads_field, divisor(hf_config, heads_field, width_field), MAX_HEADS)
    head_dim = checked_size(f"{width_field} / {heads_field}", size(hf_config, width_field) // heads, MAX_HEAD_DIM)
    return AttentionConfig(num_heads=heads, num_kv_heads=heads, head_dim=head_dim, dtype=dtype)


def conv_len(hf_config: Any, name: str) -> int:
    if (length := size(hf_config, name, _MAX_CONV_LEN)) == 1:
        raise ValueError(f"config.json has {name}=1; it must be at least 2")
    return length


def refuse(hf_config: Any, name: str, feature: str) -> None:
    """Raises if this field turns on a feature that isn't built."""
    if value := getattr(hf_config, name, None):
        raise ValueError(f"config.json has {name}={value!r}; {feature} is not supported")


def layer_types(hf_config: Any, allowed: tuple[str, ...], default: str) -> list[str]:
    count = num_layers(hf_config)
    types = getattr(hf_config, "layer_types", None) or [default] * count
    if len(types) != count:
        raise ValueError(f"config.json has {len(types)} layer_types for num_hidden_layers={count}")
    for name in types:
        if name not in allowed:
            raise ValueError(f"config.json has the layer type {name!r}; these are supported: {', '.join(allowed)}")
    return list(types)


def refuse_disputed(hf_config: Any, **agreed: tuple[Any, ...]) -> None:
    """Checks fields that vLLM follows and transformers ignores. Each comes with the values on which the two agree."""
    for name, values in agreed.items():
        if (value := getattr(hf_config, name, None)) not in (None, *values):
            raise ValueError(
                f"config.json has {name}={value!r:.80}, which is not supported. vLLM follows it and transformers "
                f'ignores it; for transformers\' model, pass hf_overrides={{"{name}": None}}'
            )


def expert_counts(hf_config: Any, total: str, chosen: str = "num_experts_per_tok") -> dict[str, Any]:
    """Returns the arguments for a router's spec, from the fields of these names."""
    num_experts = size(hf_config, total, _MAX_EXPERTS)
    return {"num_experts": num_experts, "top_k": size(hf_config, chosen, num_experts)}


def gated_experts(
    hf_config: Any, num_experts: int, size_field: str, activation_field: str = "hidden_act"
) -> ExpertsSpec:
    return ExpertsSpec(
        num_experts=num_experts,
        intermediate_size=size(hf_config, size_field),
        activation=GatedActivation(activation(hf_config, activation_field)),
    )


def mlp_of(hf_config: Any, size_field: str) -> MLPSpec:
    return MLPSpec(intermediate_size=size(hf_config, size_field), activation=activation(hf_config, "hidden_act"))
