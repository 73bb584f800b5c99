"""Flax NNX models, their configs, and loading them from checkpoints. docs/models.md shows how to add one."""

from .config import ModelConfig
from .context import Context
from .families.llama import llama_config, llama_sources
from .family import Family, Source
from .model import Model

__all__ = ["Context", "Family", "Model", "ModelConfig", "Source", "llama_config", "llama_sources"]
