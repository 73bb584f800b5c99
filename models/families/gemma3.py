"""Gemma 3's text model, alone or inside a multimodal checkpoint. Most of its layers have a sliding window."""

from collections.abc import Mapping
from typing import Any

from .. import fields
from ..config import ModelConfig
from ..family import Family, Source, Sources
from .llama import LAYER, llama_config, llama_sources


def text_part(raw_config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A multimodal Gemma 3's config as that of its text model. Any other config stays as it is."""
    if raw_config.get("model_type") != "gemma3" or not isinstance(text := raw_config.get("text_config"), dict):
        return raw_config
    shared = ("dtype", "torch_dtype", "eos_token_id", "quantization_config", "tie_word_embeddings")
    outer = {name: raw_config[name] for name in shared if raw_config.get(name) is not None}
    return text | outer | {"architectures": [FAMILY.architecture], "model_type": FAMILY.model_type}


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    fields.refuse(hf_config, "attn_logit_softcapping", "a cap on attention scores")
    fields.refuse(hf_config, "use_bidirectional_attention", "attention that isn't causal")
    is_capped = hf_config.final_logit_softcapping is not None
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
        logit_cap=fields.number(hf_config, "final_logit_softcapping") if is_capped else None,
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
    prefixes=("model.", "language_model.model.", "model.language_model.", "language_model."),
    overflows_float16=True,
)
