"""Qwen2 and Qwen2.5, which add biases to Llama's queries, keys and values; and Qwen3, which normalises heads."""

from typing import Any

from ..config import ModelConfig
from ..family import Family
from .llama import llama_config, llama_sources


def configure_qwen2(hf_config: Any, dtype: str) -> ModelConfig:
    return llama_config(hf_config, dtype, qkv_bias=True)


def configure_qwen3(hf_config: Any, dtype: str) -> ModelConfig:
    bias = hf_config.attention_bias
    return llama_config(hf_config, dtype, qk_norm=True, qkv_bias=bias, out_bias=bias)


QWEN2 = Family(architecture="Qwen2ForCausalLM", model_type="qwen2", configure=configure_qwen2, sources=llama_sources)
QWEN3 = Family(architecture="Qwen3ForCausalLM", model_type="qwen3", configure=configure_qwen3, sources=llama_sources)
