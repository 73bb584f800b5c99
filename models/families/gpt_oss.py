"""gpt-oss: attention with sinks, in turn over a window and over everything, and experts with biases."""

import dataclasses
from typing import Any

from ...attention import AttentionConfig
from ..config import ModelConfig
from ..family import Family, Source, Sources
from ..layers.activations import ClampedSwiGLU
from ..layers.moe import ExpertsSpec, MoESpec
from ..layers.routers import SoftmaxRouterSpec
from . import fields
from .llama import LAYER, llama_config, llama_sources


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    router = SoftmaxRouterSpec(**fields.expert_counts(hf_config, "num_local_experts"), bias=True)
    activation = ClampedSwiGLU(  # early versions of transformers have no fields for these
        alpha=fields.positive_number("swiglu_alpha", getattr(hf_config, "swiglu_alpha", 1.702)),
        limit=fields.positive_number("swiglu_limit", getattr(hf_config, "swiglu_limit", 7.0)),
    )
    experts = ExpertsSpec(
        num_experts=router.num_experts,
        intermediate_size=fields.size(hf_config, "intermediate_size"),
        activation=activation,
        bias=True,
    )
    bias = hf_config.attention_bias
    config = llama_config(hf_config, dtype, norm="rms_float32", qkv_bias=bias, out_bias=bias)
    layers = [dataclasses.replace(one, has_sinks=True) for one in config.layers if isinstance(one, AttentionConfig)]
    feed_forwards = (MoESpec(router=router, experts=experts),) * len(layers)
    return dataclasses.replace(config, layers=tuple(layers), feed_forwards=feed_forwards)


def sources(config: ModelConfig) -> Sources:
    return {
        **llama_sources(config),
        "blocks.attention": [Source(f"{LAYER}.self_attn")],
        "blocks.moe.router": [Source(f"{LAYER}.mlp.router")],
        "blocks.moe.experts": [Source(f"{LAYER}.mlp.experts")],
    }


FAMILY = Family(
    architecture="GptOssForCausalLM",
    model_type="gpt_oss",
    configure=configure,
    sources=sources,
    overflows_float16=True,
    interleaves_experts=True,
)
