"""Reads PEFT's LoRA adapters, and lays them out as the device holds them."""

import dataclasses
import hashlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..checkpoint.checkpoint import Checkpoint
from ..family import Family
from ..loading.layout import Piece
from .peft_config import ADAPTER_CONFIG, MERGE_ADVICE, AdapterConfig
from .pooling import check_same_pooling
from .targets import EMBEDDINGS, HEADS, LARGE_TABLES, AdapterTargets
from .tensors import AdapterTensors, lora_names
from .whole_weights import Table, WholeWeights

logger = logging.getLogger("jax_runner")

_ON_EXPERTS = re.compile(r"\.(experts|router|gate|shared_expert_gate|block_sparse_moe)\.")
_ON_A_CLASSIFIER = re.compile(r"(score|classifier)\.")


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """Its arrays are NumPy's, and go by the path of the model's weight."""

    key: bytes  # a hash of its weights
    stacks: Mapping[str, Any]  # as in `AdapterTargets.stack_shapes`
    tables: Mapping[str, Table]  # only those that it has
    num_places: int | None = None  # how many of the device's first LoRA indices have room for it; None: all


@dataclasses.dataclass(frozen=True)
class AdapterReader:
    shapes: Any  # of the whole model
    family: Family
    targets: AdapterTargets
    max_rank: int

    def read(self, source: Checkpoint, base_files: list[Path]) -> Adapter:
        """`base_files` hold the engine's embedding and head. The list is empty if no files do."""
        model = self.shapes.config
        config = AdapterConfig.read(source, is_tied=model.generates and model.tied_embeddings)
        check_same_pooling(source, model, self.family)
        tensors = AdapterTensors(source, self.family, config)
        classifier = (piece for piece in self.targets.tables if piece.path.startswith("score"))
        if any(tensors.whole(piece).keys() - {"base_layer"} for piece in classifier):
            config.note_stored_classifier()
        modules = {piece: tensors.trainers_name(piece) for piece in self.targets.matrices}
        held = [piece for piece in modules if any(name in tensors for name in lora_names(piece))]
        tensors.claim(*(name for piece in held for name in lora_names(piece)))
        targeted = [piece for piece, module in modules.items() if _is_targeted(config, piece, module, held)]
        with_lora = {modules[piece] for piece in targeted}
        whole = WholeWeights(tensors, config, model.dtype, self.family, self.targets, with_lora, base_files)
        vectors = whole.vectors()
        tables = whole.tables()
        self._check_unclaimed(tensors, config)
        applied = _applied(config, modules, held, targeted)
        if whole.skipped:
            logger.warning("as PEFT does, skipping the adapter's %s, which fits no module", _some(whole.skipped))
        if (rank := max((config.rank(modules[piece]) for piece in applied), default=0)) > self.max_rank:
            raise ValueError(
                f"it has rank {rank}, above max_lora_rank={self.max_rank}; build the LLM with max_lora_rank={rank}"
            )
        for piece in held:
            _check_shapes(tensors, piece, config.rank(modules[piece]))

        stacks = self.targets.blank_stacks(self.shapes, self.max_rank)
        for piece in applied:
            self._place(stacks[piece.path], tensors, piece, config.scale(modules[piece]))
        for piece, values in vectors.items():
            *layer, first = piece.start
            stacks[piece.path][*layer, first : first + len(values)] = values
        return Adapter(_digest(stacks, tables), stacks, tables)

    def _check_unclaimed(self, tensors: AdapterTensors, config: AdapterConfig) -> None:
        """The tensors that fit none of the targets must make no difference to this model's results."""
        skipped = []
        for name in tensors.unclaimed:
            stored = tensors.stored_name(name)
            is_spare_head = name.startswith("lm_head.") and not self.shapes.config.generates
            if is_spare_head or re.search(self.family.unused_tensors, name):
                skipped.append(stored)
            else:
                raise ValueError(f"it has the tensor {stored}; {self._unsupported_reason(name, config)}")
        if skipped:
            logger.warning("skipping the adapter's %s, which text doesn't use", _some(skipped))

    def _unsupported_reason(self, name: str, config: AdapterConfig) -> str:
        if _ON_EXPERTS.search(name):
            return f"adapters on experts and routers are not supported. {MERGE_ADVICE}"
        if _ON_A_CLASSIFIER.match(name) and "score.weight" not in self.targets.leaves:
            return (
                "it is for a classifier, and this model is none. Load the base model with transformers' "
                "AutoModelForSequenceClassification and the adapter's num_labels, save it, and load that as the model"
            )
        if name.endswith((".weight", ".bias")) and ".lora_" not in name:
            kinds = "embeddings, heads, norms and the biases of attention and MLP projections"
            return f"an adapter can replace only this model's {kinds}{config.base_note}. {MERGE_ADVICE}"
        return (
            "only LoRA weights of this model's attention and MLP projections, embeddings and head are supported. "
            f"Check that it was trained on this model{config.base_note}. {MERGE_ADVICE}"
        )

    def _place(self, stack: Any, tensors: AdapterTensors, piece: Piece, scale: float) -> None:
        shrink, expand = stack
        name_a, name_b = lora_names(piece)
        lora_a = tensors.read_as(name_a, shrink.dtype)
        lora_b = tensors.read_as(name_b, expand.dtype, scale)
        if piece.path in EMBEDDINGS:  # A has a column for each of the table's rows
            lora_a, lora_b = lora_b.T, lora_a.T
        *layer, row, _ = piece.start
        rows, rank = lora_b.shape
        first = self.targets.first_rows[piece.path].index(row) * self.max_rank
        shrink[*layer, first : first + rank] = lora_a
        expand[*layer, row : row + rows, first : first + rank] = lora_b


def _is_targeted(config: AdapterConfig, piece: Piece, module: str, held: list[Piece]) -> bool:
    if config.ties_lora and piece.path in LARGE_TABLES:
        return True
    if not config.has_targets:
        return piece in held
    return config.targets(module, is_inner_linear=piece.path not in (*EMBEDDINGS, *HEADS))


def _applied(
    config: AdapterConfig, modules: Mapping[Piece, str], held: list[Piece], targeted: list[Piece]
) -> list[Piece]:
    """Returns the pieces that get LoRA. PEFT goes by the config, where that and the tensors disagree."""
    if not config.has_targets:
        config.check_default_targets([modules[piece] for piece in held])
    applied = [piece for piece in held if piece in targeted]
    untargeted = [modules[piece] for piece in held if piece not in applied]
    absent = [modules[piece] for piece in targeted if piece not in applied]
    if untargeted and not applied:
        raise ValueError(
            f"{ADAPTER_CONFIG} targets none of the modules that it has weights for, such as {untargeted[0]}, so PEFT "
            "would apply none; correct its target_modules"
        )
    # PEFT would leave those as they start, or take a tied head's from the embedding.
    if absent and (config.starts_at_random or config.ties_lora):
        raise ValueError(
            f"it has no weights for {_some(absent)}, which {ADAPTER_CONFIG} targets; save the adapter again with PEFT"
        )
    if untargeted:
        logger.warning("skipping the adapter's %s, which %s doesn't target", _some(untargeted), ADAPTER_CONFIG)
    if absent:
        logger.warning("the adapter has no weights for %s, which %s targets", _some(absent), ADAPTER_CONFIG)
    return applied


def _check_shapes(tensors: AdapterTensors, piece: Piece, rank: int) -> None:
    """A and B have the same layout whatever the weight's, so fan_in_fan_out makes no difference."""
    rows, columns = piece.model_shape
    name_a, name_b = lora_names(piece)
    if piece.path in EMBEDDINGS:
        tensors.check_shape(name_a, (rank, rows), piece, row_axis=1)
        tensors.check_shape(name_b, (columns, rank), piece)
    else:
        tensors.check_shape(name_a, (rank, columns), piece)
        tensors.check_shape(name_b, (rows, rank), piece, row_axis=0)


def _digest(stacks: Mapping[str, Any], tables: Mapping[str, Table]) -> bytes:
    digest = hashlib.sha256()
    arrays = jax.tree.leaves(stacks)
    for path, table in tables.items():
        digest.update(repr((path, None if table.rows is None else table.rows.tolist())).encode())
        arrays.append(table.values)
    for array in arrays:
        digest.update(array.view(np.uint8).data)
    return digest.digest()


def _some(names: list[str]) -> str:
    return f"{names[0]} (of {len(names)} in all)"
