"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from typing import Any

from .config import ModelConfig, decoder_config
from .family import Family, Source, Sources

LAYER = "model.layers.{layer}"


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    # Other engines follow it and transformers' Llama doesn't, so nothing says how such a checkpoint was trained.
    if (part := hf_config.rope_parameters.get("partial_rotary_factor")) not in (None, 1):
        raise ValueError(f"config.json has partial_rotary_factor={part!r}; Llama rotates whole heads")
    return decoder_config(hf_config, dtype, attention_bias=hf_config.attention_bias, mlp_bias=hf_config.mlp_bias)


def sources(config: ModelConfig) -> Sources:
    query_rows, kv_rows = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    return {
        "embedding": [Source("model.embed_tokens")],
        "blocks.attention_norm": [Source(f"{LAYER}.input_layernorm")],
        "blocks.qkv": [
            Source(f"{LAYER}.self_attn.q_proj", query_rows),
            Source(f"{LAYER}.self_attn.k_proj", kv_rows),
            Source(f"{LAYER}.self_attn.v_proj", kv_rows),
        ],
        "blocks.out": [Source(f"{LAYER}.self_attn.o_proj")],
        "blocks.mlp_norm": [Source(f"{LAYER}.post_attention_layernorm")],
        "blocks.mlp.gate_up": [
            Source(f"{LAYER}.mlp.gate_proj", config.intermediate_size),
            Source(f"{LAYER}.mlp.up_proj", config.intermediate_size),
        ],
        "blocks.mlp.down": [Source(f"{LAYER}.mlp.down_proj")],
        "norm": [Source("model.norm")],
        "head": [Source("lm_head")],
    }


FAMILY = Family("LlamaForCausalLM", "llama", configure, sources)
