"""Reads how sentence-transformers would run a checkpoint: the modules after its transformer, and its settings."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ...utils import checks
from ..families.fields import MAX_POSITIONS
from ..layers.pooler import POOLER_ACTIVATIONS, PoolerLayerSpec
from .checkpoint import SENTENCE_MODULES, WEIGHTS, Checkpoint

_KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")
_OLDER_NORMALIZE = "sentence_transformers.models.Normalize"  # it has no files to ask the Hub for
_EMBEDDING = "sentence_embedding"
_MAX_SIZE = 1 << 20
# In the order in which their results are joined.
_OLDER_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "last",
}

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


class SentenceModule(NamedTuple):
    kind: str  # the name of its class
    folder: str
    settings: dict[str, Any]  # its config.json

    @property
    def file(self) -> str:
        return f"{self.folder}/config.json"


def _read_modules(checkpoint: Checkpoint) -> list[SentenceModule] | None:
    """Returns the modules after the transformer, or None without modules.json. It raises for an unsupported one."""
    if not checkpoint.has(SENTENCE_MODULES):
        return None
    entries = checkpoint.read_any_json(SENTENCE_MODULES)
    if not isinstance(entries, list) or not all(isinstance(one, dict) and "type" in one for one in entries):
        raise ValueError(f"{checkpoint.folder / SENTENCE_MODULES} must hold a list of modules, each with a type")
    modules = [_read_module(checkpoint, str(one["type"]), PurePosixPath(str(one.get("path", "")))) for one in entries]
    kinds = [module.kind for module in modules]
    if kinds[:2] not in (["Transformer"], ["Transformer", "Pooling"]) or {"Transformer", "Pooling"} & set(kinds[2:]):
        raise ValueError(f"{SENTENCE_MODULES} has {kinds}; it must start with one Transformer and one Pooling module")
    if (folder := modules[0].folder) != ".":
        raise ValueError(f"{SENTENCE_MODULES} has its transformer in {folder}; move that folder's files up beside it")
    return modules[1:]


def _read_module(checkpoint: Checkpoint, name: str, path: PurePosixPath) -> SentenceModule:
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{SENTENCE_MODULES} has the path {str(path)!r}; it must be inside the checkpoint's folder")
    kind = name.rpartition(".")[2]
    # Another package's class of the same name is other code.
    if kind not in _KINDS or not name.startswith("sentence_transformers."):
        raise ValueError(f"{SENTENCE_MODULES} has the module {name}; only these are supported: {', '.join(_KINDS)}")
    module = SentenceModule(kind, str(path), {})
    if kind in ("Transformer", "Dropout") or name == _OLDER_NORMALIZE:
        return module
    settings = checkpoint.fetch_json(module.file)
    if not settings and kind != "Normalize":
        raise ValueError(f"{SENTENCE_MODULES} has a {kind} module, and {module.file} is missing; copy it too")
    return module._replace(settings=settings)


def pooling_methods(pooling: SentenceModule) -> tuple[str, ...]:
    """Returns the modes of a Pooling module, whichever version wrote it."""
    if mode := pooling.settings.get("pooling_mode"):
        modes = mode if isinstance(mode, list) else [mode]
        return tuple("last" if one == "lasttoken" else str(one) for one in modes)
    return tuple(method for flag, method in _OLDER_FLAGS.items() if pooling.settings.get(flag)) or ("mean",)


def pooler_layers(modules: Sequence[SentenceModule], size: int, gives_scores: bool) -> tuple[PoolerLayerSpec, ...]:
    """Returns the layers for the modules that follow the pooling, whose result has this size."""
    layers = []
    modules = [module for module in modules if module.kind != "Dropout"]  # which acts only in training
    if gives_scores and not modules:
        raise ValueError(f"{SENTENCE_MODULES} is a CrossEncoder's, and has no Dense module that gives its scores")
    for module in modules:
        _check_names(module, "scores" if gives_scores and module is modules[-1] else _EMBEDDING)
        layer = _read_layer(module, size)
        if layer.in_size != size:
            raise ValueError(f"{module.file} takes {layer.in_size} features, and what comes before it gives {size}")
        layers.append(layer)
        size = layer.out_size
    return tuple(layers)


def torch_activation(name: Any) -> str:
    """Returns the pooler's name for a class of PyTorch, such as `torch.nn.modules.activation.Tanh`."""
    activation = str(name).rpartition(".")[2].lower()
    if activation not in POOLER_ACTIVATIONS or not str(name).startswith("torch.nn."):
        supported = ", ".join(POOLER_ACTIVATIONS)
        raise ValueError(f"the activation {checks.brief(name)} is not supported; these of torch.nn are: {supported}")
    return activation


def _check_names(module: SentenceModule, output_name: str) -> None:
    """Raises if a module reads or writes another feature than the embedding, such as each token's."""
    for key, wanted in (("module_input_name", _EMBEDDING), ("module_output_name", output_name)):
        checks.one_of(f"{key} in {module.file}", module.settings.get(key) or _EMBEDDING, (wanted,))


def _read_layer(module: SentenceModule, size: int) -> PoolerLayerSpec:
    settings = module.settings

    def read_size(key: str) -> int:
        return checks.integer(f"{key} in {module.file}", settings.get(key) or 0, 1, _MAX_SIZE)

    if module.kind == "Normalize":
        return PoolerLayerSpec(kind="normalize", folder=module.folder, in_size=size, out_size=size)
    if module.kind == "LayerNorm":
        size = read_size("dimension")
        return PoolerLayerSpec(kind="layer_norm", folder=module.folder, in_size=size, out_size=size, has_bias=True)
    return PoolerLayerSpec(
        kind="dense",
        folder=module.folder,
        in_size=read_size("in_features"),
        out_size=read_size("out_features"),
        has_bias=bool(settings.get("bias", True)),
        activation=torch_activation(settings.get("activation_function", "torch.nn.Tanh")),
        has_residual=bool(settings.get("use_residual")),
    )


class SentenceSettings(NamedTuple):
    """What sentence-transformers' files say. The defaults are for a checkpoint that has none of those files."""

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
    """Returns the settings, or None without modules.json, as sentence-transformers then reads none of its files."""
    modules = _read_modules(checkpoint)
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
        if (modules := _read_modules(checkpoint)) is not None:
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
