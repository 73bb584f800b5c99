"""Reads PEFT's LoRA adapters, and lays them out as the device holds them."""

import dataclasses
import hashlib
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..decoder import Decoder
from ..family import Family
from ..layers.axes import named_modules
from ..layers.linear import Linear, LoRAWeights
from ..model import declared_weights
from .adapter_config import ADAPTER_CONFIG, MERGE_ADVICE, AdapterConfig
from .advice import GATHER_ADVICE
from .checkpoint import Checkpoint
from .layout import Piece
from .matching import open_tensors, plain_name, tied_head
from .pieces import pieces_of
from .tensor_files import TensorFiles

logger = logging.getLogger("jax_runner")

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PICKLED_WEIGHTS = "adapter_model.bin"
# A state dict that was saved without PEFT's help still has the adapter's name in its keys.
_ADAPTER_NAME = re.compile(r"(\.lora_[AB])\.([^.]+)(\.weight)$")
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_ON_EXPERTS = re.compile(r"\.(experts|router|gate|shared_expert_gate|block_sparse_moe)\.")


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    key: bytes  # a hash of its weights
    stacks: Mapping[int, LoRAWeights]  # in NumPy, by the leaf that each adds to, and stacked as that leaf is


def adapted_pieces(shapes: Any, family: Family | None) -> list[Piece]:
    if family is None or type(shapes) is not Decoder:
        raise ValueError("enable_lora needs the built-in decoder, from a family whose checkpoints name its weights")
    linears = [(path, module) for path, module in named_modules(shapes) if isinstance(module, Linear)]
    paths = {f"{path}.weight" for path, linear in linears if linear.takes_lora}
    if not (pieces := [piece for piece in pieces_of(shapes, family) if piece.path in paths]):
        raise ValueError("enable_lora needs attention or MLP projections, and this model has none")
    return pieces


def first_rows(pieces: list[Piece], leaf: int) -> list[int]:
    """Of the checkpoint's modules that are fused in a weight."""
    return sorted({piece.start[1] for piece in pieces if piece.leaf == leaf})


@dataclasses.dataclass(frozen=True)
class AdapterReader:
    shapes: Any  # of the whole model
    family: Family
    pieces: list[Piece]  # those that an adapter may add to
    max_rank: int
    base_files: Callable[[], list[Path]] | None  # None if the model's weights came from no files

    def read(self, source: Checkpoint) -> Adapter:
        config = AdapterConfig.read(source, self.family)
        tensors = self._open_tensors(source)
        held = [piece for piece in self.pieces if any(name in tensors for name in _halves(piece))]
        self._check_other_tensors(tensors, held, config)
        modules = {piece: self._module_name(tensors, piece) for piece in held}
        applied = self._targeted(config, modules)
        if (rank := max((config.rank(modules[piece]) for piece in applied), default=0)) > self.max_rank:
            raise ValueError(
                f"it has rank {rank}, above max_lora_rank={self.max_rank}; build the LLM with max_lora_rank={rank}"
            )
        for piece, module in modules.items():
            _check_shapes(tensors, piece, config.rank(module), config)

        stacks = self._zero_stacks()
        for piece in applied:
            self._place(stacks[piece.leaf], tensors, piece, config.scale(modules[piece]), modules[piece])
        digest = hashlib.sha256()
        for halves in stacks.values():
            for half in halves:
                digest.update(half.view(np.uint8).data)
        return Adapter(digest.digest(), {leaf: LoRAWeights(*halves) for leaf, halves in stacks.items()})

    def _open_tensors(self, source: Checkpoint) -> TensorFiles:
        if (source.folder / _PICKLED_WEIGHTS).is_file() and not (source.folder / ADAPTER_WEIGHTS).is_file():
            raise ValueError(
                f"it has only {_PICKLED_WEIGHTS}, a pickle, which can run code and is never loaded. If you trust it, "
                "load it with PEFT and call save_pretrained(folder, safe_serialization=True)"
            )
        files = source.weight_files(ADAPTER_WEIGHTS)
        stored_names = list(TensorFiles(files))
        if not stored_names:
            raise ValueError(f"{ADAPTER_WEIGHTS} holds no tensors; {GATHER_ADVICE}")
        adapter_names = {match[2] for match in map(_ADAPTER_NAME.search, stored_names) if match}
        if len(adapter_names) > 1:
            raise ValueError(
                f"it holds the adapters {sorted(adapter_names)!r:.200}; save each with PEFT's save_pretrained"
            )
        return TensorFiles(files, lambda name: plain_name(_ADAPTER_NAME.sub(r"\1\3", name), self.family))

    def _check_other_tensors(self, tensors: TensorFiles, held: list[Piece], config: AdapterConfig) -> None:
        """Those that aren't LoRA weights of a projection must make no difference to text."""
        used = {name for piece in held for name in _halves(piece)}
        others = [name for name in tensors if name not in used and not _TRAINING_STATE.search(name)]
        embeddings = self._embeddings()
        skipped = []
        copies = []
        for name in others:
            stored = tensors.stored_name(name)
            if re.search(self.family.unused_tensors, name):
                skipped.append(stored)
            elif name in embeddings:
                copies.append(name)
            elif _ON_EXPERTS.search(name):
                raise ValueError(
                    f"it has the tensor {stored}; adapters on experts and routers are not supported. {MERGE_ADVICE}"
                )
            elif name.endswith(".bias") and config.bias != "none":
                raise ValueError(
                    f"{ADAPTER_CONFIG} has bias={config.bias!r}; training biases is not supported. {MERGE_ADVICE}"
                )
            else:
                raise ValueError(
                    f"it has the tensor {stored}; only LoRA weights of this model's attention and MLP projections are "
                    f"supported. Check that it was trained on this model{config.base_note}. {MERGE_ADVICE}"
                )
        for name in copies:
            self._check_copy(tensors, name, embeddings[name])
        if skipped:
            logger.warning("skipping the adapter's %s, which text doesn't use", _some(skipped))

    def _embeddings(self) -> dict[str, list[str]]:
        """For the embedding and the head, the names that a checkpoint may hold it under."""
        pieces = pieces_of(self.shapes, self.family)
        names = [piece.name for piece in pieces if piece.path in ("embedding.weight", "head.weight")]
        if head := tied_head(self.shapes, self.family):
            return {name: [*names, head] for name in (*names, head)}
        return {name: [name] for name in names}

    def _check_copy(self, tensors: TensorFiles, name: str, base_names: list[str]) -> None:
        """PEFT may save the embedding and the head beside an adapter, and loads them over the model's own."""
        fault = "which can't be compared with this model's"
        if self.base_files is not None:
            base = open_tensors(self.base_files(), self.family)
            base_name = next((one for one in base_names if one in base), None)
            fault = "which differs from this model's"
            if base_name is not None and base.shape(base_name) == tensors.shape(name):
                saved = tensors.read(name)
                # The trainer may have loaded the model in another type.
                if np.array_equal(base.read(base_name).astype(saved.dtype, copy=False), saved):
                    return
        raise ValueError(
            f"it holds the whole of {tensors.stored_name(name)}, {fault}. If it was neither trained nor resized, save "
            f"the adapter with save_embedding_layers=False. {MERGE_ADVICE}"
        )

    def _module_name(self, tensors: TensorFiles, piece: Piece) -> str:
        """As the trainer's model called it, which is what the config's patterns are written for."""
        stored = tensors.stored_name(next(name for name in _halves(piece) if name in tensors))
        module = plain_name(stored, dataclasses.replace(self.family, prefixes=())).partition(".lora_")[0]
        # Only a model that was compiled before PEFT got it has that wrapper in its modules' names.
        return f"_orig_mod.{module}" if "base_model.model._orig_mod." in stored else module

    def _targeted(self, config: AdapterConfig, modules: Mapping[Piece, str]) -> list[Piece]:
        """PEFT goes by the config, where that and the tensors disagree."""
        if not modules or not config.has_targets:
            return list(modules)
        first, first_module = next(iter(modules.items()))
        prefix = first_module.removesuffix(_bare_module(first))
        targeted = [piece for piece in self.pieces if config.targets(prefix + _bare_module(piece))]
        applied = [piece for piece in targeted if piece in modules]
        if not applied:
            # The tensors were likely renamed for another wrapper of the model, and the config wasn't.
            logger.warning("%s targets none of the adapter's modules, so all of them are applied", ADAPTER_CONFIG)
            return list(modules)
        if untargeted := [module for piece, module in modules.items() if piece not in applied]:
            logger.warning("skipping the adapter's %s, which %s doesn't target", _some(untargeted), ADAPTER_CONFIG)
        if absent := [prefix + _bare_module(piece) for piece in targeted if piece not in modules]:
            logger.warning("the adapter has no weights for %s, which %s targets", _some(absent), ADAPTER_CONFIG)
        return applied

    def _zero_stacks(self) -> dict[int, tuple[Any, Any]]:
        leaves = dict(declared_weights(self.shapes).values())
        stacks = {}
        for leaf in dict.fromkeys(piece.leaf for piece in self.pieces):
            layers, rows, columns = leaves[leaf].shape
            dtype = leaves[leaf].dtype
            width = len(first_rows(self.pieces, leaf)) * self.max_rank
            stacks[leaf] = np.zeros((layers, width, columns), dtype), np.zeros((layers, rows, width), dtype)
        return stacks

    def _place(
        self, stack: tuple[np.ndarray, np.ndarray], tensors: TensorFiles, piece: Piece, scale: float, module: str
    ) -> None:
        shrink, expand = stack
        lora_a, lora_b = map(tensors.read, _halves(piece))
        # Other requests multiply it by zero, so it would spoil theirs too.
        if not (np.isfinite(lora_a).all() and np.isfinite(lora_b).all()):
            raise ValueError(f"the adapter of {module} is not finite; its training diverged, so use an earlier save")
        with np.errstate(over="ignore", invalid="ignore"):
            lora_a = lora_a.astype(shrink.dtype)
            lora_b = (lora_b.astype(np.float32) * scale).astype(expand.dtype)
        if not (np.isfinite(lora_a).all() and np.isfinite(lora_b).all()):
            raise ValueError(
                f"the adapter of {module} is not finite in {shrink.dtype}; check lora_alpha, or use a wider dtype"
            )
        layer, row, _ = piece.start
        rows, rank = lora_b.shape
        first = first_rows(self.pieces, piece.leaf).index(row) * self.max_rank
        shrink[layer, first : first + rank] = lora_a
        expand[layer, row : row + rows, first : first + rank] = lora_b


def _bare_module(piece: Piece) -> str:
    return piece.name.removesuffix(".weight")


def _halves(piece: Piece) -> list[str]:
    return [f"{_bare_module(piece)}.lora_{half}.weight" for half in "AB"]


def _check_shapes(tensors: TensorFiles, piece: Piece, rank: int, config: AdapterConfig) -> None:
    """A and B have the same layout whatever the weight's, so fan_in_fan_out makes no difference."""
    rows, columns = piece.model_shape
    for name, shape in zip(_halves(piece), ((rank, columns), (rows, rank)), strict=True):
        try:
            tensors.check(name, shape, implied_by=f"{ADAPTER_CONFIG} with this model")
        except ValueError as error:
            if name not in tensors or tensors.shape(name) == shape:
                advice = "save the adapter again with PEFT"
            elif len(tensors.shape(name)) < 2 or 0 in tensors.shape(name):
                advice = GATHER_ADVICE
            else:
                advice = f"check its rank, and that it was trained on this model{config.base_note}"
            raise ValueError(f"{error}; {advice}") from None


def _some(names: list[str]) -> str:
    return f"{names[0]} (of {len(names)} in all)"
