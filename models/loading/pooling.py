"""Settles whether a checkpoint generates, embeds or classifies, and how it pools."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

from ..config import ModelConfig
from ..decoder import Decoder
from ..families import fields
from ..family import Family, RawConfig
from ..layers.pooler import PoolerActivation, PoolerSpec
from ..registry import CLASSIFIER_SUFFIX, read_config
from .checkpoint import Checkpoint
from .sentence_transformers import SentenceModules, read_sentence_modules

logger = logging.getLogger("jax_runner")

_MAX_LABELS = 1 << 20
_METHOD_KEYS = ("pooling_type", "seq_pooling_type")
_PROBLEM_ACTIVATIONS: dict[str | None, PoolerActivation] = {
    "regression": "identity",
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}
_TORCH_ACTIVATIONS: dict[str, PoolerActivation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax"}


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    """`LLM`'s, with vLLM's names."""

    runner: str = "auto"
    convert: str = "auto"
    pooler_config: Mapping[str, Any] | None = None


def with_pooler(
    config: ModelConfig,
    family: Family,
    raw_config: RawConfig,
    checkpoint: Checkpoint,
    options: TaskOptions,
    has_head: Callable[[], bool],  # whether its tensors hold one; it may have to download them
) -> ModelConfig:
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
        modules = read_sentence_modules(checkpoint)
        if may_generate and modules is None:
            return config
        pooler = _choose_pooler(config, modules or SentenceModules(), options.pooler_config or {}, classifies)
    except ValueError as error:
        if not may_generate:
            raise
        logger.warning("this model can't embed, and only generates: %s", error)
        return config
    if classifies:
        if family.build is not Decoder:
            raise ValueError(f"{family.architecture} is your own architecture, which can embed but not classify")
        hf_config = read_config(family, raw_config)
        num_labels = fields.checked_size("num_labels", hf_config.num_labels, _MAX_LABELS)
        activation = _classifier_activation(raw_config, modules, num_labels)
        padding_id = None if config.is_bidirectional else getattr(hf_config, "pad_token_id", None)
        pooler = dataclasses.replace(pooler, num_labels=num_labels, activation=activation, padding_id=padding_id)
    generates = may_generate and (config.tied_embeddings or has_head())
    return dataclasses.replace(config, pooler=pooler, generates=generates)


def _choose_pooler(
    config: ModelConfig, modules: SentenceModules, pooler_config: Mapping[str, Any], classifies: bool
) -> PoolerSpec:
    given = {name: value for name, value in pooler_config.items() if value is not None}
    if unknown := [name for name in given if name not in (*_METHOD_KEYS, "use_activation")]:
        raise ValueError(f"pooler_config has {unknown[0]!r}; only seq_pooling_type and use_activation are supported")
    allowed = ("cls", "mean", "last") if config.is_bidirectional else ("last",)
    if modules.unbuilt:
        raise ValueError(f"modules.json has a {modules.unbuilt[0]} module, which is not supported")
    method: Any = allowed[0] if classifies else modules.method or allowed[0]
    method = next((str(given[name]).lower() for name in _METHOD_KEYS if name in given), method)
    if method not in allowed:
        raise ValueError(f"{method!r} pooling is not supported with {config.architecture}, only {', '.join(allowed)}")
    use_activation = given.get("use_activation", classifies or modules.normalizes)
    if not isinstance(use_activation, bool):
        raise TypeError(f"pooler_config's use_activation must be True or False, not {use_activation!r:.80}")
    for difference in modules.unfollowed:
        logger.warning("sentence-transformers would %s", difference)
    return PoolerSpec(
        method=method, use_activation=use_activation, max_seq_len=modules.max_seq_len, lowercases=modules.lowercases
    )


def _classifier_activation(raw_config: RawConfig, modules: SentenceModules | None, num_labels: int) -> PoolerActivation:
    """sentence-transformers has named it in three places over the years."""
    settings = raw_config.get("sentence_transformers")
    names = (
        modules and modules.activation,
        isinstance(settings, Mapping) and settings.get("activation_fn"),
        raw_config.get("sbert_ce_default_activation_function"),
    )
    if name := next(filter(None, names), None):
        if (activation := _TORCH_ACTIVATIONS.get(str(name).rpartition(".")[2])) is None:
            raise ValueError(f"the activation {name!r} is not supported; these are: {', '.join(_TORCH_ACTIVATIONS)}")
        return activation
    return _PROBLEM_ACTIVATIONS.get(raw_config.get("problem_type"), "sigmoid" if num_labels == 1 else "softmax")
