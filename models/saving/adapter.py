"""Writes a trained adapter in PEFT's format."""

import contextlib
import os
from pathlib import Path

import jax
import numpy as np

from ...utils import checks
from ..checkpoint.checkpoint import ADAPTER_CONFIG
from ..checkpoint.folder import Folder
from ..checkpoint.tensor_files import SaveMark
from ..layers.linear import adapters_of
from ..loading.slices import WeightMap
from ..lora.targets import lora_projections
from ..lora.tensors import ADAPTER_WEIGHTS
from ..model import Model
from ..registry import family_of
from .export import to_host
from .replacing import refusal
from .staging import staging_in, write_json, write_tensors

_MULTIMODAL_PREFIX = "model.language_model."
_ANY_WEIGHTS = "adapter_model.*"
_ADAPTER_FILES = (ADAPTER_CONFIG, _ANY_WEIGHTS)


def save_adapter(model: Model, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Saves the adapter of a model from `add_lora`. On several hosts, every process calls it, and the first writes.

    Without `overwrite`, it replaces only an adapter that this function saved for the same base model.
    """
    checks.instance("model", model, Model, "a model from add_lora")
    checks.instance("folder", folder, str | os.PathLike, "a path")
    checks.flag("overwrite", overwrite)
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
        "fan_in_fan_out": any(one.transposed for one in lora_projections(WeightMap(model, family))),
    }
    if jax.process_index() == 0:
        with staging_in(Path(folder).expanduser()) as staging:
            earlier = [path for pattern in _ADAPTER_FILES for path in staging.folder.glob(pattern)]
            if earlier and not overwrite and not _is_own_save(staging.folder, fields["base_model_name_or_path"]):
                raise refusal(staging.folder, "holds an adapter from elsewhere, or for another model")
            if not earlier and not overwrite and (staging.folder / "config.json").exists():
                raise refusal(staging.folder, "holds a model, which an adapter beside it would turn into another")
            write_json(staging.path / ADAPTER_CONFIG, fields)
            write_tensors(staging.path / ADAPTER_WEIGHTS, tensors, SaveMark("float32", [ADAPTER_CONFIG]))
            staging.commit(entries=[ADAPTER_WEIGHTS], stale=[Path(path.name) for path in earlier if overwrite])


def _is_own_save(folder: Path, base_name: object) -> bool:
    with contextlib.suppress(ValueError):
        if Folder(folder, None, ()).read_json(ADAPTER_CONFIG).get("base_model_name_or_path") == base_name:
            has_weights = any(folder.glob(_ANY_WEIGHTS))  # a first save that crashed leaves only its config
            return not has_weights or SaveMark.of(folder / ADAPTER_WEIGHTS) is not None
    return False
