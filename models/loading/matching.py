"""Matches a checkpoint's tensors with those that a model needs, and says what to do where they differ."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..decoder import Decoder
from ..family import Family
from .advice import GATHER_ADVICE
from .layout import Piece
from .quantized.cache_scales import CACHE_SCALE
from .quantized.stored import StoredMatrix
from .tensor_files import TensorFiles

logger = logging.getLogger("jax_runner")

# What torch.compile, FSDP and activation checkpointing put anywhere in a name, and DDP, PEFT and TRL in front of it.
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.)+")
_EMBEDDING = "embedding.weight"
_HEAD = "head.weight"
_UNDECLARED = (
    "; it is quantized in a way that config.json's quantization_config doesn't describe. If another file has that, "
    'such as quantize_config.json, pass its fields and the quant_method in hf_overrides={"quantization_config": ...}'
)


def unwrapped(stored_name: str) -> str:
    """Without what a trainer's wrappers added."""
    return _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", stored_name))


def plain_name(stored_name: str, family: Family) -> str:
    return family.bare_name(unwrapped(stored_name))


def open_tensors(files: list[Path], family: Family) -> TensorFiles:
    tensors = TensorFiles(files, family.bare_name)
    for name in list(tensors):
        tensors.add_alias(plain_name(tensors.stored_name(name), family), name)
    return tensors


def tied_head(model: Any, family: Family) -> str | None:
    """The name of a tensor that a checkpoint may hold as a copy of the embedding."""
    is_tied = isinstance(model, Decoder) and model.config.generates and model.config.tied_embeddings
    if is_tied and (head := family.sources(model.config).get("head")):
        return f"{head[0].name}.weight"
    return None


def embedding_piece(pieces: Iterable[Piece]) -> Piece:
    return next(piece for piece in pieces if piece.path == _EMBEDDING)


def match_pieces(
    tensors: TensorFiles, matrices: Mapping[Piece, StoredMatrix | None], model: Any, family: Family
) -> list[Piece]:
    """The pieces that the checkpoint holds. The others are biases, which stay zero."""
    pieces = list(matrices)
    head = tied_head(model, family)
    if head is not None and head in tensors:
        tensors.add_alias(embedding_piece(pieces).name, head)  # of two tied tensors, some writers keep only the head

    absent = _absent_biases(tensors, pieces) if isinstance(model, Decoder) else {}
    held = [piece for piece in pieces if piece.name not in absent]
    names = [name for name in tensors if CACHE_SCALE.search(name)]
    for piece in held:
        if (matrix := matrices[piece]) is not None:
            names += matrix.check(tensors)
            continue
        try:
            tensors.check(piece.name, piece.shape)
        except ValueError as error:
            raise ValueError(f"{error}{_advice(tensors, piece, pieces)}") from None
        names.append(piece.name)

    used = {tensors.stored_name(name) for name in names if name in tensors}
    if head is not None:
        used.add(tensors.stored_name(head))
    stored_names = dict.fromkeys(map(tensors.stored_name, tensors))
    if unused := [name for name in stored_names if name not in used and not family.is_unused(name, model.config)]:
        logger.warning("the model that config.json describes does not use the stored %s", _some(unused))
    if absent:
        logger.warning("the checkpoint lacks %s; as in transformers, such a bias is zero", _some([*absent.values()]))
    if tensors.repeated:
        logger.warning("several shards hold %s; as in transformers, the last shard counts", _some(tensors.repeated))
    return held


def _absent_biases(tensors: TensorFiles, pieces: list[Piece]) -> dict[str, str]:
    """From bare to stored names, of the biases that no layer has. One that only some layers lack was lost."""

    def kind(piece: Piece) -> str:
        return re.sub(r"\.\d+\.", ".", piece.name)

    biases = [piece for piece in pieces if piece.name.endswith(".bias")]
    held_kinds = {kind(piece) for piece in biases if piece.name in tensors}
    return {piece.name: tensors.stored_name(piece.name) for piece in biases if kind(piece) not in held_kinds}


def _advice(tensors: TensorFiles, piece: Piece, pieces: list[Piece]) -> str:
    """For a tensor that is missing or doesn't fit."""
    if piece.name in tensors:
        if not tensors.is_float(piece.name):
            return _UNDECLARED
        shape = tensors.shape(piece.name)
        if shape == piece.shape:
            return ""
        if 0 in shape or len(shape) < len(piece.shape):
            return f"; {GATHER_ADVICE}"
        if piece.path == _EMBEDDING and shape[1:] == piece.shape[1:]:
            return f'; if the vocabulary was resized, pass hf_overrides={{"vocab_size": {shape[0]}}}'
        return "; use the config.json that was saved with these weights, or correct it with hf_overrides"
    if any(".base_layer." in name for name in tensors):
        return "; it holds a PEFT model with its adapter unmerged, so save the result of merge_and_unload() instead"
    if any(name in tensors for name in quantized_names(piece)):
        return _UNDECLARED
    if piece.path == _HEAD:
        return '; if the model shares its embedding with its head, pass hf_overrides={"tie_word_embeddings": True}'
    if not any(other.name in tensors for other in pieces):
        names = _some([tensors.stored_name(name) for name in tensors] or ["nothing"])
        return f"; it holds {names}, so save the model itself, unwrapped, with transformers' save_pretrained"
    return "; check that the save finished, and that config.json belongs to these weights"


def quantized_names(piece: Piece) -> list[str]:
    return [f"{piece.name}_packed", f"{piece.name}_blocks", f"{piece.name.removesuffix('.weight')}.qweight"]


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
