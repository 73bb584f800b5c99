"""Mistral: Llama's decoder, in some versions with a sliding window."""

from ..family import Family
from .llama import llama_config, llama_sources

FAMILY = Family(architecture="MistralForCausalLM", model_type="mistral", configure=llama_config, sources=llama_sources)
