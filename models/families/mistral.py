"""Mistral: Llama's decoder, in some versions with a sliding window."""

from typing import Any

from ..config import ModelConfig
from ..family import Family
from . import fields
from .llama import llama_config, llama_sources


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    fields.refuse_disputed(hf_config, logit_scale=(1,), llama_4_scaling=(), ada_rms_norm_t_cond=(False,))
    return llama_config(hf_config, dtype)


FAMILY = Family(architecture="MistralForCausalLM", model_type="mistral", configure=configure, sources=llama_sources)
