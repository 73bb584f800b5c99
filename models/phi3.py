"""Phi-3, Phi-3.5 and Phi-4: Llama's decoder, stored with its projections already fused."""

from typing import Any

from . import llama
from .config import ModelConfig, decoder_config
from .family import Family, Source, Sources


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    return decoder_config(hf_config, dtype, sliding_window=hf_config.sliding_window)


def sources(config: ModelConfig) -> Sources:
    return {
        **llama.sources(config),
        "blocks.qkv": [Source(f"{llama.LAYER}.self_attn.qkv_proj")],
        "blocks.mlp.gate_up": [Source(f"{llama.LAYER}.mlp.gate_up_proj")],
    }


FAMILY = Family("Phi3ForCausalLM", "phi3", configure, sources)
