"""Reads the list of modules in which sentence-transformers describes what follows a checkpoint's transformer."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ...utils import checks
from ..layers.pooler import POOLER_ACTIVATIONS, PoolerLayerSpec
from .checkpoint import SENTENCE_MODULES, Checkpoint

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


class SentenceModule(NamedTuple):
    kind: str  # the name of its class
    folder: str
    settings: dict[str, Any]  # its config.json

    @property
    def file(self) -> str:
        return f"{self.folder}/config.json"


def read_modules(checkpoint: Checkpoint) -> list[SentenceModule] | None:
    """Returns those after the transformer, or None if there is no list. It raises if one is not supported."""
    if not (checkpoint.folder / SENTENCE_MODULES).is_file():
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
    """A module may read and write other features than the embedding, such as each token's."""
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
