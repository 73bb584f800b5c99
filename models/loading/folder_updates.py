"""New weights for a model from a checkpoint's folder. Each tensor is read only when its turn comes."""

import dataclasses
import functools

import numpy as np

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.sentence_transformers import sentence_files
from ..config import ModelConfig
from ..family import Family, RawConfig
from ..layers.quantized import scheme_of
from ..quantization.config import read_quantization_config
from ..registry import apply_overrides, read_config
from .layout import Piece, WeightLayout
from .matching import embedding_piece, open_tensors, tied_head
from .origin import Origin
from .pooler_weights import pooler_readers
from .quantized.cache_scales import has_cache_scales
from .quantized.stored import StoredMatrix, stored_pieces
from .quantized.writes import runs_in
from .updates import Update
from .weights import piece_readers


def read_folder_updates(checkpoint: Checkpoint, layout: WeightLayout, family: Family) -> list[Update]:
    """Raises if any name, shape or type is wrong. The folder must hold the whole model."""
    raw_config = checkpoint.config()
    quantization = read_quantization_config(family.text_config(raw_config) or raw_config)
    if quantization is None and (origin := layout.shapes.config.origin) is not None:  # it may be from hf_overrides
        quantization = read_quantization_config(origin.text_config)
    tensors = open_tensors(checkpoint.weight_files(), family)
    readers = piece_readers(layout, family, tensors, quantization)
    matrices = stored_pieces(layout.shapes, family, quantization, tensors)
    if not has_cache_scales(tensors):  # so the model keeps its own
        readers = {piece: read for piece, read in readers.items() if piece in matrices}
    for piece, matrix in matrices.items():
        _check_scheme(layout, piece, matrix)
    head = tied_head(layout.shapes, family)
    if head is not None and head in tensors and not tensors.are_equal(head, embedding_piece(matrices).name):
        raise ValueError(f"{checkpoint.name!r} has a head that differs from its embedding, and this model ties the two")
    readers |= pooler_readers(layout.shapes, checkpoint)
    if (origin := layout.shapes.config.origin) is not None:
        _check_config(checkpoint, origin, family)
        _check_modules(checkpoint, origin)
    absent_biases = {piece: functools.partial(np.zeros, piece.shape, np.float32) for piece in matrices.keys() - readers}
    return [Update(piece.leaf, read, piece) for piece, read in (*readers.items(), *sorted(absent_biases.items()))]


def _check_config(checkpoint: Checkpoint, origin: Origin, family: Family) -> None:
    """An update brings only weights, which would compute something else under another config."""
    stored = apply_overrides(origin.stored_config, {})
    overrides = {name: value for name, value in origin.text_config.items() if stored.get(name) != value}
    theirs = apply_overrides(checkpoint.config(), {}) | overrides
    differing = sorted(
        name for name in {*theirs, *origin.text_config} if theirs.get(name) != origin.text_config.get(name)
    )
    if not differing:
        return

    def describe(fields: RawConfig) -> ModelConfig:
        config = family.configure(read_config(family, fields), "float32")
        return dataclasses.replace(config, max_positions=None, tied_embeddings=False)

    if describe(theirs) != describe(origin.text_config):
        raise ValueError(
            f"the config.json of {checkpoint.name!r} describes another model than this one (it differs in "
            f"{', '.join(differing):.200}); build a new LLM from that folder"
        )


def _check_modules(checkpoint: Checkpoint, origin: Origin) -> None:
    own = origin.held_files or sentence_files(origin.checkpoint)
    for name in sentence_files(checkpoint):
        if name.endswith(".safetensors") and name not in own and (checkpoint.folder / name).is_file():
            raise ValueError(f"{checkpoint.name!r} has {name}, a module that this model lacks; build a new LLM from it")


def _check_scheme(layout: WeightLayout, piece: Piece, matrix: StoredMatrix | None) -> None:
    weight = layout.weights[piece.leaf]
    scheme = scheme_of(weight)
    if scheme is None or all(run.is_plain for run in runs_in(weight, piece._replace(shape=piece.model_shape))):
        return
    stored = None if matrix is None else matrix.format.scheme
    if stored != scheme and not (stored is None and scheme.kind == "fp8"):
        raise ValueError(
            f"the folder's {piece.name} is {stored or 'in another form'}, and this model keeps it in {scheme}"
        )
