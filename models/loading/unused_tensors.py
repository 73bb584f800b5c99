"""A checkpoint's tensors that the model never loads, such as a tower for images. A save carries them over."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.tensor_files import TensorFiles, sample_digest
from ..family import Family
from .matching import TASK_HEAD, embedding_piece, open_tensors, plain_name, unwrapped
from .pieces import pieces_of, single_expert_pieces

_HEAD = "lm_head.weight"


class UnusedTensor(NamedTuple):
    name: str  # as it is saved
    digest: str  # of a sample, which tells whether a folder still holds this tensor
    source: Path | np.ndarray | None  # a checkpoint's folder, or the values; None: it is quantized or gone


type UnusedTensors = Mapping[str, UnusedTensor]  # by bare name


def find_unused(tensors: TensorFiles, shapes: Any, family: Family, folder: Path, is_quantized: bool) -> UnusedTensors:
    """Finds them among a checkpoint's tensors, and leaves their values there."""
    names = {bare: unwrapped(tensors.stored_name(bare)) for bare in tensors}
    spare = (name for name in names.values() if family.is_unused(name, shapes.config) or TASK_HEAD.search(name))
    names = {family.bare_name(name): name for name in spare}
    if not names:
        return {}
    pieces = [one for piece in pieces_of(shapes, family) for one in (piece, *single_expert_pieces(piece))]
    used = {piece.name.removesuffix(".weight") for piece in pieces}
    if _HEAD in names and shapes.config.tied_embeddings and tensors.are_equal(_HEAD, embedding_piece(pieces).name):
        del names[_HEAD]  # of a model that only pools; it would go stale when the embedding is updated
    names = {bare: name for bare, name in names.items() if bare not in used and _module_of(bare) not in used}
    # A quantized module's scales are of no use without its values.
    quantized = {_module_of(bare) for bare in names if is_quantized and not tensors.is_float(bare)}
    return {
        bare: UnusedTensor(name, tensors.digest(bare), None if _module_of(bare) in quantized else folder)
        for bare, name in names.items()
    }


def in_memory(unused: UnusedTensors, family: Family) -> UnusedTensors:
    """Reads the values of those that are in folders, which a training job may delete before it saves."""
    read = zip(unused.items(), read_unused(unused, family), strict=True)
    return {bare: one if one.source is values else one._replace(source=values) for (bare, one), (_, values) in read}


def given_by_name(weights: Mapping[Any, Any], unused: UnusedTensors, family: Family) -> UnusedTensors:
    """Copies the new values that an update by checkpoint names has for any of `unused`."""
    given = {}
    for name, tensor in weights.items():
        if (bare := plain_name(str(name), family)) in unused and unused[bare].source is not None:
            values = np.array(tensor, order="C")
            given[bare] = UnusedTensor(unused[bare].name, sample_digest(values), values)
    return given


def with_parts_of(earlier: UnusedTensors, later: UnusedTensors) -> UnusedTensors:
    """Replaces whole parts, such as a tower, since two checkpoints may name the tensors in one differently."""
    replaced = set(map(_part_of, later))
    return {**{bare: one for bare, one in earlier.items() if _part_of(bare) not in replaced}, **later}


def read_unused(unused: UnusedTensors, family: Family) -> Iterator[tuple[str, np.ndarray | None]]:
    """Yields each one's name and values. Those are None if it is quantized, or no longer in its folder."""

    @functools.cache
    def open_folder(folder: Path) -> TensorFiles:
        with contextlib.suppress(ValueError):
            return open_tensors(Checkpoint(folder).weight_files(), family)
        return TensorFiles([])

    for bare, (name, digest, source) in unused.items():
        if isinstance(source, Path):
            tensors = open_folder(source)
            yield name, tensors.read(bare) if bare in tensors and tensors.digest(bare) == digest else None
        else:
            yield name, source


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _part_of(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]
