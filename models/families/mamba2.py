"""Mamba-2: recurrent layers alone, with no attention and no MLP."""

import math
from typing import Any

from ...attention.recurrent import RecurrentConfig
from .. import fields
from ..config import ModelConfig
from ..family import Family, Source, Sources

_MAX_CONV_LEN = 64


def recurrent_layer(hf_config: Any, dtype: str, names: tuple[str, ...]) -> RecurrentConfig:
    """`names` are the config's own for what Mamba-2's calls `_FIELDS`."""
    heads, head_dim, state_size, groups, conv_len, conv_bias, bias = names
    limits = tuple(getattr(hf_config, "time_step_limit", None) or (0.0, math.inf))
    if (
        len(limits) != 2
        or not all(isinstance(limit, int | float) for limit in limits)
        or not 0 <= limits[0] <= limits[1]
    ):
        raise ValueError(f"config.json has time_step_limit={limits!r}; it must be two numbers in order, from 0 up")
    if fields.size(hf_config, conv_len, _MAX_CONV_LEN) == 1:
        raise ValueError(f"config.json has {conv_len}=1; it must be at least 2")
    return RecurrentConfig(
        num_heads=fields.size(hf_config, heads, fields.MAX_HEADS),
        head_dim=fields.size(hf_config, head_dim, fields.MAX_HEAD_DIM),
        state_size=fields.size(hf_config, state_size, fields.MAX_HEAD_DIM),
        num_groups=fields.divisor(hf_config, groups, heads),
        conv_len=getattr(hf_config, conv_len),
        dtype=dtype,
        conv_bias=bool(getattr(hf_config, conv_bias)),
        projection_bias=bool(getattr(hf_config, bias)),
        time_step_limits=(limits[0], limits[1]),
    )


def recurrent_sources(layer: str) -> Sources:
    parts = ("", ".in_proj", ".conv1d", ".norm", ".out_proj")
    return {f"blocks.mamba{part}": [Source(layer + part)] for part in parts}


_FIELDS = ("num_heads", "head_dim", "state_size", "n_groups", "conv_kernel", "use_conv_bias", "use_bias")


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    return ModelConfig(
        vocab_size=fields.size(hf_config, "vocab_size"),
        hidden_size=fields.size(hf_config, "hidden_size"),
        max_positions=None,
        dtype=dtype,
        layers=(recurrent_layer(hf_config, dtype, _FIELDS),) * fields.size(hf_config, "num_hidden_layers"),
        activation=fields.activation(hf_config, "hidden_act"),
        norm_eps=fields.number(hf_config, "layer_norm_epsilon"),
        tied_embeddings=hf_config.tie_word_embeddings,
        float32_residual=hf_config.residual_in_fp32,
    )


def sources(config: ModelConfig) -> Sources:
    return {
        "embedding": [Source("embeddings")],
        "blocks.mixer_norm": [Source("layers.{layer}.norm")],
        **recurrent_sources("layers.{layer}.mixer"),
        "norm": [Source("norm_f")],
        "head": [Source("lm_head")],
    }


FAMILY = Family(
    architecture="Mamba2ForCausalLM", model_type="mamba2", configure=configure, sources=sources, prefixes=("backbone.",)
)
