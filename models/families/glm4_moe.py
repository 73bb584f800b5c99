"""GLM-4.5: a few dense layers, and then experts beside a shared MLP. RoPE turns half of each head."""

from typing import Any

from ..config import ModelConfig
from ..family import Family, Source, Sources
from ..layers.mlp import MLPSpec
from ..layers.moe import MoESpec
from ..layers.routers import SigmoidRouterSpec
from . import fields
from .llama import LAYER, llama_config, llama_sources, shared_mlp_sources


def _router(hf_config: Any) -> SigmoidRouterSpec:
    num_groups = fields.divisor(hf_config, "n_group", "n_routed_experts")
    router = SigmoidRouterSpec(
        **fields.expert_counts(hf_config, "n_routed_experts"),
        num_groups=num_groups,
        top_groups=fields.size(hf_config, "topk_group", num_groups),
        renormalises=bool(hf_config.norm_topk_prob),
        scale=fields.number(hf_config, "routed_scaling_factor"),
    )
    group_size = router.num_experts // num_groups
    if group_size < 2 or router.top_groups * group_size < router.top_k:
        raise ValueError(f"config.json has n_group={num_groups} and topk_group={router.top_groups}; too few are left")
    return router


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    hf_config.sliding_window = None  # transformers ignores these
    hf_config.layer_types = None
    activation = fields.activation(hf_config, "hidden_act")
    router = _router(hf_config)
    experts = fields.gated_experts(hf_config, router.num_experts, "moe_intermediate_size")
    shared = None
    if hf_config.n_shared_experts:
        shared_size = fields.size(hf_config, "n_shared_experts") * experts.intermediate_size
        shared = MLPSpec(intermediate_size=shared_size, activation=activation)
    sparse = MoESpec(router=router, experts=experts, shared=shared)
    dense = fields.mlp_of(hf_config, "intermediate_size")
    layers = range(fields.num_layers(hf_config))
    return llama_config(
        hf_config,
        dtype,
        partial_rotary=True,
        feed_forwards=[dense if layer < hf_config.first_k_dense_replace else sparse for layer in layers],
        qk_norm=bool(hf_config.use_qk_norm),
        qkv_bias=hf_config.attention_bias,
    )


def sources(config: ModelConfig) -> Sources:
    return {
        **llama_sources(config),
        **shared_mlp_sources(f"{LAYER}.mlp.shared_experts"),
        "blocks.moe.router": [Source(f"{LAYER}.mlp.gate")],
        "blocks.moe.experts": [Source(f"{LAYER}.mlp.experts")],
    }


FAMILY = Family(
    architecture="Glm4MoeForCausalLM",
    model_type="glm4_moe",
    configure=configure,
    sources=sources,
    has_mtp_layers=True,
)
