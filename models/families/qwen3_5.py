"""Qwen3-Next and Qwen3.5's text models: gated delta nets, with gated attention in every fourth layer."""

import dataclasses
from typing import Any

from ...attention.recurrent.gated_delta import GatedDeltaConfig
from ..config import ModelConfig
from ..family import TEXT_PREFIXES, UNUSED_TENSORS, Family, Source, Sources, text_config_of
from ..layers.attention import AttentionSpec
from ..layers.gated_delta import GatedDeltaSpec
from ..layers.spec import FeedForwardSpec, MixerSpec
from . import fields, qwen3_moe
from .llama import FULL, LAYER, rotary_attention
from .qwen3_moe import qwen_moe, sparse_feed_forwards

_LINEAR = "linear_attention"
_DELTA = f"{LAYER}.linear_attn"


def _configure(
    hf_config: Any, dtype: str, feed_forwards: tuple[FeedForwardSpec, ...], is_grouped_by_key_head: bool = False
) -> ModelConfig:
    fields.refuse_disputed(
        hf_config,
        output_gate_type=("silu", "swish"),
        linear_allow_neg_eigval=(False,),
        attn_output_gate=(True,),
        layer_scale=(False,),
    )
    attention, length = rotary_attention(hf_config, dtype, hf_config.rope_parameters, scale=None, partial_rotary=True)
    bias = hf_config.attention_bias
    delta = GatedDeltaConfig(
        num_key_heads=fields.divisor(hf_config, "linear_num_key_heads", "linear_num_value_heads"),
        num_value_heads=fields.size(hf_config, "linear_num_value_heads", fields.MAX_HEADS),
        key_dim=fields.size(hf_config, "linear_key_head_dim", fields.MAX_HEAD_DIM),
        value_dim=fields.size(hf_config, "linear_value_head_dim", fields.MAX_HEAD_DIM),
        conv_len=fields.conv_len(hf_config, "linear_conv_kernel_dim"),
        dtype=dtype,
    )
    activation = fields.activation(hf_config, "hidden_act")
    kinds: dict[str, MixerSpec] = {
        FULL: AttentionSpec(config=attention, qk_norm=True, qkv_bias=bias, out_bias=bias, has_output_gate=True),
        _LINEAR: GatedDeltaSpec(config=delta, activation=activation, is_grouped_by_key_head=is_grouped_by_key_head),
    }
    return ModelConfig(
        vocab_size=fields.size(hf_config, "vocab_size"),
        hidden_size=fields.size(hf_config, "hidden_size"),
        max_positions=length,
        dtype=dtype,
        layers=tuple(kinds[name] for name in fields.layer_types(hf_config, tuple(kinds), _LINEAR)),
        feed_forwards=feed_forwards,
        norm="rms_plus_one",
        norm_eps=fields.number(hf_config, "rms_norm_eps"),
        tied_embeddings=hf_config.tie_word_embeddings,
    )


def configure_next(hf_config: Any, dtype: str) -> ModelConfig:
    return _configure(hf_config, dtype, sparse_feed_forwards(hf_config, has_shared=True), is_grouped_by_key_head=True)


def configure_dense(hf_config: Any, dtype: str) -> ModelConfig:
    return _configure(hf_config, dtype, (fields.mlp_of(hf_config, "intermediate_size"),) * fields.num_layers(hf_config))


def configure_moe(hf_config: Any, dtype: str) -> ModelConfig:
    sparse = qwen_moe(hf_config, renormalises=True, has_shared=True)
    return _configure(hf_config, dtype, (sparse,) * fields.num_layers(hf_config))


def sources(config: ModelConfig) -> Sources:
    parts = ("", ".conv1d", ".norm", ".out_proj")
    return {
        **qwen3_moe.sources(config),
        **{f"blocks.delta{part}": [Source(_DELTA + part)] for part in parts},
        "blocks.delta.in_proj": _projection_sources(config),
    }


def _projection_sources(config: ModelConfig) -> list[Source]:
    spec = next((layer for layer in config.layers if isinstance(layer, GatedDeltaSpec)), None)
    if spec is None or spec.is_grouped_by_key_head:
        return [Source(f"{_DELTA}.in_proj_qkvz"), Source(f"{_DELTA}.in_proj_ba")]
    heads = spec.config.num_value_heads
    rows = {"qkv": spec.config.conv_channels, "z": heads * spec.config.value_dim, "b": heads, "a": heads}
    return [Source(f"{_DELTA}.in_proj_{name}", count) for name, count in rows.items()]


NEXT = Family(
    architecture="Qwen3NextForCausalLM",
    model_type="qwen3_next",
    configure=configure_next,
    sources=sources,
    older_fields=("full_attention_interval",),
    unused_tensors=rf"{UNUSED_TENSORS}|(^|\.)(mtp|visual)\.",
)
DENSE = dataclasses.replace(
    NEXT,
    architecture="Qwen3_5ForCausalLM",
    model_type="qwen3_5_text",
    configure=configure_dense,
    prefixes=TEXT_PREFIXES,
    text_config=text_config_of("qwen3_5", "Qwen3_5ForCausalLM"),
)
MOE = dataclasses.replace(
    DENSE,
    architecture="Qwen3_5MoeForCausalLM",
    model_type="qwen3_5_moe_text",
    configure=configure_moe,
    text_config=text_config_of("qwen3_5_moe", "Qwen3_5MoeForCausalLM"),
)
