"""Phi-3, Phi-3.5 and Phi-4: Llama's decoder, stored with its projections already fused."""

from typing import Any

from ..config import ModelConfig
from ..family import Family, Source, Sources
from .llama import LAYER, llama_config, llama_sources


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    hf_config.layer_types = None  # transformers gives every layer the window, whatever this says
    return llama_config(hf_config, dtype, partial_rotary=True)


def sources(config: ModelConfig) -> Sources:
    return {
        **llama_sources(config),
        "blocks.attention.qkv": [Source(f"{LAYER}.self_attn.qkv_proj")],
        "blocks.mlp.up": [Source(f"{LAYER}.mlp.gate_up_proj")],
    }


FAMILY = Family(architecture="Phi3ForCausalLM", model_type="phi3", configure=configure, sources=sources)
