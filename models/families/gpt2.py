"""GPT-2: learned positions, LayerNorm, an MLP without a gate, and matrices stored as [in, out]."""

import dataclasses
from typing import Any

from ..config import ModelConfig
from ..family import Family, Source, Sources
from . import fields


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    fields.refuse(hf_config, "add_cross_attention", "cross-attention")
    fields.refuse(hf_config, "scale_attn_by_inverse_layer_idx", "a scale that differs by layer")
    size = fields.size(hf_config, "n_embd")
    layer = fields.multi_head_attention(hf_config, "n_head", "n_embd", dtype)
    layer = dataclasses.replace(layer, scale=None if hf_config.scale_attn_weights else 1.0)
    return ModelConfig(
        vocab_size=fields.size(hf_config, "vocab_size"),
        hidden_size=size,
        max_positions=fields.size(hf_config, "n_positions"),
        dtype=dtype,
        layers=(layer,) * fields.size(hf_config, "n_layer", fields.MAX_LAYERS),
        intermediate_size=4 * size if hf_config.n_inner is None else fields.size(hf_config, "n_inner"),
        activation=fields.activation(hf_config, "activation_function"),
        norm_eps=fields.number(hf_config, "layer_norm_epsilon"),
        tied_embeddings=hf_config.tie_word_embeddings,
        **fields.ORIGINAL_TRANSFORMER,
    )


def sources(config: ModelConfig) -> Sources:
    return {
        "embedding": [Source("wte")],
        "positions": [Source("wpe")],
        "blocks.mixer_norm": [Source("h.{layer}.ln_1")],
        "blocks.attention.qkv": [Source("h.{layer}.attn.c_attn", transposed=True)],
        "blocks.attention.out": [Source("h.{layer}.attn.c_proj", transposed=True)],
        "blocks.mlp_norm": [Source("h.{layer}.ln_2")],
        "blocks.mlp.up": [Source("h.{layer}.mlp.c_fc", transposed=True)],
        "blocks.mlp.down": [Source("h.{layer}.mlp.c_proj", transposed=True)],
        "norm": [Source("ln_f")],
        "head": [Source("lm_head")],
    }


FAMILY = Family(
    architecture="GPT2LMHeadModel", model_type="gpt2", configure=configure, sources=sources, prefixes=("transformer.",)
)
