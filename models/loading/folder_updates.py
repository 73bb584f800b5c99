"""New weights for a model from a checkpoint's folder. Each tensor is read only when its turn comes."""

import functools

import numpy as np

from ..family import Family
from ..layers.quantized import scheme_of
from ..quantization.config import read_quantization_config
from .checkpoint import Checkpoint
from .layout import Piece, WeightLayout
from .matching import embedding_piece, open_tensors, tied_head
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
    absent_biases = {piece: functools.partial(np.zeros, piece.shape, np.float32) for piece in matrices.keys() - readers}
    return [Update(piece.leaf, read, piece) for piece, read in (*readers.items(), *sorted(absent_biases.items()))]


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
