"""Gemma 4's text model. Its global layers have wider heads, and its last layers may read earlier ones' keys."""

import copy
import dataclasses
from typing import Any

from ..config import ModelConfig
from ..family import TEXT_PREFIXES, UNUSED_TENSORS, Family, RawConfig, Source, Sources, text_config_of
from ..hf_config import ROPE_FIELDS, merge_overrides, rope_dictionary
from ..layers.attention import AttentionSpec
from ..layers.mlp import MLPSpec
from ..layers.moe import NormedMoESpec
from ..layers.routers import ScaledRouterSpec
from ..layers.spec import FeedForwardSpec, PerLayerInputSpec
from . import fields, gemma3
from .llama import FULL, LAYER, SLIDING, rotary_attention, shared_mlp_sources

_GLOBAL_FIELDS = ("global_head_dim", "num_global_key_value_heads")


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    if hf_config.use_bidirectional_attention == "all":  # "vision" leaves text causal
        raise ValueError(
            "config.json has use_bidirectional_attention='all'; attention that isn't causal is not supported"
        )
    fields.refuse_disputed(hf_config, attn_logit_softcapping=())
    types = fields.layer_types(hf_config, (FULL, SLIDING), FULL)
    num_shared = hf_config.num_kv_shared_layers or 0
    own_types = types[: len(types) - num_shared]
    if not 0 <= num_shared < len(types) or set(own_types) != set(types):
        raise ValueError(
            f"config.json has num_kv_shared_layers={num_shared}; a type of layer has no keys left to share"
        )
    last_of_type = {name: layer for layer, name in enumerate(own_types)}

    layers: list[AttentionSpec] = []
    feed_forwards = []
    for layer, name in enumerate(types):
        is_shared = layer >= len(own_types)
        attention = _attention(hf_config, dtype, layer, name)
        if is_shared and attention != layers[last_of_type[name]]:
            raise ValueError(f"config.json gives layer {layer} other heads than the layer whose keys it reads")
        layers.append(dataclasses.replace(attention, kv_source=last_of_type[name]) if is_shared else attention)
        feed_forwards.append(_feed_forward(hf_config, is_shared))

    hidden_size = fields.size(hf_config, "hidden_size")
    return ModelConfig(
        vocab_size=fields.size(hf_config, "vocab_size"),
        hidden_size=hidden_size,
        max_positions=fields.size(hf_config, "max_position_embeddings", fields.MAX_POSITIONS),
        dtype=dtype,
        layers=tuple(layers),
        feed_forwards=tuple(feed_forwards),
        norm="rms_float32",
        norm_eps=fields.number(hf_config, "rms_norm_eps"),
        output_norms=True,
        tied_embeddings=hf_config.tie_word_embeddings,
        embedding_scale=hidden_size**0.5,
        logit_cap=fields.optional_number(hf_config, "final_logit_softcapping"),
        per_layer_inputs=_per_layer_inputs(hf_config),
        layer_scalars=True,
    )


def _attention(hf_config: Any, dtype: str, layer: int, layer_type: str) -> AttentionSpec:
    own = _layer_config(hf_config, layer, layer_type)
    if not isinstance(rope := hf_config.rope_parameters.get(layer_type), dict):
        raise ValueError(f"config.json has no rope_parameters for {layer_type}")
    config, length = rotary_attention(own, dtype, rope, scale=1.0, partial_rotary=rope["rope_type"] == "proportional")
    if layer_type == SLIDING and fields.size(hf_config, "sliding_window", 1 << 62) < length:
        config = dataclasses.replace(config, sliding_window=hf_config.sliding_window)
    return AttentionSpec(
        config=config,
        qk_norm=True,
        qkv_bias=hf_config.attention_bias,
        out_bias=hf_config.attention_bias,
        v_norm=True,
        keys_are_values=bool(hf_config.attention_k_eq_v) and layer_type == FULL,
    )


def _layer_config(hf_config: Any, layer: int, layer_type: str) -> Any:
    """Returns a config with this layer's heads. Versions of transformers keep global layers' heads differently."""
    if not hasattr(hf_config, "global_head_dim"):
        return hf_config.per_layer_config[layer]
    own = copy.copy(hf_config)
    if layer_type == FULL:
        own.head_dim = hf_config.global_head_dim or hf_config.head_dim
        if hf_config.attention_k_eq_v and hf_config.num_global_key_value_heads is not None:
            own.num_key_value_heads = hf_config.num_global_key_value_heads
    return own


def _feed_forward(hf_config: Any, shares_keys: bool) -> FeedForwardSpec:
    size = fields.size(hf_config, "intermediate_size")
    if shares_keys and hf_config.use_double_wide_mlp:
        size *= 2
    mlp = MLPSpec(intermediate_size=size, activation=fields.activation(hf_config, "hidden_activation"))
    if not getattr(hf_config, "enable_moe_block", False):
        return mlp
    router = ScaledRouterSpec(**fields.expert_counts(hf_config, "num_experts", "top_k_experts"))
    experts = fields.gated_experts(hf_config, router.num_experts, "moe_intermediate_size", "hidden_activation")
    return NormedMoESpec(router=router, experts=experts, shared=mlp)


def _per_layer_inputs(hf_config: Any) -> PerLayerInputSpec | None:
    if not getattr(hf_config, "hidden_size_per_layer_input", 0):
        return None
    return PerLayerInputSpec(
        vocab_size=fields.size(hf_config, "vocab_size_per_layer_input"),
        size=fields.size(hf_config, "hidden_size_per_layer_input"),
        activation=fields.activation(hf_config, "hidden_activation"),
    )


def merge_gemma4_overrides(raw_config: RawConfig, overrides: RawConfig) -> dict[str, Any]:
    """Applies `hf_overrides`. Each type of layer keeps its own RoPE unless an override names that type."""
    ropes = rope_dictionary(overrides.get("rope_parameters") or {})
    if (overrides.keys() & set(ROPE_FIELDS)) - {"rope_parameters"} or ropes.keys() - {FULL, SLIDING}:
        raise ValueError(f'hf_overrides must change Gemma 4\'s RoPE as {{"rope_parameters": {{"{FULL}": {{...}}}}}}')
    if raw_config.get("per_layer_config") and (names := overrides.keys() & set(_GLOBAL_FIELDS)):
        raise ValueError(f"hf_overrides has {min(names)!r}, which this config keeps in its per_layer_config")
    merged = merge_overrides(
        raw_config, {name: value for name, value in overrides.items() if name != "rope_parameters"}
    )
    if ropes:
        merged["rope_parameters"] = {**(raw_config.get("rope_parameters") or {}), **ropes}
    return merged


def sources(config: ModelConfig) -> Sources:
    return {
        **gemma3.sources(config),
        **shared_mlp_sources(f"{LAYER}.mlp"),
        "blocks": [Source(LAYER)],
        "blocks.attention.q": [Source(f"{LAYER}.self_attn.q_proj")],
        "blocks.attention.qk": [Source(f"{LAYER}.self_attn.{name}_proj") for name in "qk"],
        "blocks.moe.router": [Source(f"{LAYER}.router")],
        "blocks.moe.router.proj": [Source(f"{LAYER}.router.proj")],
        "blocks.moe.experts": [Source(f"{LAYER}.experts")],
        "blocks.moe.experts_norm": [Source(f"{LAYER}.pre_feedforward_layernorm_2")],
        "blocks.moe.experts_output_norm": [Source(f"{LAYER}.post_feedforward_layernorm_2")],
        "blocks.moe.shared_norm": [Source(f"{LAYER}.pre_feedforward_layernorm")],
        "blocks.moe.shared_output_norm": [Source(f"{LAYER}.post_feedforward_layernorm_1")],
        "blocks.own_input.gate": [Source(f"{LAYER}.per_layer_input_gate")],
        "blocks.own_input.projection": [Source(f"{LAYER}.per_layer_projection")],
        "blocks.own_input.norm": [Source(f"{LAYER}.post_per_layer_input_norm")],
        "per_layer_embedding.table": [Source("embed_tokens_per_layer")],
        "per_layer_embedding.projection": [Source("per_layer_model_projection")],
        "per_layer_embedding.norm": [Source("per_layer_projection_norm")],
    }


FAMILY = Family(
    architecture="Gemma4ForCausalLM",
    model_type="gemma4_text",
    configure=configure,
    sources=sources,
    prefixes=TEXT_PREFIXES,
    text_config=text_config_of("gemma4", "Gemma4ForCausalLM"),
    merge_overrides=merge_gemma4_overrides,
    older_fields=_GLOBAL_FIELDS,
    # Published checkpoints also hold projections for the layers that read another's keys.
    unused_tensors=rf"{UNUSED_TENSORS}|(^|\.)(audio_tower|embed_audio|embed_vision|vision_embedder)\.|\.self_attn\.[kv]_(proj|norm)\.",
    fields_by_layer=("head_dim", "num_key_value_heads"),
)
# The unified model has neither experts nor per-layer inputs.
UNIFIED = dataclasses.replace(
    FAMILY,
    architecture="Gemma4UnifiedForCausalLM",
    model_type="gemma4_unified_text",
    text_config=text_config_of("gemma4_unified", "Gemma4UnifiedForCausalLM"),
)
