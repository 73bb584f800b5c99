"""Where an engine's model and tokenizer come from: a checkpoint, or the caller's memory."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax

from . import checks
from .models import Family, Model, ModelConfig
from .models.checkpoint import Checkpoint
from .models.decoder import Decoder
from .models.generation import eos_ids
from .models.overrides import apply_overrides
from .models.registry import family_of, resolve_dtype, resolve_model
from .models.updates import convert, read_updates
from .models.weights import abstract_model, load_model, random_model


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSource:
    shapes: Any  # the model, with shapes in place of weights
    family: Family | None  # None for a model that no checkpoint names
    tokenizer: Any  # None: ids only
    generation_config: Mapping[str, Any]
    eos_ids: frozenset[int]
    load: Callable[[], Model]  # the slow part, left until all else is known to fit
    is_loaded: bool = False  # `load` will allocate nothing


def from_checkpoint(
    name: str | os.PathLike[str],
    *,
    revision: str | None,
    overrides: Mapping[str, Any],
    dtype: Any,
    tokenizer: Any,
    skip_tokenizer: bool,
    dummy_seed: int | None,  # None: the real weights
    device: jax.Device,
    progress: bool,
) -> ModelSource:
    checkpoint, is_dummy = Checkpoint(name, revision), dummy_seed is not None
    raw_config = apply_overrides(checkpoint.config(), overrides)
    family, config = resolve_model(raw_config, dtype, on_gpu=device.platform == "gpu")
    shapes, generation_config = abstract_model(config, family), {} if is_dummy else checkpoint.generation_config()
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = Checkpoint(tokenizer).tokenizer()
    elif tokenizer is None and not skip_tokenizer and (checkpoint.has_tokenizer() or not is_dummy):
        tokenizer = checkpoint.tokenizer()

    def load() -> Model:
        if dummy_seed is not None:
            return random_model(shapes, family, dummy_seed, device, progress)
        return load_model(shapes, family, checkpoint.weight_files(), device, progress)

    ends = eos_ids(raw_config, generation_config, tokenizer)
    return ModelSource(
        shapes=shapes, family=family, tokenizer=tokenizer, generation_config=generation_config, eos_ids=ends, load=load
    )


def from_memory(model: Model, *, dtype: Any, tokenizer: Any, device: jax.Device) -> ModelSource:
    """A tokenizer's checkpoint also supplies the EOS ids and the sampling defaults."""
    checks.instance("the model's config", getattr(model, "config", None), ModelConfig, "a ModelConfig")
    config, family = model.config, family_of(model.config)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), model)
    wanted = config.dtype if isinstance(dtype, str) and dtype == "auto" else resolve_dtype(dtype, None, on_gpu=False)
    if type(model) is Decoder:  # its weights may be a trainer's float32 copy
        layers = tuple(dataclasses.replace(layer, dtype=wanted) for layer in config.layers)
        shapes = abstract_model(dataclasses.replace(config, dtype=wanted, layers=layers), None)
    elif wanted != config.dtype:
        raise ValueError(f"dtype={dtype!r} differs from the model's, {config.dtype!r}; build it in the type to run")
    updates, (leaves, structure) = read_updates(model, shapes, None), jax.tree.flatten(shapes)

    raw_config: Mapping[str, Any] = {}
    generation_config: Mapping[str, Any] = {}
    if isinstance(tokenizer, str | os.PathLike):
        checkpoint = Checkpoint(tokenizer)
        tokenizer, generation_config = checkpoint.tokenizer(), checkpoint.generation_config()
        raw_config = checkpoint.config() if (checkpoint.folder / "config.json").is_file() else {}

    def load() -> Model:
        weights = {leaf: convert(tensor, leaves[leaf].dtype, device) for leaf, tensor, _ in updates}
        return jax.tree.unflatten(structure, [weights[leaf] for leaf in range(len(leaves))])

    ends = eos_ids(raw_config, generation_config, tokenizer)
    is_loaded = all(
        isinstance(tensor, jax.Array) and tensor.devices() == {device} and tensor.dtype == leaves[leaf].dtype
        for leaf, tensor, _ in updates
    )
    return ModelSource(
        shapes=shapes,
        family=family,
        tokenizer=tokenizer,
        generation_config=generation_config,
        eos_ids=ends,
        load=load,
        is_loaded=is_loaded,
    )
