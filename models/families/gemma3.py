"""Gemma 3's text model, alone or inside a multimodal checkpoint. Most of its layers have a sliding window."""

from typing import Any

from ..config import ModelConfig
from ..family import TEXT_PREFIXES, Family, RawConfig, Source, Sources, text_config_of
from ..hf_config import ROPE_FIELDS, given_rope, merge_overrides, rope_dictionary, without_rope
from . import fields
from .llama import FULL, LAYER, SLIDING, llama_config, llama_sources

_LOCAL_THETA = "rope_local_base_freq"  # the sliding layers' `rope_theta`, in transformers 4


def merge_gemma_overrides(raw_config: RawConfig, overrides: RawConfig) -> dict[str, Any]:
    if overrides.keys() & {*ROPE_FIELDS, _LOCAL_THETA}:
        return merge_overrides(_with_one_rope(raw_config), _with_one_rope(overrides))
    return merge_overrides(raw_config, overrides)


def _with_one_rope(raw_config: RawConfig) -> RawConfig:
    """Respells transformers 5's RoPE for each type of layer as the full layers' RoPE and the sliding ones' theta."""
    rope = given_rope(raw_config)
    if not rope.keys() & {FULL, SLIDING}:
        return raw_config
    local = rope_dictionary(rope.get(SLIDING) or {})
    if local.get("rope_type", "default") != "default":
        raise ValueError("hf_overrides can't change RoPE where sliding layers scale it; edit config.json")
    flat = without_rope(raw_config)
    if "rope_theta" in local:
        flat[_LOCAL_THETA] = local["rope_theta"]
    if FULL in rope:
        full = dict(rope_dictionary(rope[FULL] or {}))
        if "rope_theta" in full:
            flat["rope_theta"] = full.pop("rope_theta")
        flat["rope_scaling"] = full or None
    return flat


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    fields.refuse(hf_config, "attn_logit_softcapping", "a cap on attention scores")
    fields.refuse(hf_config, "use_bidirectional_attention", "attention that isn't causal")
    return llama_config(
        hf_config,
        dtype,
        attention_scale=fields.number(hf_config, "query_pre_attn_scalar") ** -0.5,
        activation=fields.activation(hf_config, "hidden_activation"),
        max_positions=fields.size(hf_config, "max_position_embeddings", fields.MAX_POSITIONS),  # already stretched
        norm="rms_plus_one",
        qk_norm=True,
        output_norms=True,
        qkv_bias=hf_config.attention_bias,
        out_bias=hf_config.attention_bias,
        embedding_scale=fields.size(hf_config, "hidden_size") ** 0.5,
        logit_cap=fields.optional_number(hf_config, "final_logit_softcapping"),
    )


def sources(config: ModelConfig) -> Sources:
    return {
        **llama_sources(config),
        "blocks.mixer_output_norm": [Source(f"{LAYER}.post_attention_layernorm")],
        "blocks.mlp_norm": [Source(f"{LAYER}.pre_feedforward_layernorm")],
        "blocks.mlp_output_norm": [Source(f"{LAYER}.post_feedforward_layernorm")],
    }


FAMILY = Family(
    architecture="Gemma3ForCausalLM",
    model_type="gemma3_text",
    configure=configure,
    sources=sources,
    prefixes=TEXT_PREFIXES,
    overflows_float16=True,
    text_config=text_config_of("gemma3", "Gemma3ForCausalLM"),
    merge_overrides=merge_gemma_overrides,
    older_fields=(_LOCAL_THETA, "sliding_window_pattern"),
)
