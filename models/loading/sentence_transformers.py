"""Reads the files in which sentence-transformers describes what follows a checkpoint's transformer."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ..families.fields import MAX_POSITIONS
from .checkpoint import SENTENCE_MODULES, Checkpoint

_TRANSFORMER_SETTINGS = "sentence_bert_config.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_BUILT_MODULES = ("Transformer", "Pooling", "Normalize")
_OLDER_FLAGS = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean", "pooling_mode_lasttoken": "last"}


class SentenceModules(NamedTuple):
    """The defaults are for a checkpoint that has no such files."""

    method: str | None = None  # of pooling; several are joined by "+"
    normalizes: bool = True
    max_seq_len: int | None = None
    lowercases: bool = False
    activation: str | None = None  # a cross-encoder's, as a class of PyTorch
    unbuilt: tuple[str, ...] = ()  # the kinds of its other modules
    unfollowed: tuple[str, ...] = ()  # what else sentence-transformers would do, with how to get the same


def read_sentence_modules(checkpoint: Checkpoint) -> SentenceModules | None:
    folders = _module_folders(checkpoint)
    if folders is None:
        return None
    transformer = checkpoint.fetch_json(_TRANSFORMER_SETTINGS)
    settings = checkpoint.fetch_json(_MODEL_SETTINGS)
    max_seq_len = transformer.get("max_seq_length") or checkpoint.fetch_json("tokenizer_config.json").get(
        "model_max_length"
    )
    if max_seq_len is not None and not (isinstance(max_seq_len, int | float) and max_seq_len >= 1):
        raise ValueError(f"the checkpoint has max_seq_length={max_seq_len!r}; it must be a positive integer")
    pooling = checkpoint.fetch_json(f"{folders['Pooling']}/config.json") if "Pooling" in folders else {}
    return SentenceModules(
        method=_pooling_method(pooling, folders["Pooling"]) if "Pooling" in folders else None,
        normalizes="Normalize" in folders,
        max_seq_len=None if max_seq_len is None else int(min(max_seq_len, MAX_POSITIONS)),
        lowercases=bool(transformer.get("do_lower_case")),
        activation=settings.get("activation_fn"),
        unbuilt=tuple(kind for kind in folders if kind not in _BUILT_MODULES),
        unfollowed=tuple(_unfollowed(transformer, pooling, settings)),
    )


def sentence_files(checkpoint: Checkpoint) -> list[str]:
    """Those that a save must have too. Some may not exist."""
    folders = _module_folders(checkpoint)
    if folders is None or any(kind not in _BUILT_MODULES for kind in folders):
        return []
    own = [f"{folder}/config.json" for kind, folder in folders.items() if kind != "Transformer"]
    return [SENTENCE_MODULES, _TRANSFORMER_SETTINGS, _MODEL_SETTINGS, *own]


def _module_folders(checkpoint: Checkpoint) -> dict[str, str] | None:
    """By the name of each module's class. None without the list."""
    if not (checkpoint.folder / SENTENCE_MODULES).is_file():
        return None
    modules = checkpoint.read_any_json(SENTENCE_MODULES)
    if not isinstance(modules, list) or not all(isinstance(one, dict) and "type" in one for one in modules):
        raise ValueError(f"{checkpoint.folder / SENTENCE_MODULES} must hold a list of modules, each with a type")
    folders = {str(one["type"]).rpartition(".")[2]: str(one.get("path", "")) for one in modules}
    for path in map(PurePosixPath, folders.values()):
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(
                f"{SENTENCE_MODULES} has the path {str(path)!r}; it must be inside the checkpoint's folder"
            )
    return folders


def _unfollowed(transformer: dict[str, Any], pooling: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    if prompt := (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
        yield f"put {prompt!r} before each text; here, add it yourself"
    if "message" in (transformer.get("modality_config") or ()):
        yield "put each text or pair in the chat template; here, apply it yourself"
    if processing := transformer.get("processing_kwargs"):
        yield f"tokenize with processing_kwargs={processing!r}; here, pass tokenization_kwargs"
    if pooling.get("include_prompt") is False:
        yield "leave a prompt's tokens out of the pooling (include_prompt=False); here, all tokens count"
    if dimensions := settings.get("truncate_dim"):
        yield f"cut embeddings to truncate_dim={dimensions!r}; here, pass PoolingParams(dimensions={dimensions!r})"


def _pooling_method(settings: dict[str, Any], folder: str) -> str:
    if not settings:
        raise ValueError(f"{SENTENCE_MODULES} has a Pooling module, and {folder}/config.json is missing; copy it too")
    if mode := settings.get("pooling_mode"):
        modes = mode if isinstance(mode, list) else [mode]
        return "+".join("last" if one == "lasttoken" else str(one) for one in modes)
    flags = [name for name, is_on in settings.items() if name.startswith("pooling_mode_") and is_on]
    return "+".join(_OLDER_FLAGS.get(name, name.removeprefix("pooling_mode_")) for name in flags) or "mean"
