"""The weights of sentence-transformers' Dense and LayerNorm modules. Each module has a file of its own."""

import functools
import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..checkpoint.checkpoint import WEIGHTS, Checkpoint
from ..checkpoint.tensor_files import TensorFiles
from ..layers.pooler import PoolerLayerSpec
from ..model import declared_weights
from .layout import Piece

POOLER_PATH = "pooler_layers."  # how their paths in the model start

_STORED_NAMES = {
    "dense": {"weight": "linear.weight", "bias": "linear.bias", "residual": "residual.weight"},
    "layer_norm": {"weight": "norm.weight", "bias": "norm.bias"},
}


def pooler_pieces(shapes: Any) -> list[Piece]:
    """Returns these weights of a model. Each is named by its folder and its name there: "2_Dense/linear.weight"."""
    layers = () if shapes.config.pooler is None else shapes.config.pooler.layers
    pieces = []
    for path, (leaf, weight) in declared_weights(shapes).items() if layers else ():
        if path.startswith(POOLER_PATH):
            index, parameter = path.removeprefix(POOLER_PATH).split(".")
            layer = layers[int(index)]
            name = f"{layer.folder}/{_STORED_NAMES[layer.kind][parameter]}"
            pieces.append(Piece(name, weight.shape, transposed=False, path=path, leaf=leaf, start=(0,) * weight.ndim))
    return pieces


def pooler_readers(shapes: Any, checkpoint: Checkpoint) -> dict[Piece, Callable[[], np.ndarray]]:
    """Returns a function that reads each of these weights, once all are known to fit."""
    files = {} if shapes.config.pooler is None else open_pooler_files(shapes.config.pooler.layers, checkpoint)
    readers: dict[Piece, Callable[[], np.ndarray]] = {}
    for piece in pooler_pieces(shapes):
        folder = piece.name.rpartition("/")[0]
        if piece.name not in files[folder]:
            raise ValueError(f"{checkpoint.name!r} has no tensor {piece.name}")
        files[folder].check(piece.name, piece.shape, implied_by=f"{folder}/config.json")
        readers[piece] = functools.partial(files[folder].read, piece.name)
    used = {piece.name for piece in readers}
    if unused := [name for tensors in files.values() for name in tensors if name not in used]:
        raise ValueError(f"{checkpoint.name!r} has the tensor {unused[0]}, which that module's config.json doesn't use")
    return readers


def open_pooler_files(layers: Sequence[PoolerLayerSpec], checkpoint: Checkpoint) -> dict[str, TensorFiles]:
    """Returns the tensors of each module that has any, by its folder."""
    files = {}
    for folder in (layer.folder for layer in layers if layer.kind in _STORED_NAMES):
        if not checkpoint.optional_files([f"{folder}/{WEIGHTS}"]):
            raise ValueError(
                f"{checkpoint.name!r} has no {folder}/{WEIGHTS}. A pytorch_model.bin in its place is a pickle, "
                "which can run code and is never loaded. If you trust it, load the model with sentence-transformers "
                "and call save_pretrained, which writes safetensors"
            )
        paths = checkpoint.weight_files(f"{folder}/{WEIGHTS}")
        files[folder] = TensorFiles(paths, functools.partial(posixpath.join, folder))
    return files


def by_pooler_file(tensors: Iterable[tuple[str, np.ndarray]]) -> dict[str, dict[str, np.ndarray]]:
    """Returns what each module's file holds, from tensors that are named as `pooler_pieces` names them."""
    files: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in tensors:
        folder, _, own_name = name.rpartition("/")
        files.setdefault(f"{folder}/{WEIGHTS}", {})[own_name] = tensor
    return files
