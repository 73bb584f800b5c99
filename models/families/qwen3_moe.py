"""Qwen3 with experts. Qwen3-Next and Qwen3.5 have the same experts, beside a shared one."""

import dataclasses
from typing import Any

from ..config import ModelConfig
from ..family import Family, RawConfig, Source, Sources
from ..hf_config import merge_overrides
from ..layers.moe import MoESpec
from ..layers.routers import SoftmaxRouterSpec
from ..layers.spec import FeedForwardSpec
from . import fields
from .llama import LAYER, configure_qwen3, llama_sources, shared_mlp_sources


def qwen_moe(hf_config: Any, *, renormalises: bool, has_shared: bool) -> MoESpec:
    router = SoftmaxRouterSpec(**fields.expert_counts(hf_config, "num_experts"), renormalises=renormalises)
    experts = fields.gated_experts(hf_config, router.num_experts, "moe_intermediate_size")
    shared = fields.mlp_of(hf_config, "shared_expert_intermediate_size") if has_shared else None
    return MoESpec(router=router, experts=experts, shared=shared, has_shared_gate=has_shared)


def sparse_feed_forwards(hf_config: Any, *, has_shared: bool) -> tuple[FeedForwardSpec, ...]:
    """Returns each layer's feed-forward part. The config may leave some layers dense."""
    dense = fields.mlp_of(hf_config, "intermediate_size")
    num_layers = fields.num_layers(hf_config)
    if hf_config.num_experts == 0:
        return (dense,) * num_layers
    sparse = qwen_moe(hf_config, renormalises=bool(hf_config.norm_topk_prob), has_shared=has_shared)
    step = fields.size(hf_config, "decoder_sparse_step")
    dense_layers = hf_config.mlp_only_layers or ()
    return tuple(dense if layer in dense_layers or (layer + 1) % step else sparse for layer in range(num_layers))


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    hf_config.layer_types = None  # transformers gives every layer the window, whatever this says
    feed_forwards = sparse_feed_forwards(hf_config, has_shared=False)
    return dataclasses.replace(configure_qwen3(hf_config, dtype), feed_forwards=feed_forwards)


def merge_moe_overrides(raw_config: RawConfig, overrides: RawConfig) -> dict[str, Any]:
    """Applies `hf_overrides`. Published configs say `num_experts`, and transformers saves `num_local_experts`."""
    spellings = {"num_experts", "num_local_experts"}
    if spellings & overrides.keys():
        raw_config = {name: value for name, value in raw_config.items() if name not in spellings}
    return merge_overrides(raw_config, overrides)


def sources(config: ModelConfig) -> Sources:
    return {
        **llama_sources(config),
        **shared_mlp_sources(f"{LAYER}.mlp.shared_expert"),
        "blocks.moe.shared_gate": [Source(f"{LAYER}.mlp.shared_expert_gate")],
        "blocks.moe.router": [Source(f"{LAYER}.mlp.gate")],
        "blocks.moe.experts": [Source(f"{LAYER}.mlp.experts")],
    }


FAMILY = Family(
    architecture="Qwen3MoeForCausalLM",
    model_type="qwen3_moe",
    configure=configure,
    sources=sources,
    merge_overrides=merge_moe_overrides,
    older_fields=("num_experts",),
)
