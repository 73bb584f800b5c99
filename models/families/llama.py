"""Llama, and the families that differ from it in a few settings: Mistral, Phi-3, Qwen2 and Qwen3."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ...attention import AttentionConfig
from ..config import ModelConfig
from ..family import Family, Source, Sources
from . import fields
from .rope import build_rope

LAYER = "layers.{layer}"
FULL = "full_attention"
SLIDING = "sliding_attention"


def llama_config(
    hf_config: Any,
    dtype: str,
    *,
    attention_scale: float | None = None,
    partial_rotary: bool = False,
    **differences: Any,
) -> ModelConfig:
    """Reads the fields that Llama-like families share. `differences` are fields of `ModelConfig`."""
    if getattr(hf_config, "rope_parameters", None) is None:
        raise ValueError(f"llama_config needs a decoder's config with RoPE, and a {type(hf_config).__name__} has none")
    window = getattr(hf_config, "sliding_window", None)
    types = fields.layer_types(hf_config, (FULL, SLIDING), FULL if window is None else SLIDING)
    kinds = {}
    lengths = []
    for name in dict.fromkeys(types):
        parameters = hf_config.rope_parameters.get(name, hf_config.rope_parameters)
        kinds[name], length = rotary_attention(hf_config, dtype, parameters, attention_scale, partial_rotary)
        lengths.append(length)
    if SLIDING in kinds and fields.size(hf_config, "sliding_window", 1 << 62) < max(lengths):
        kinds[SLIDING] = dataclasses.replace(kinds[SLIDING], sliding_window=window)
    if "activation" not in differences:
        differences["activation"] = fields.activation(hf_config, "hidden_act")
    if "intermediate_size" not in differences:
        differences["intermediate_size"] = fields.size(hf_config, "intermediate_size")
    shared: dict[str, Any] = {
        "vocab_size": fields.size(hf_config, "vocab_size"),
        "hidden_size": fields.size(hf_config, "hidden_size"),
        "layers": tuple(kinds[name] for name in types),
        "norm_eps": fields.positive_number("rms_norm_eps", getattr(hf_config, "rms_norm_eps", ModelConfig.norm_eps)),
        "tied_embeddings": hf_config.tie_word_embeddings,
        "max_positions": max(lengths),
    }
    return ModelConfig(dtype=dtype, **shared | differences)


def rotary_attention(
    hf_config: Any, dtype: str, parameters: Mapping[str, Any] | None, scale: float | None, partial_rotary: bool = False
) -> tuple[AttentionConfig, int]:
    """Returns an attention layer and the longest context that it is meant for. With no `parameters` it has no RoPE."""
    heads = fields.size(hf_config, "num_attention_heads", fields.MAX_HEADS)
    kv_heads = heads
    if getattr(hf_config, "num_key_value_heads", None) is not None:
        kv_heads = fields.divisor(hf_config, "num_key_value_heads", "num_attention_heads")
    if (head_dim := getattr(hf_config, "head_dim", None)) is None:
        head_dim = fields.size(hf_config, "hidden_size") // heads
    head_dim = fields.checked_size("head_dim", head_dim, fields.MAX_HEAD_DIM)
    layer = AttentionConfig(num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim, dtype=dtype, scale=scale)
    length = fields.size(hf_config, "max_position_embeddings", fields.MAX_POSITIONS)
    if parameters is None:
        return layer, length
    # Other engines follow it and transformers doesn't, so nothing says how such a checkpoint was trained.
    if not partial_rotary and (part := parameters.get("partial_rotary_factor")) not in (None, 1):
        raise ValueError(
            f"config.json has partial_rotary_factor={part!r}; {hf_config.model_type} rotates whole heads, unless its "
            "family passes partial_rotary=True to llama_config"
        )
    rope, length = build_rope(parameters, head_dim, length)
    return dataclasses.replace(layer, rope=rope), length


def llama_sources(config: ModelConfig) -> Sources:
    return {
        "embedding": [Source("embed_tokens")],
        "blocks.mixer_norm": [Source(f"{LAYER}.input_layernorm")],
        "blocks.attention.qkv": [Source(f"{LAYER}.self_attn.{name}_proj") for name in "qkv"],
        "blocks.attention.q_norm": [Source(f"{LAYER}.self_attn.q_norm")],
        "blocks.attention.k_norm": [Source(f"{LAYER}.self_attn.k_norm")],
        "blocks.attention.out": [Source(f"{LAYER}.self_attn.o_proj")],
        "blocks.mlp_norm": [Source(f"{LAYER}.post_attention_layernorm")],
        "blocks.mlp.up": [Source(f"{LAYER}.mlp.{name}_proj") for name in ("gate", "up")],
        "blocks.mlp.down": [Source(f"{LAYER}.mlp.down_proj")],
        "head": [Source("lm_head")],
    }


def shared_mlp_sources(name: str) -> Sources:
    """Returns the sources of the MLP that stands beside a layer's experts, and has this name in the checkpoint."""
    return {
        "blocks.moe.shared.up": [Source(f"{name}.gate_proj"), Source(f"{name}.up_proj")],
        "blocks.moe.shared.down": [Source(f"{name}.down_proj")],
    }


def phi3_sources(config: ModelConfig) -> Sources:
    """Returns the sources of Phi-3, Phi-3.5 and Phi-4, which store their projections already fused."""
    return {
        **llama_sources(config),
        "blocks.attention.qkv": [Source(f"{LAYER}.self_attn.qkv_proj")],
        "blocks.mlp.up": [Source(f"{LAYER}.mlp.gate_up_proj")],
    }


def configure_llama(hf_config: Any, dtype: str) -> ModelConfig:
    fields.refuse_disputed(hf_config, logit_scale=(1,))
    hf_config.sliding_window = hf_config.layer_types = None  # some configs have them, and transformers ignores them
    bias = hf_config.attention_bias
    return llama_config(hf_config, dtype, qkv_bias=bias, out_bias=bias, mlp_bias=hf_config.mlp_bias)


def configure_mistral(hf_config: Any, dtype: str) -> ModelConfig:
    fields.refuse_disputed(hf_config, logit_scale=(1,), llama_4_scaling=(), ada_rms_norm_t_cond=(False,))
    return llama_config(hf_config, dtype)


def configure_phi3(hf_config: Any, dtype: str) -> ModelConfig:
    hf_config.layer_types = None  # transformers gives every layer the window, whatever this says
    return llama_config(hf_config, dtype, partial_rotary=True)


def configure_qwen2(hf_config: Any, dtype: str) -> ModelConfig:
    return llama_config(hf_config, dtype, qkv_bias=True)


def configure_qwen3(hf_config: Any, dtype: str) -> ModelConfig:
    bias = hf_config.attention_bias
    return llama_config(hf_config, dtype, qk_norm=True, qkv_bias=bias, out_bias=bias)


LLAMA = Family(
    architecture="LlamaForCausalLM",
    model_type="llama",
    configure=configure_llama,
    sources=llama_sources,
    # One field turns on all four biases of attention, and models that were converted from Qwen have only three.
    optional_biases=r"\.o_proj\.bias$",
)
MISTRAL = Family(
    architecture="MistralForCausalLM", model_type="mistral", configure=configure_mistral, sources=llama_sources
)
PHI3 = Family(architecture="Phi3ForCausalLM", model_type="phi3", configure=configure_phi3, sources=phi3_sources)
QWEN2 = Family(architecture="Qwen2ForCausalLM", model_type="qwen2", configure=configure_qwen2, sources=llama_sources)
QWEN3 = Family(architecture="Qwen3ForCausalLM", model_type="qwen3", configure=configure_qwen3, sources=llama_sources)
