"""Granite 4.0-H without experts: Mamba-2 layers with a few of attention between them, each followed by an MLP."""

from typing import Any

from ...attention import AttentionConfig
from ..config import ModelConfig
from ..family import Family, Source, Sources
from ..layers.spec import MixerSpec
from . import fields
from .llama import FULL, LAYER, llama_sources, rotary_attention
from .mamba2 import Mamba2Fields, mamba2_sources, mamba2_spec

_MAMBA_FIELDS = Mamba2Fields(
    num_heads="mamba_n_heads",
    head_dim="mamba_d_head",
    state_size="mamba_d_state",
    num_groups="mamba_n_groups",
    conv_len="mamba_d_conv",
    conv_bias="mamba_conv_bias",
    projection_bias="mamba_proj_bias",
)


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    fields.refuse(hf_config, "num_local_experts", "a mixture of experts")
    if (positions := hf_config.position_embedding_type) not in ("rope", "nope", None):
        raise ValueError(f"config.json has position_embedding_type={positions!r}; 'rope' and 'nope' are supported")
    rope = hf_config.rope_parameters if positions == "rope" else None
    attention, length = rotary_attention(hf_config, dtype, rope, fields.number(hf_config, "attention_multiplier"))
    # Versions of transformers differ in these names.
    kinds: dict[str, AttentionConfig | MixerSpec] = {FULL: attention, "attention": attention}
    kinds |= dict.fromkeys(("linear_attention", "mamba"), mamba2_spec(hf_config, dtype, _MAMBA_FIELDS))
    return ModelConfig(
        vocab_size=fields.size(hf_config, "vocab_size"),
        hidden_size=fields.size(hf_config, "hidden_size"),
        max_positions=length,
        dtype=dtype,
        layers=tuple(kinds[name] for name in fields.layer_types(hf_config, tuple(kinds), "mamba")),
        intermediate_size=fields.size(hf_config, "shared_intermediate_size"),
        activation=fields.activation(hf_config, "hidden_act"),
        norm_eps=fields.number(hf_config, "rms_norm_eps"),
        qkv_bias=hf_config.attention_bias,
        out_bias=hf_config.attention_bias,
        tied_embeddings=hf_config.tie_word_embeddings,
        embedding_scale=fields.number(hf_config, "embedding_multiplier"),
        residual_scale=fields.number(hf_config, "residual_multiplier"),
        logit_scale=1 / fields.number(hf_config, "logits_scaling"),
    )


def sources(config: ModelConfig) -> Sources:
    return {
        **llama_sources(config),
        **mamba2_sources(f"{LAYER}.mamba"),
        "blocks.mlp.up": [Source(f"{LAYER}.shared_mlp.input_linear")],
        "blocks.mlp.down": [Source(f"{LAYER}.shared_mlp.output_linear")],
    }


FAMILY = Family(
    architecture="GraniteMoeHybridForCausalLM", model_type="granitemoehybrid", configure=configure, sources=sources
)
