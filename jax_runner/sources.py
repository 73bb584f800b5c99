"""Where an engine's model and tokenizer come from: a checkpoint, or the caller's memory."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from . import checks
from .attention.selection import compute_capability
from .models import Family, Model, ModelConfig
from .models.checkpoint import Checkpoint
from .models.decoder import Decoder
from .models.generation import eos_ids
from .models.layout import Layout
from .models.overrides import apply_overrides
from .models.registry import family_of, is_auto, resolve_dtype, resolve_model
from .models.tensor_files import fingerprint
from .models.updates import read_updates
from .models.weights import abstract_model, load_weights, random_weights
from .runner.device import has_bfloat16
from .runner.options import Speculation


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSource:
    shapes: Any  # the model, with shapes in place of weights
    family: Family | None  # None for a model that no checkpoint names
    tokenizer: Any  # None: ids only
    generation_config: Mapping[str, Any]
    eos_ids: frozenset[int]
    load: Callable[[Layout], list[jax.Array]]  # the slow part, left until all else is known to fit
    fingerprint: Callable[[], str] = lambda: ""  # tells checkpoints of one shape apart; empty for other weights
    is_in_memory: bool = False  # so its weights may be the caller's own
    is_loaded: Callable[[Layout], bool] = lambda layout: False  # `load` will allocate nothing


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
    needs_tokenizer: bool = True,  # or it takes one only if there is one
) -> ModelSource:
    checkpoint, is_dummy = Checkpoint(name, revision), dummy_seed is not None
    raw_config = apply_overrides(checkpoint.config(), overrides)
    family, config = resolve_model(
        raw_config, dtype, on_gpu=device.platform == "gpu", has_bfloat16=has_bfloat16(compute_capability(device))
    )
    shapes, generation_config = abstract_model(config, family), {} if is_dummy else checkpoint.generation_config()
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = Checkpoint(tokenizer).tokenizer()
    elif (
        tokenizer is None and not skip_tokenizer and (checkpoint.has_tokenizer() or (needs_tokenizer and not is_dummy))
    ):
        tokenizer = checkpoint.tokenizer()

    def load(layout: Layout) -> list[jax.Array]:
        if dummy_seed is not None:
            return random_weights(layout, family, dummy_seed, progress)
        return load_weights(layout, family, checkpoint.weight_files(), progress)

    ends = eos_ids(raw_config, generation_config, tokenizer)
    return ModelSource(
        shapes=shapes,
        family=family,
        tokenizer=tokenizer,
        generation_config=generation_config,
        eos_ids=ends,
        load=load,
        fingerprint=lambda: "" if is_dummy else fingerprint(checkpoint.weight_files()),
    )


def from_memory(model: Model, *, dtype: Any, tokenizer: Any) -> ModelSource:
    """A tokenizer's checkpoint also supplies the EOS ids and the sampling defaults."""
    checks.instance("the model's config", getattr(model, "config", None), ModelConfig, "a ModelConfig")
    for _, module in nnx.iter_graph(model):
        if isinstance(module, nnx.Dropout) and module.rate and not module.deterministic:
            raise ValueError("the model has dropout that is on; call model.eval() first")
    config, family = model.config, family_of(model.config)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), model)
    wanted = config.dtype if is_auto(dtype) else resolve_dtype(dtype, None, on_gpu=False)
    if type(model) is Decoder:  # its weights may be a trainer's float32 copy
        layers = tuple(dataclasses.replace(layer, dtype=wanted) for layer in config.layers)
        shapes = abstract_model(dataclasses.replace(config, dtype=wanted, layers=layers), None)
    elif wanted != config.dtype:
        raise ValueError(f"dtype={dtype!r} differs from the model's, {config.dtype!r}; build it in the type to run")
    updates = sorted(read_updates(model, shapes, None), key=lambda update: update.leaf)

    raw_config: Mapping[str, Any] = {}
    generation_config: Mapping[str, Any] = {}
    if isinstance(tokenizer, str | os.PathLike):
        checkpoint = Checkpoint(tokenizer)
        tokenizer, generation_config = checkpoint.tokenizer(), checkpoint.generation_config()
        raw_config = checkpoint.config() if (checkpoint.folder / "config.json").is_file() else {}

    return ModelSource(
        shapes=shapes,
        family=family,
        tokenizer=tokenizer,
        generation_config=generation_config,
        eos_ids=eos_ids(raw_config, generation_config, tokenizer),
        load=lambda layout: [layout.stored(leaf, tensor) for leaf, tensor, _ in updates],
        is_in_memory=True,
        is_loaded=lambda layout: all(layout.holds(leaf, tensor) for leaf, tensor, _ in updates),
    )


def for_drafts(
    speculation: Speculation, target: ModelSource, *, dummy_seed: int | None, device: jax.Device, progress: bool
) -> ModelSource | None:
    """None without a draft model. It runs in the target's type."""
    model, dtype = speculation.model, target.shapes.config.dtype
    if model is None:
        return None
    checks.instance("speculative_config's model", model, str | os.PathLike | Model, "a Hub name, a folder or a Model")
    if isinstance(model, Model):
        source = from_memory(model, dtype=dtype, tokenizer=None)
    else:
        source = from_checkpoint(
            model,
            revision=speculation.revision,
            overrides={},
            dtype=dtype,
            tokenizer=None,
            skip_tokenizer=target.tokenizer is None,
            dummy_seed=dummy_seed,
            device=device,
            progress=progress,
            needs_tokenizer=False,
        )
    check_vocabularies(source.shapes.config, target.shapes.config)
    if source.tokenizer is not None:
        ours, theirs = target.tokenizer.get_vocab(), source.tokenizer.get_vocab()
        spelled = {index: token for token, index in ours.items()}
        if differing := [(index, token) for token, index in theirs.items() if spelled.get(index, token) != token]:
            index, token = min(differing)
            raise ValueError(
                f"the draft model has another vocabulary: its id {index} is {token!r}, not {spelled[index]!r}"
            )
    return source


def check_vocabularies(draft: ModelConfig, target: ModelConfig) -> None:
    if draft.vocab_size != target.vocab_size:
        raise ValueError(f"the draft model has another vocabulary: {draft.vocab_size} tokens, not {target.vocab_size}")
