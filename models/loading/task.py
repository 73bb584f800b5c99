"""Settles whether a checkpoint generates, embeds or classifies, and how it pools."""

import dataclasses
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, cast

from ..checkpoint.checkpoint import SENTENCE_MODULES, Checkpoint
from ..checkpoint.sentence_transformers import (
    SentenceSettings,
    pooler_layers,
    pooling_methods,
    read_sentence_settings,
    tokenizer_length,
    torch_activation,
)
from ..config import ModelConfig
from ..families import fields
from ..family import Family, RawConfig
from ..layers.pooler import PoolerSpec, PoolingMethod
from ..registry import CLASSIFIER_SUFFIX, read_config
from .matching import open_pooler_files

logger = logging.getLogger("jax_runner")

_UNBUILT_TASK = re.compile(
    r"For(?!SequenceClassification$)\w*(Classification|QuestionAnswering|MultipleChoice|NextSentence|Reward|Regression)"
)

_MAX_LABELS = 1 << 20
_METHOD_KEYS = ("pooling_type", "seq_pooling_type")
_ENCODER_METHODS = ("mean", "cls", "last", "max", "mean_sqrt_len_tokens", "weightedmean")
_OLDER_ACTIVATION_KEY = "sbert_ce_default_activation_function"


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    """The options of `LLM` that choose a task, with vLLM's names."""

    runner: str = "auto"
    convert: str = "auto"
    pooler_config: Mapping[str, Any] | None = None


def check_task(raw_config: RawConfig, family: Family, checkpoint: Checkpoint, options: TaskOptions) -> None:
    """Raises if the checkpoint's head is for a task that the engine doesn't run, unless the options leave it out."""
    chooses_task = options.convert == "embed" or options.runner == "generate"
    architectures = list(map(str, raw_config.get("architectures") or ()))
    # sentence-transformers leaves any head out, and a registered family is meant for the architecture that it names.
    if chooses_task or family.architecture in architectures or checkpoint.has(SENTENCE_MODULES):
        return
    if name := next(filter(_UNBUILT_TASK.search, architectures), None):
        raise ValueError(
            f"config.json describes a {name}, and the head for that task is not supported. To run the model without "
            f'it, pass convert="embed" or hf_overrides={{"architectures": ["{family.architecture}"]}}'
        )


def with_pooler(
    config: ModelConfig,
    family: Family,
    raw_config: RawConfig,
    checkpoint: Checkpoint,
    options: TaskOptions,
    has_head: Callable[[], bool],  # whether its tensors hold one; it may have to download them
) -> ModelConfig:
    """Returns the config of the model as it will run: with an output head, a pooler or both."""
    asks_to_pool = options.runner == "pooling" or options.convert in ("embed", "classify") or options.pooler_config
    if options.runner == "generate" or config.encoder is not None:
        if not config.generates:
            raise ValueError(f"runner='generate' needs a language model, and {family.architecture} only pools")
        if asks_to_pool:
            cause = "runner='generate'" if config.encoder is None else family.architecture
            raise ValueError(f"{cause} doesn't pool; leave out runner='pooling', convert and pooler_config")
        return config

    is_classifier = any(str(name).endswith(CLASSIFIER_SUFFIX) for name in raw_config.get("architectures") or ())
    classifies = options.convert == "classify" or (is_classifier and options.convert != "embed")
    may_generate = config.generates and not asks_to_pool and not classifies
    try:
        settings = read_sentence_settings(checkpoint)
        if may_generate and settings is None:
            return config
        pooler = _choose_pooler(config, family, raw_config, checkpoint, settings, options, classifies)
        if may_generate:
            open_pooler_files(pooler.layers, checkpoint)
    except (ValueError, TypeError) as error:
        if not may_generate:
            raise
        logger.warning("this model can't embed, and only generates: %s", error)
        return config
    generates = may_generate and pooler.num_labels is None and (config.tied_embeddings or has_head())
    return dataclasses.replace(config, pooler=pooler, generates=generates)


def missing_pooler_reason(shapes: Any) -> str | None:
    """Returns why a model can't pool as its config says, or None if it has built all that this takes."""
    config = shapes.config
    if config.pooler is None:
        return None
    if config.pooler.layers and not hasattr(shapes, "pooler_layers"):
        return f"{config.architecture} is your own architecture, which takes no modules after its pooling"
    if config.pooler.num_labels is not None and not hasattr(shapes, "class_logits"):
        return f"{config.architecture} is your own architecture, which can embed but not classify"
    return None


def _choose_pooler(
    config: ModelConfig,
    family: Family,
    raw_config: RawConfig,
    checkpoint: Checkpoint,
    settings: SentenceSettings | None,  # None: the checkpoint has no list of modules
    options: TaskOptions,
    classifies: bool,
) -> PoolerSpec:
    chosen, use_activation = _read_pooler_config(options.pooler_config or {})
    is_cross_encoder = settings is not None and settings.is_cross_encoder
    scores_by_modules = is_cross_encoder and bool(settings and settings.modules) and options.convert != "embed"
    is_plain = settings is None or (is_cross_encoder and not classifies and not scores_by_modules)
    if settings is None or is_plain:
        is_theirs = _has_cross_encoder_fields(raw_config) if classifies else config.is_bidirectional
        settings = SentenceSettings(max_seq_len=tokenizer_length(checkpoint) if is_theirs else None)
    elif classifies and not is_cross_encoder:  # its modules and prompts are for embeddings
        settings = settings._replace(modules=(), prompts=(), default_prompt_name=None, needs_chat_template=False)

    pooling = settings.modules[0] if settings.modules else None
    default = "last" if not config.is_bidirectional else "cls" if classifies else "mean"
    methods = _checked_methods(config, chosen or (pooling_methods(pooling) if pooling else (default,)))
    layers = pooler_layers(settings.modules[1:], len(methods) * config.hidden_size, scores_by_modules)
    pooler = PoolerSpec(
        methods=methods,
        layers=layers,
        max_seq_len=settings.max_seq_len,
        lowercases=settings.lowercases,
        prompts=settings.prompts,
        default_prompt_name=settings.default_prompt_name,
        include_prompt=pooling is None or bool(pooling.settings.get("include_prompt", True)),
        needs_chat_template=settings.needs_chat_template,
    )
    if classifies or scores_by_modules:
        pooler = dataclasses.replace(pooler, use_activation=use_activation is not False)
        return _as_classifier(pooler, config, family, raw_config, settings)

    ends_normalized = bool(layers) and layers[-1].kind == "normalize"
    # An encoder with no modules is sentence-transformers' default, and a language model with none is vLLM's.
    normalizes = ends_normalized or (is_plain and not config.is_bidirectional)
    return dataclasses.replace(
        pooler,
        layers=layers[:-1] if ends_normalized else layers,  # a request may leave that one out
        use_activation=normalizes if use_activation is None else use_activation,
        normalizes_tokens=(normalizes or is_plain) if use_activation is None else use_activation,
        truncate_dim=settings.truncate_dim,
        similarity=settings.similarity,
    )


def _read_pooler_config(pooler_config: Mapping[str, Any]) -> tuple[tuple[str, ...] | None, bool | None]:
    """Returns the methods and whether to use the activation. Either is None if it isn't given."""
    given = {name: value for name, value in pooler_config.items() if value is not None}
    if unknown := [name for name in given if name not in (*_METHOD_KEYS, "use_activation")]:
        raise ValueError(f"pooler_config has {unknown[0]!r}; only seq_pooling_type and use_activation are supported")
    use_activation = given.get("use_activation")
    if not isinstance(use_activation, bool | None):
        raise TypeError(f"pooler_config's use_activation must be True or False, not {use_activation!r:.80}")
    return next(((str(given[name]).lower(),) for name in _METHOD_KEYS if name in given), None), use_activation


def _checked_methods(config: ModelConfig, methods: tuple[str, ...]) -> tuple[PoolingMethod, ...]:
    # A decoder's prompt is chunked and cached, so only its last token's states are available.
    allowed = _ENCODER_METHODS if config.is_bidirectional else ("last",)
    if not set(methods) <= set(allowed) or len(methods) > len(allowed):
        name = "+".join(methods)
        raise ValueError(f"{name!r} pooling is not supported with {config.architecture}, only {', '.join(allowed)}")
    return cast(tuple[PoolingMethod, ...], methods)


def _as_classifier(
    pooler: PoolerSpec, config: ModelConfig, family: Family, raw_config: RawConfig, settings: SentenceSettings
) -> PoolerSpec:
    if pooler.layers:
        num_labels = pooler.layers[-1].out_size
        padding_id = None
    else:
        hf_config = read_config(family, raw_config)
        num_labels = fields.checked_size("num_labels", hf_config.num_labels, _MAX_LABELS)
        padding_id = None if config.is_bidirectional else getattr(hf_config, "pad_token_id", None)
    activation = _classifier_activation(raw_config, settings, num_labels)
    return dataclasses.replace(pooler, num_labels=num_labels, activation=activation, padding_id=padding_id)


def _has_cross_encoder_fields(raw_config: RawConfig) -> bool:
    """Returns whether config.json was saved by a CrossEncoder from before those had a list of modules."""
    return "sentence_transformers" in raw_config or _OLDER_ACTIVATION_KEY in raw_config


def _classifier_activation(raw_config: RawConfig, settings: SentenceSettings, num_labels: int) -> str:
    """Returns a CrossEncoder's activation, which may be saved in three places, or else transformers' default."""
    stored = raw_config.get("sentence_transformers")
    names = (
        settings.activation,
        isinstance(stored, Mapping) and stored.get("activation_fn"),
        raw_config.get(_OLDER_ACTIVATION_KEY),
    )
    if name := next(filter(None, names), None):
        return torch_activation(name)
    if settings.is_cross_encoder or _has_cross_encoder_fields(raw_config):
        return "sigmoid" if num_labels == 1 else "identity"
    problem_type = raw_config.get("problem_type")
    if problem_type == "regression":
        return "identity"
    return "sigmoid" if num_labels == 1 or problem_type == "multi_label_classification" else "softmax"
