"""Matches a checkpoint's tensors with those that a model needs, and says what to do where they differ."""

import difflib
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.advice import GATHER_ADVICE
from ..checkpoint.tensor_files import TensorFiles
from ..config import ModelConfig
from ..decoder import Decoder
from ..families import BUILT_IN
from ..family import Family
from .layout import Piece
from .quantized.cache_scales import CACHE_SCALE
from .quantized.stored import StoredMatrix

logger = logging.getLogger("jax_runner")

# What torch.compile, FSDP and activation checkpointing put anywhere in a name, and DDP, PEFT and TRL in front of it.
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.)+")
_EMBEDDING = "embedding.weight"
_HEAD = "head.weight"
TASK_HEAD = re.compile(r"(^|\.)(score|classifier|qa_outputs)\.")
_TASK_NAME = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]")  # in the name of an architecture
# TRL's critic and GPT-2's second head sit beside the output head, and change none of its logits.
_TRAINING_HEAD = re.compile(r"(^|\.)(v_head|multiple_choice_head)\.summary\.")
_DEPTH_FIELDS = ("num_hidden_layers", "n_layer", "encoder_layers", "decoder_layers")
_UNMERGED_ADVICE = "it holds a PEFT model with its adapter unmerged, so save the result of merge_and_unload() instead"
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

    absent = _absent_biases(tensors, pieces, family)
    held = [piece for piece in pieces if piece.name not in absent]
    names = [name for name in tensors if CACHE_SCALE.search(name)]
    for piece in held:
        if (matrix := matrices[piece]) is not None:
            names += matrix.check(tensors)
            continue
        try:
            tensors.check(piece.name, piece.shape)
        except ValueError as error:
            raise ValueError(f"{error}{_advice(tensors, piece, pieces, family)}") from None
        names.append(piece.name)

    used = {tensors.stored_name(name) for name in names if name in tensors}
    if head is not None:
        used.add(tensors.stored_name(head))
    stored_names = dict.fromkeys(map(tensors.stored_name, tensors))
    if unused := [name for name in stored_names if name not in used and not _is_spare(name, model.config, family)]:
        raise ValueError(
            f"the checkpoint holds {_some(unused)}, which the model that config.json describes does not use; "
            f"{_unused_advice(unused[0], family)}"
        )
    if tensors.repeated:
        logger.warning("several shards hold %s; as in transformers, the last shard counts", _some(tensors.repeated))
    return held


def _absent_biases(tensors: TensorFiles, pieces: list[Piece], family: Family) -> set[str]:
    """Returns the names of the optional biases, if no layer has one. One that only some layers lack was lost."""
    pattern = family.optional_biases
    names = {piece.name for piece in pieces if pattern is not None and re.search(pattern, piece.name)}
    return set() if any(name in tensors for name in names) else names


def _is_spare(name: str, config: ModelConfig, family: Family) -> bool:
    """Whether the model that the user asks for is whole without this tensor."""
    stored_config = {} if config.origin is None else config.origin.stored_config
    if TASK_HEAD.search(name) and not re.search(family.unused_tensors, name):
        if config.pooler is not None and config.pooler.num_labels is not None:
            return False  # it is a part of the head that is to run
        # A checkpoint that names another task generates only where the user has asked for that.
        names_a_task = any(_TASK_NAME.search(str(one)) for one in stored_config.get("architectures") or ())
        return not config.generates or names_a_task
    if config.origin is not None and re.search(r"\.\d+\.", name):
        before = stored_config.get("text_config") or stored_config
        after = config.origin.text_config
        if any(field in after and after[field] != before.get(field) for field in _DEPTH_FIELDS):
            return True  # hf_overrides has cut the model short
    return _TRAINING_HEAD.search(name) is not None or family.is_unused(name, config)


def _unused_advice(name: str, family: Family) -> str:
    if "lora_" in name:
        return _UNMERGED_ADVICE
    if TASK_HEAD.search(name):
        advice = 'if it is a classifier, "architectures" in config.json must name its class, or pass convert="classify"'
    elif family not in BUILT_IN:
        return "give it a place in the family's `sources` or `build`, or list it in the family's `unused_tensors`"
    else:
        advice = "use the config.json that was saved with these weights"
    return f"{advice}. If it is a leftover, transformers' from_pretrained and save_pretrained will drop it"


def _advice(tensors: TensorFiles, piece: Piece, pieces: list[Piece], family: Family) -> str:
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
        return f"; {_UNMERGED_ADVICE}"
    if any(name in tensors for name in quantized_names(piece)):
        return _UNDECLARED
    if family not in BUILT_IN:
        similar = [name for name in tensors if name.endswith(f".{piece.name}")]
        similar = similar or difflib.get_close_matches(piece.name, list(tensors), n=1, cutoff=0)
        nearest = f", and its nearest name is {tensors.stored_name(similar[0])}" if similar else ""
        return f"{nearest}; check the family's `prefixes` and `sources`, and the names of its modules"
    if piece.path == _HEAD:
        return '; if the model shares its embedding with its head, pass hf_overrides={"tie_word_embeddings": True}'
    if not any(other.name in tensors for other in pieces):
        names = _some([tensors.stored_name(name) for name in tensors] or ["nothing"])
        return f"; it holds {names}, so save the model itself, unwrapped, with transformers' save_pretrained"
    if piece.name.endswith(".bias"):
        return "; if the model was trained without this bias, turn it off in config.json, or store zeros for it"
    return "; check that the save finished, and that config.json belongs to these weights"


def quantized_names(piece: Piece) -> list[str]:
    return [f"{piece.name}_packed", f"{piece.name}_blocks", f"{piece.name.removesuffix('.weight')}.qweight"]


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
