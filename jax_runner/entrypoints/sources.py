"""Where an engine's model and tokenizer come from: a checkpoint, or the caller's memory."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from ..attention.kernels.backends import compute_capability
from ..config.engine import EngineConfig
from ..models import Family, Model, ModelConfig
from ..models.checkpoint.checkpoint import Checkpoint
from ..models.checkpoint.generation import eos_ids
from ..models.checkpoint.tensor_files import fingerprint
from ..models.family import RawConfig
from ..models.layers.axes import build_shapes
from ..models.loading.layout import WeightLayout
from ..models.loading.origin import Origin
from ..models.loading.planning import has_fp8_cache, tensor_names, with_fp8
from ..models.loading.slices import embedding_and_head
from ..models.loading.task import TaskOptions, check_task, with_pooler
from ..models.loading.updates import read_updates
from ..models.loading.weights import load_weights, plan_model, random_weights
from ..models.quantization.config import QuantizationConfig, read_quantization_config
from ..models.registry import apply_overrides, family_of, is_auto, resolve_dtype, resolve_model
from ..runner.device.startup import has_bfloat16
from ..utils import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSource:
    """A model that is opened and planned, and whose weights are still to be loaded."""

    shapes: Any  # the model, with shapes in place of weights
    family: Family | None  # None for a model that no checkpoint names
    tokenizer: Any  # None: ids only
    generation_config: Mapping[str, Any]
    eos_ids: frozenset[int]
    load: Callable[[WeightLayout], list[jax.Array]]  # the slow part, left until all else is known to fit
    fingerprint: Callable[[], str] = lambda: ""  # tells checkpoints of one shape apart; empty for other weights
    weight_files: Callable[[], list[Path]] | None = None  # None: its weights came from no files
    is_in_memory: bool = False  # so its weights may be the caller's own
    is_loaded: Callable[[WeightLayout], bool] = lambda layout: False  # `load` will allocate nothing


def open_model(model: Any, options: EngineConfig, device: jax.Device) -> ModelSource:
    if not isinstance(model, Model):
        return _from_checkpoint(model, options, device)
    if options.revision is not None or options.hf_overrides or options.load_format != "auto":
        raise ValueError("revision, hf_overrides and load_format apply to checkpoints, not to a model in memory")
    config = getattr(model, "config", None)
    if isinstance(config, ModelConfig):
        fits_runner = {"auto": True, "generate": config.generates, "pooling": config.pooler is not None}
        if not fits_runner[options.runner] or options.convert not in ("auto", "none") or options.pooler_config:
            raise ValueError("runner, convert and pooler_config apply to checkpoints; a model in memory keeps its own")
    return _from_memory(
        model, dtype=options.dtype, tokenizer=_tokenizer_source(None, options), quantization=options.quantization
    )


def _tokenizer_source(model: str | os.PathLike[str] | None, options: EngineConfig) -> Any:
    """Returns the tokenizer or the `Checkpoint` that the options name, or None if they leave it to the model."""
    source = options.tokenizer
    if source is None and options.tokenizer_revision is not None and not options.skip_tokenizer_init:
        if model is None:
            raise ValueError(f"tokenizer_revision={options.tokenizer_revision!r} needs a tokenizer on the Hub")
        source = model
    if isinstance(source, str | os.PathLike):
        if options.tokenizer_revision is not None and Path(source).expanduser().is_dir():
            raise ValueError(
                f"tokenizer_revision={options.tokenizer_revision!r} needs a Hub name, and {str(source)!r} is a folder"
            )
        return Checkpoint(source, options.tokenizer_revision, download_dir=options.download_dir)
    return source


def _from_checkpoint(
    name: str | os.PathLike[str],
    options: EngineConfig,
    device: jax.Device,
    needs_tokenizer: bool = True,  # False: a checkpoint without one is fine
) -> ModelSource:
    checkpoint = Checkpoint(name, options.revision, download_dir=options.download_dir)
    is_dummy = options.load_format == "dummy"
    raw_config = apply_overrides(checkpoint.config(), options.hf_overrides or {})
    if not is_dummy and not options.enable_lora:  # with adapters on, the model is the base that they apply to
        checkpoint.check_has_no_adapter()
    family, config = resolve_model(
        raw_config,
        options.dtype,
        on_gpu=device.platform == "gpu",
        has_bfloat16=has_bfloat16(compute_capability(device)),
    )
    config = with_task(config, family, raw_config, checkpoint, options, reads_tensors=not is_dummy)
    quantization = read_quantization_config(raw_config)
    generation_config = {} if is_dummy else checkpoint.generation_config()
    origin = Origin(checkpoint, checkpoint.config(), raw_config, generation_config)
    config = dataclasses.replace(config, origin=origin)
    tokenizer = _tokenizer_source(name, options)
    wants_tokenizer = checkpoint.has_tokenizer() or (needs_tokenizer and not is_dummy)
    if isinstance(tokenizer, Checkpoint):
        tokenizer = tokenizer.tokenizer()
    elif tokenizer is None and wants_tokenizer and not options.skip_tokenizer_init:
        tokenizer = origin.loaded_tokenizer = checkpoint.tokenizer()
    shapes = checkpoint_shapes(config, family, quantization, None if is_dummy else checkpoint, options)

    def load(layout: WeightLayout) -> list[jax.Array]:
        if is_dummy:
            return random_weights(layout, family, options.seed or 0, options.use_tqdm_on_load)
        return load_weights(layout, family, checkpoint, options.use_tqdm_on_load, quantization)

    return ModelSource(
        shapes=shapes,
        family=family,
        tokenizer=tokenizer,
        generation_config=generation_config,
        eos_ids=eos_ids(raw_config, generation_config, tokenizer),
        load=load,
        fingerprint=lambda: "" if is_dummy else fingerprint(checkpoint.weight_files()),
        weight_files=None if is_dummy else checkpoint.weight_files,
    )


def with_task(
    config: ModelConfig,
    family: Family,
    raw_config: RawConfig,
    checkpoint: Checkpoint,
    options: EngineConfig,
    reads_tensors: bool,
) -> ModelConfig:
    """Returns the config of the model as it will run: with an output head, a pooler or both."""

    def has_head() -> bool:
        _, head = embedding_and_head(config, family)
        starts = ("head.", "lm_head.") if head is None else head.removesuffix("weight")
        return not reads_tensors or any(name.startswith(starts) for name in tensor_names(checkpoint, family))

    task = TaskOptions(options.runner, options.convert, options.pooler_config)
    check_task(raw_config, family, checkpoint, task)
    return with_pooler(config, family, raw_config, checkpoint, task, has_head)


def checkpoint_shapes(
    config: ModelConfig,
    family: Family,
    quantization: QuantizationConfig | None,
    checkpoint: Checkpoint | None,  # None: its tensors are not to be looked at
    options: EngineConfig,
) -> Any:
    return plan_model(config, family, quantization, checkpoint, options.quantization, options.kv_cache_dtype)


def _from_memory(model: Model, *, dtype: Any, tokenizer: Any, quantization: str | None) -> ModelSource:
    """Opens the caller's own model. If the tokenizer is a checkpoint, that supplies EOS ids and sampling defaults."""
    checks.instance("the model's config", getattr(model, "config", None), ModelConfig, "a ModelConfig")
    for _, module in nnx.iter_graph(model):
        if isinstance(module, nnx.Dropout) and module.rate and not module.deterministic:
            raise ValueError("the model has dropout that is on; call model.eval() first")
    config = model.config
    family = family_of(model.config)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), model)
    wanted = config.dtype if is_auto(dtype) else resolve_dtype(dtype, None, on_gpu=False)
    if model.declares_weights:  # its weights may be a trainer's float32 copy
        shapes = build_shapes(type(model), config.with_dtype(wanted))
    elif wanted != config.dtype:
        raise ValueError(f"dtype={dtype!r} differs from the model's, {config.dtype!r}; build it in the type to run")
    if quantization not in (None, "fp8"):
        raise ValueError(f"quantization={quantization!r} applies to checkpoints; a model in memory takes only 'fp8'")
    if quantization == "fp8" and config.quantized is None:
        quantized = with_fp8(shapes)
        if not model.declares_weights:
            raise ValueError(
                f"quantization='fp8' would have to build {type(model).__name__} again from its config; "
                "register it as a family, and load its checkpoint with that option"
            )
        shapes = build_shapes(type(model), quantized)
    updates = read_updates(model, shapes, None)

    def load(layout: WeightLayout) -> list[jax.Array]:
        leaves = {leaf: layout.stored(leaf, tensor) for update in updates for leaf, tensor, _ in update.by_leaf(layout)}
        return [leaves[leaf] for leaf in sorted(leaves)]

    raw_config: Mapping[str, Any] = {}
    generation_config: Mapping[str, Any] = {}
    if isinstance(tokenizer, Checkpoint):
        checkpoint = tokenizer
        tokenizer = checkpoint.tokenizer()
        generation_config = checkpoint.generation_config()
        raw_config = checkpoint.config() if checkpoint.has("config.json") else {}

    return ModelSource(
        shapes=shapes,
        family=family,
        tokenizer=tokenizer,
        generation_config=generation_config,
        eos_ids=eos_ids(raw_config, generation_config, tokenizer),
        load=load,
        is_in_memory=True,
        is_loaded=lambda layout: all(not one.weight_slice and layout.holds(one.leaf, one.tensor) for one in updates),
    )


def open_draft_model(target: ModelSource, options: EngineConfig, device: jax.Device) -> ModelSource | None:
    """Opens the draft model in the target's type, or returns None if the options name none."""
    model = options.speculation.model
    if model is None:
        return None
    checks.instance("speculative_config's model", model, str | os.PathLike | Model, "a Hub name, a folder or a Model")
    own_options = draft_options(options, target.shapes.config)
    if isinstance(model, Model):
        source = _from_memory(model, dtype=own_options.dtype, tokenizer=None, quantization=own_options.quantization)
    else:
        own_options = dataclasses.replace(own_options, tokenizer=None, skip_tokenizer_init=target.tokenizer is None)
        source = _from_checkpoint(model, own_options, device, needs_tokenizer=False)
    check_vocabularies(source.shapes.config, target.shapes.config)
    if source.tokenizer is not None:
        ours = target.tokenizer.get_vocab()
        theirs = source.tokenizer.get_vocab()
        spelled = {index: token for token, index in ours.items()}
        if differing := [(index, token) for token, index in theirs.items() if spelled.get(index, token) != token]:
            index, token = min(differing)
            raise ValueError(
                f"the draft model has another vocabulary: its id {index} is {token!r}, not {spelled[index]!r}"
            )
    return source


def draft_options(options: EngineConfig, target: ModelConfig) -> EngineConfig:
    """Returns the options with which a draft model is opened: the target's types, but its own quantization."""
    return dataclasses.replace(
        options,
        revision=options.speculation.revision,
        tokenizer_revision=None,
        hf_overrides=None,
        runner="auto",
        convert="auto",
        pooler_config=None,
        dtype=target.dtype,
        quantization=options.speculation.quantization,
        kv_cache_dtype="fp8" if has_fp8_cache(target, options.kv_cache_dtype) else target.dtype,
    )


def check_vocabularies(draft: ModelConfig, target: ModelConfig) -> None:
    if draft.vocab_size != target.vocab_size:
        raise ValueError(f"the draft model has another vocabulary: {draft.vocab_size} tokens, not {target.vocab_size}")
