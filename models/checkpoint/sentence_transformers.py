"""Reads the settings with which sentence-transformers would run a checkpoint."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...utils import checks
from ..families.fields import MAX_POSITIONS
from .checkpoint import SENTENCE_MODULES, WEIGHTS, Checkpoint
from .sentence_modules import SentenceModule, read_modules

_MODEL_SETTINGS = "config_sentence_transformers.json"
# Early versions named the file after the model's family.
_TRANSFORMER_FILES = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "xlm-roberta")]
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_OLDER_KEYS = {"model_args": "model_kwargs", "tokenizer_args": "processor_kwargs", "config_args": "config_kwargs"}
# Settings that are followed, or change no result, by their dotted paths. Any other that is set is refused.
_KNOWN_SETTINGS = (
    *("max_seq_length", "processor_kwargs.model_max_length", "processing_kwargs.text.max_length", "do_lower_case"),
    *("transformer_task", "modality_config", "module_output_name", "unpad_inputs", "backend"),
    *("model_kwargs.dtype", "model_kwargs.torch_dtype", "model_kwargs.attn_implementation"),
    *("processor_kwargs.padding_side", "processing_kwargs.text.padding", "processing_kwargs.text.pad_to_multiple_of"),
    *("processing_kwargs.chat_template", "processing_kwargs.audio", "processing_kwargs.image"),
    *("processing_kwargs.video", *(f"{key}.trust_remote_code" for key in _OLDER_KEYS.values())),
)


class SentenceSettings(NamedTuple):
    """The defaults are for a checkpoint that has none of these files."""

    modules: tuple[SentenceModule, ...] = ()  # those after the transformer
    is_cross_encoder: bool = False
    max_seq_len: int | None = None
    lowercases: bool = False
    needs_chat_template: bool = False
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    similarity: str = "cosine"
    activation: Any = None  # a cross-encoder's, as the name of a class of PyTorch


def read_sentence_settings(checkpoint: Checkpoint) -> SentenceSettings | None:
    """Returns None without a list of modules, as sentence-transformers then reads none of its other files."""
    modules = read_modules(checkpoint)
    if modules is None:
        return None
    model = checkpoint.fetch_json(_MODEL_SETTINGS)
    model_type = model.get("model_type", "SentenceTransformer")
    checks.one_of(f"model_type in {_MODEL_SETTINGS}", model_type, ("SentenceTransformer", "CrossEncoder"))
    transformer = _read_transformer(checkpoint)
    length_keys = ("processing_kwargs.text.max_length", "processor_kwargs.model_max_length", "max_seq_length")
    max_seq_len = next(filter(None, map(transformer.get, length_keys)), None)
    prompts = _read_prompts(model, has_roles=model_type == "SentenceTransformer")
    similarity = model.get("similarity_fn_name")
    return SentenceSettings(
        modules=tuple(modules),
        is_cross_encoder=model_type == "CrossEncoder",
        max_seq_len=tokenizer_length(checkpoint) if max_seq_len is None else _checked_length(max_seq_len),
        lowercases=bool(transformer.get("do_lower_case")),
        needs_chat_template="message" in transformer.get("modality_config", ()),
        prompts=tuple(prompts.items()),
        default_prompt_name=model.get("default_prompt_name"),
        truncate_dim=checks.optional_integer(f"truncate_dim in {_MODEL_SETTINGS}", model.get("truncate_dim"), 1),
        similarity=similarity if similarity in _SIMILARITIES else "cosine",  # as in sentence-transformers
        activation=model.get("activation_fn"),
    )


def tokenizer_length(checkpoint: Checkpoint) -> int | None:
    """Returns the length to which sentence-transformers cuts a text, unless its own files name another."""
    length = checkpoint.fetch_json("tokenizer_config.json").get("model_max_length")
    return None if length is None else _checked_length(length)


def sentence_files(checkpoint: Checkpoint) -> list[str]:
    """Returns the names of the files that a save must have too. Some may not exist."""
    with contextlib.suppress(ValueError):  # a model with other modules only generates
        if (modules := read_modules(checkpoint)) is not None:
            own = [name for module in modules for name in (module.file, f"{module.folder}/{WEIGHTS}")]
            return [SENTENCE_MODULES, _MODEL_SETTINGS, *_TRANSFORMER_FILES, *own]
    return []


def _read_transformer(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the Transformer module's settings by their dotted paths."""
    files = ((name, checkpoint.fetch_json(name)) for name in _TRANSFORMER_FILES)
    file, stored = next(((name, stored) for name, stored in files if stored), ("", {}))
    settings = _flatten({_OLDER_KEYS.get(key, key): value for key, value in stored.items()})
    if unknown := [path for path in settings if path not in _KNOWN_SETTINGS]:
        raise ValueError(f"{file} has {unknown[0]}={checks.brief(settings[unknown[0]])}, which is not supported")
    task = settings.get("transformer_task", "feature-extraction")
    checks.one_of(f"transformer_task in {file}", task, ("feature-extraction", "sequence-classification"))
    modalities = settings.get("modality_config", {})
    if not isinstance(modalities, Mapping) or not _is_usual_output(modalities.get("text")):
        raise ValueError(f"{file} has modality_config={checks.brief(modalities)}, which is not supported")
    return settings


def _is_usual_output(text: Any) -> bool:
    """Returns whether the transformer hands on its last states or its logits, and not such as BERT's own pooling."""
    if not isinstance(text, Mapping):
        return text is None
    return text.get("method") == "forward" and text.get("method_output_name") in ("last_hidden_state", "logits")


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values that are set, by their dotted paths. A known setting is kept whole."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and prefix + key not in _KNOWN_SETTINGS:
            flat |= _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value
    return flat


def _read_prompts(model: Mapping[str, Any], has_roles: bool) -> dict[str, str]:
    """Returns the prompts by name. An embedding model always has one for queries and one for documents."""
    stored = model.get("prompts") or {}
    if not isinstance(stored, Mapping) or not all(isinstance(text, str | None) for text in stored.values()):
        raise ValueError(f"{_MODEL_SETTINGS} has prompts={checks.brief(stored)}; it must map names to texts")
    prompts = dict.fromkeys(("query", "document") if has_roles else (), "")
    prompts |= {name: text or "" for name, text in stored.items()}
    checks.one_of(f"default_prompt_name in {_MODEL_SETTINGS}", model.get("default_prompt_name"), (*prompts, None))
    return prompts


def _checked_length(length: Any) -> int:
    if not (isinstance(length, int | float) and length >= 1):
        raise ValueError(f"the checkpoint has max_seq_length={length!r}; it must be a positive integer")
    return int(min(length, MAX_POSITIONS))
