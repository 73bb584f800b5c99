"""Writes a trained adapter in PEFT's format."""

import os
from pathlib import Path

import jax
import numpy as np

from ... import checks
from ..layers.linear import adapters_of
from ..loading.adapter_config import ADAPTER_CONFIG
from ..loading.adapters import ADAPTER_WEIGHTS, adapted_pieces
from ..model import Model
from ..registry import family_of
from .export import to_host
from .staging import staged, write_json, write_tensors

_MULTIMODAL_PREFIX = "model.language_model."


def save_adapter(model: Model, folder: str | os.PathLike[str]) -> None:
    """For a model from `add_lora`. On several hosts, every process calls it, and the first writes."""
    checks.instance("model", model, Model, "a model from add_lora")
    checks.instance("folder", folder, str | os.PathLike, "a path")
    adapters = list(adapters_of(model).values())
    family = family_of(model.config)
    if not adapters or family is None:
        raise ValueError("the model has no adapter; give save_adapter the model that add_lora returned")
    origin = model.config.origin
    prefix = _MULTIMODAL_PREFIX if origin is not None and origin.is_multimodal else "".join(family.prefixes[:1])
    tensors: dict[str, np.ndarray] = {}
    targets = []
    for pair in (pair for adapter in adapters for pair in adapter.pairs.values()):
        modules = [prefix + module for module in pair.modules]
        targets += modules
        for half, stack in (("A", pair.lora_a), ("B", pair.lora_b)):
            names = (f"base_model.model.{module}.lora_{half}.weight" for module in modules)
            tensors |= dict(zip(names, to_host(stack[...]), strict=True))
    fields = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None if origin is None else origin.checkpoint.name,
        "r": adapters[0].rank,
        "lora_alpha": adapters[0].alpha,
        "target_modules": targets,  # in full, since a short name could also match experts or a tower for images
        "fan_in_fan_out": any(piece.transposed for piece in adapted_pieces(model, family)),
    }
    if jax.process_index() == 0:
        with staged(Path(folder).expanduser(), last=ADAPTER_WEIGHTS) as staging:
            write_json(staging / ADAPTER_CONFIG, fields)
            write_tensors(staging / ADAPTER_WEIGHTS, tensors)
