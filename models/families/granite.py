"""Granite 4.0-H: Mamba-2 layers with a few of attention between them. Each has an MLP, and perhaps experts too."""

from typing import Any

from ...attention import AttentionConfig
from ..config import ModelConfig
from ..family import Family, Source, Sources
from ..layers.moe import MoESpec
from ..layers.routers import SoftmaxRouterSpec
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
    if (positions := hf_config.position_embedding_type) not in ("rope", "nope", None):
        raise ValueError(f"config.json has position_embedding_type={positions!r}; 'rope' and 'nope' are supported")
    rope = hf_config.rope_parameters if positions == "rope" else None
    attention, length = rotary_attention(hf_config, dtype, rope, fields.number(hf_config, "attention_multiplier"))
    # Versions of transformers differ in these names.
    kinds: dict[str, AttentionConfig | MixerSpec] = {FULL: attention, "attention": attention}
    kinds |= dict.fromkeys(("linear_attention", "mamba"), mamba2_spec(hf_config, dtype, _MAMBA_FIELDS))
    types = fields.layer_types(hf_config, tuple(kinds), "mamba")
    return ModelConfig(
        vocab_size=fields.size(hf_config, "vocab_size"),
        hidden_size=fields.size(hf_config, "hidden_size"),
        max_positions=length,
        dtype=dtype,
        layers=tuple(kinds[name] for name in types),
        feed_forwards=(_moe(hf_config),) * len(types) if hf_config.num_local_experts else None,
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


def _moe(hf_config: Any) -> MoESpec:
    router = SoftmaxRouterSpec(**fields.expert_counts(hf_config, "num_local_experts"))
    experts = fields.gated_experts(hf_config, router.num_experts, "intermediate_size")
    return MoESpec(router=router, experts=experts, shared=fields.mlp_of(hf_config, "shared_intermediate_size"))


def sources(config: ModelConfig) -> Sources:
    return {
        **llama_sources(config),
        **mamba2_sources(f"{LAYER}.mamba"),
        "blocks.mlp.up": [Source(f"{LAYER}.shared_mlp.input_linear")],
        "blocks.mlp.down": [Source(f"{LAYER}.shared_mlp.output_linear")],
        "blocks.moe.shared.up": [Source(f"{LAYER}.shared_mlp.input_linear")],
        "blocks.moe.shared.down": [Source(f"{LAYER}.shared_mlp.output_linear")],
        "blocks.moe.router": [Source(f"{LAYER}.block_sparse_moe.router")],
        "blocks.moe.experts": [Source(f"{LAYER}.block_sparse_moe.experts")],
    }


FAMILY = Family(
    architecture="GraniteMoeHybridForCausalLM",
    model_type="granitemoehybrid",
    configure=configure,
    sources=sources,
    older_names=(
        ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
        ("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
    ),
)
