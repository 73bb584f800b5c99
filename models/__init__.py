"""Flax NNX models, their configs, and loading them from checkpoints. docs/models.md shows how to add one."""

from .config import ModelConfig
from .context import Context
from .families.llama import llama_config, llama_sources
from .family import Family, Source
from .layer_loop import run_layers
from .lora.training import add_lora
from .model import Model
from .saving.adapter import save_adapter

__all__ = [
    "Context",
    "Family",
    "Model",
    "ModelConfig",
    "Source",
    "add_lora",
    "llama_config",
    "llama_sources",
    "run_layers",
    "save_adapter",
]
