"""Mamba-2: recurrent layers alone, with no attention and no MLP."""

import math
from typing import Any, NamedTuple

from ...attention.recurrent.mamba2 import Mamba2Config
from ..config import ModelConfig
from ..family import Family, Source, Sources
from ..layers.mamba import Mamba2Spec
from . import fields


class Mamba2Fields(NamedTuple):
    """What a family's config calls each setting."""

    num_heads: str = "num_heads"
    head_dim: str = "head_dim"
    state_size: str = "state_size"
    num_groups: str = "n_groups"
    conv_len: str = "conv_kernel"
    conv_bias: str = "use_conv_bias"
    projection_bias: str = "use_bias"


def mamba2_spec(hf_config: Any, dtype: str, names: Mamba2Fields) -> Mamba2Spec:
    limits = tuple(getattr(hf_config, "time_step_limit", None) or (0.0, math.inf))
    is_pair = len(limits) == 2 and all(isinstance(limit, int | float) for limit in limits)
    if not is_pair or not 0 <= limits[0] <= limits[1]:
        raise ValueError(f"config.json has time_step_limit={limits!r}; it must be two numbers in order, from 0 up")
    config = Mamba2Config(
        num_heads=fields.size(hf_config, names.num_heads, fields.MAX_HEADS),
        head_dim=fields.size(hf_config, names.head_dim, fields.MAX_HEAD_DIM),
        state_size=fields.size(hf_config, names.state_size, fields.MAX_HEAD_DIM),
        num_groups=fields.divisor(hf_config, names.num_groups, names.num_heads),
        conv_len=fields.conv_len(hf_config, names.conv_len),
        dtype=dtype,
    )
    return Mamba2Spec(
        config=config,
        activation=fields.activation(hf_config, "hidden_act"),
        conv_bias=bool(getattr(hf_config, names.conv_bias)),
        projection_bias=bool(getattr(hf_config, names.projection_bias)),
        time_step_limits=(limits[0], limits[1]),
    )


def mamba2_sources(layer: str) -> Sources:
    parts = ("", ".in_proj", ".conv1d", ".norm", ".out_proj")
    return {f"blocks.mamba{part}": [Source(layer + part)] for part in parts}


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    return ModelConfig(
        vocab_size=fields.size(hf_config, "vocab_size"),
        hidden_size=fields.size(hf_config, "hidden_size"),
        max_positions=None,
        dtype=dtype,
        layers=(mamba2_spec(hf_config, dtype, Mamba2Fields()),) * fields.num_layers(hf_config),
        activation=fields.activation(hf_config, "hidden_act"),
        norm_eps=fields.number(hf_config, "layer_norm_epsilon"),
        tied_embeddings=hf_config.tie_word_embeddings,
        float32_residual=hf_config.residual_in_fp32,
    )


def sources(config: ModelConfig) -> Sources:
    return {
        "embedding": [Source("embeddings")],
        "blocks.mixer_norm": [Source("layers.{layer}.norm")],
        **mamba2_sources("layers.{layer}.mixer"),
        "norm": [Source("norm_f")],
        "head": [Source("lm_head")],
    }


FAMILY = Family(
    architecture="Mamba2ForCausalLM",
    model_type="mamba2",
    configure=configure,
    sources=sources,
    prefixes=("backbone.",),
    older_names=(("backbone.embedding.weight", "backbone.embeddings.weight"),),
)
