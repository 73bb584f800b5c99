"""Reads a PEFT adapter, checks it against the model, and lays it out as the device holds it."""

import dataclasses
import hashlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..checkpoint.checkpoint import ADAPTER_CONFIG, SENTENCE_MODULES, Checkpoint
from ..config import ModelConfig
from ..family import Family
from ..layers.pooler import PoolerSpec
from ..loading.matching import open_pooler_files
from ..loading.slices import WeightSlice
from ..loading.task import TaskOptions, with_pooler
from .peft_config import MERGE_ADVICE, AdapterConfig
from .targets import EMBEDDINGS, HEADS, LARGE_TABLES, AdapterTargets
from .tensors import AdapterTensors, Table, WholeWeights, lora_names

logger = logging.getLogger("jax_runner")

_ON_EXPERTS = re.compile(r"\.(experts|router|gate|shared_expert_gate|block_sparse_moe)\.")
_ON_A_CLASSIFIER = re.compile(r"(score|classifier)\.")


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter's weights in NumPy arrays, by the path of the model's weight that each changes."""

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
        """Reads an adapter. `base_files` hold the engine's embedding and head, and are empty if no files do."""
        model = self.shapes.config
        config = AdapterConfig.read(source, is_tied=model.generates and model.tied_embeddings)
        _check_same_pooling(source, model, self.family)
        tensors = AdapterTensors(source, self.family, config)
        classifier = (target for target in self.targets.tables if target.path.startswith("score"))
        if any(tensors.whole(target).keys() - {"base_layer"} for target in classifier):
            config.note_stored_classifier()
        modules = {target: tensors.trainers_name(target) for target in self.targets.matrices}
        held = [target for target in modules if any(name in tensors for name in lora_names(target))]
        tensors.claim(*(name for target in held for name in lora_names(target)))
        targeted = [target for target, module in modules.items() if _is_targeted(config, target, module, held)]
        with_lora = {modules[target] for target in targeted}
        base = [model.origin.checkpoint.header(path) for path in base_files]
        whole = WholeWeights(tensors, config, model.dtype, self.family, self.targets, with_lora, base)
        vectors = whole.vectors()
        tables = whole.tables()
        self._check_unclaimed(tensors, config)
        applied = _applied(config, modules, held, targeted)
        if whole.skipped:
            logger.warning("as PEFT does, skipping the adapter's %s, which fits no module", _some(whole.skipped))
        if (rank := max((config.rank(modules[target]) for target in applied), default=0)) > self.max_rank:
            raise ValueError(
                f"it has rank {rank}, above max_lora_rank={self.max_rank}; build the LLM with max_lora_rank={rank}"
            )
        for target in held:
            _check_shapes(tensors, target, config.rank(modules[target]))

        stacks = self.targets.blank_stacks(self.shapes, self.max_rank)
        for target in applied:
            self._place(stacks[target.path], tensors, target, config.scale(modules[target]))
        for target, values in vectors.items():
            *layer, first = target.start
            stacks[target.path][*layer, first : first + len(values)] = values
        return Adapter(_digest(stacks, tables), stacks, tables)

    def _check_unclaimed(self, tensors: AdapterTensors, config: AdapterConfig) -> None:
        """Raises if a tensor that fits no target could make a difference to this model's results."""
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

    def _place(self, stack: Any, tensors: AdapterTensors, target: WeightSlice, scale: float) -> None:
        shrink, expand = stack
        name_a, name_b = lora_names(target)
        lora_a = tensors.read_as(name_a, shrink.dtype)
        lora_b = tensors.read_as(name_b, expand.dtype, scale)
        if target.path in EMBEDDINGS:  # A has a column for each of the table's rows
            lora_a, lora_b = lora_b.T, lora_a.T
        *layer, row, _ = target.start
        rows, rank = lora_b.shape
        first = self.targets.first_rows[target.path].index(row) * self.max_rank
        shrink[*layer, first : first + rank] = lora_a
        expand[*layer, row : row + rows, first : first + rank] = lora_b


def _is_targeted(config: AdapterConfig, target: WeightSlice, module: str, held: list[WeightSlice]) -> bool:
    if config.ties_lora and target.path in LARGE_TABLES:
        return True
    if not config.has_targets:
        return target in held
    return config.targets(module, is_inner_linear=target.path not in (*EMBEDDINGS, *HEADS))


def _applied(
    config: AdapterConfig, modules: Mapping[WeightSlice, str], held: list[WeightSlice], targeted: list[WeightSlice]
) -> list[WeightSlice]:
    """Returns the targets that get LoRA. PEFT goes by the config, where that and the tensors disagree."""
    if not config.has_targets:
        config.check_default_targets([modules[target] for target in held])
    applied = [target for target in held if target in targeted]
    untargeted = [modules[target] for target in held if target not in applied]
    absent = [modules[target] for target in targeted if target not in applied]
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


def _check_shapes(tensors: AdapterTensors, target: WeightSlice, rank: int) -> None:
    """Checks the shapes of A and B, whose layout is the same whatever fan_in_fan_out says."""
    rows, columns = target.model_shape
    name_a, name_b = lora_names(target)
    if target.path in EMBEDDINGS:
        tensors.check_shape(name_a, (rank, rows), target, row_axis=1)
        tensors.check_shape(name_b, (columns, rank), target)
    else:
        tensors.check_shape(name_a, (rank, columns), target)
        tensors.check_shape(name_b, (rows, rank), target, row_axis=0)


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


def _check_same_pooling(adapter: Checkpoint, config: ModelConfig, family: Family) -> None:
    """Raises if sentence-transformers would make other vectors or scores from the adapter's folder than the model."""
    if config.pooler is None or config.origin is None or not adapter.has(SENTENCE_MODULES):
        return
    task = TaskOptions("pooling", "embed" if config.pooler.num_labels is None else "classify")
    theirs = with_pooler(config, family, config.origin.text_config, adapter, task, has_head=lambda: False).pooler
    assert theirs is not None
    own_traits, their_traits = _traits(config.pooler), _traits(theirs)
    differing = [name for name in own_traits if own_traits[name] != their_traits[name]]
    if differing := differing or _changed_weights(theirs, config.origin.checkpoint, adapter):
        raise ValueError(
            f"its sentence-transformers' files differ from the model's in {differing[0]}, and all adapters share the "
            f"model's. Copy its {SENTENCE_MODULES}, the modules' folders and its sentence-transformers configs into a "
            "copy of the base model, and load that as the model"
        )


def _traits(pooler: PoolerSpec) -> dict[str, Any]:
    prompts = {name: text for name, text in pooler.prompts if text}
    return {
        "their pooling": (pooler.methods, pooler.include_prompt or not prompts),
        "the modules after the pooling": pooler.layers,
        "their activation": (pooler.activation, pooler.use_activation),
        "their prompts": (prompts, prompts.get(pooler.default_prompt_name or ""), pooler.needs_chat_template),
        "do_lower_case": pooler.lowercases,
        "truncate_dim": pooler.truncate_dim,
        "similarity_fn_name": pooler.similarity,
    }


def _changed_weights(pooler: PoolerSpec, base: Checkpoint, adapter: Checkpoint) -> list[str]:
    """Returns the names of the Dense modules' tensors that differ. sentence-transformers trains those too."""
    own, theirs = (open_pooler_files(pooler.layers, source) for source in (base, adapter))
    return [
        name
        for folder, tensors in own.items()
        for name in tensors
        if name not in theirs[folder] or not np.array_equal(tensors.read(name), theirs[folder].read(name))
    ]
