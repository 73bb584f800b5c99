"""Whisper: an encoder for 30 seconds of audio, and a decoder like GPT-2's that also attends to it."""

import dataclasses
from typing import Any

from ..config import ModelConfig
from ..family import Family, Source, Sources
from . import fields

_NORM_EPS = 1e-5
_MAX_MEL_BINS = 1 << 10
_MAX_ENCODER_LEN = 1 << 15


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    fields.refuse_disputed(hf_config, logit_scale=(1,))

    def transformer(side: str, is_causal: bool, **others: Any) -> ModelConfig:
        layer = fields.multi_head_attention(hf_config, f"{side}_attention_heads", "d_model", dtype)
        layer = dataclasses.replace(layer, is_causal=is_causal)
        return ModelConfig(
            hidden_size=fields.size(hf_config, "d_model"),
            dtype=dtype,
            layers=(layer,) * fields.size(hf_config, f"{side}_layers", fields.MAX_LAYERS),
            generates=is_causal,
            intermediate_size=fields.size(hf_config, f"{side}_ffn_dim"),
            activation=fields.activation(hf_config, "activation_function"),
            norm_eps=_NORM_EPS,
            **fields.ORIGINAL_TRANSFORMER,
            **others,
        )

    encoder = transformer(
        "encoder",
        is_causal=False,
        vocab_size=0,
        max_positions=fields.size(hf_config, "max_source_positions", _MAX_ENCODER_LEN),
        num_mel_bins=fields.size(hf_config, "num_mel_bins", _MAX_MEL_BINS),
    )
    return transformer(
        "decoder",
        is_causal=True,
        vocab_size=fields.size(hf_config, "vocab_size"),
        max_positions=fields.size(hf_config, "max_target_positions"),
        tied_embeddings=hf_config.tie_word_embeddings,
        encoder=encoder,
    )


def sources(config: ModelConfig) -> Sources:
    cross = "decoder.layers.{layer}.encoder_attn"
    return {
        **_transformer_sources("encoder.", "encoder"),
        **_transformer_sources("", "decoder"),
        "embedding": [Source("decoder.embed_tokens")],
        "blocks.cross_norm": [Source(f"{cross}_layer_norm")],
        "blocks.cross_attention.q": [Source(f"{cross}.q_proj")],
        "blocks.cross_attention.kv": _keys_and_values(cross),
        "blocks.cross_attention.out": [Source(f"{cross}.out_proj")],
        "head": [Source("proj_out")],
    }


def _transformer_sources(ours: str, theirs: str) -> Sources:
    layer = theirs + ".layers.{layer}"
    return {
        f"{ours}positions": [Source(f"{theirs}.embed_positions")],
        f"{ours}blocks.mixer_norm": [Source(f"{layer}.self_attn_layer_norm")],
        f"{ours}blocks.attention.qkv": [Source(f"{layer}.self_attn.q_proj"), *_keys_and_values(f"{layer}.self_attn")],
        f"{ours}blocks.attention.out": [Source(f"{layer}.self_attn.out_proj")],
        f"{ours}blocks.mlp_norm": [Source(f"{layer}.final_layer_norm")],
        f"{ours}blocks.mlp.up": [Source(f"{layer}.fc1")],
        f"{ours}blocks.mlp.down": [Source(f"{layer}.fc2")],
        f"{ours}norm": [Source(f"{theirs}.layer_norm")],
    }


def _keys_and_values(attention: str) -> list[Source]:
    return [Source(f"{attention}.k_proj", has_bias=False), Source(f"{attention}.v_proj")]


FAMILY = Family(
    architecture="WhisperForConditionalGeneration", model_type="whisper", configure=configure, sources=sources
)
