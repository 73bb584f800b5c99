"""The tensors in a PEFT adapter's file: the names that PEFT gives them, and the whole weights among them."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from ..checkpoint.advice import GATHER_ADVICE
from ..checkpoint.checkpoint import ADAPTER_CONFIG, Checkpoint
from ..checkpoint.tensor_files import Header, TensorFiles
from ..family import Family
from ..loading.matching import open_tensors, plain_name
from ..loading.slices import WeightSlice
from .peft_config import AdapterConfig
from .targets import EMBEDDING, EMBEDDINGS, HEAD, HEADS, LARGE_TABLES, AdapterTargets

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_RESIZE_ADVICE = (
    "its vocabulary was resized, and all adapters share the model's. Save the base model after the same "
    "resize_token_embeddings, with the adapter's tokenizer, and load that as the model"
)
_PICKLED_WEIGHTS = "adapter_model.bin"
# A state dict that was saved without PEFT's help still has the adapter's name in its keys.
_ADAPTER_NAME = re.compile(
    r"(\.(?:lora_(?:embedding_)?[AB]|modules_to_save|trainable_tokens_delta))\.(?!weight$|bias$)([^.]+)"
)
_TRAINING_STATE = re.compile(r"\.(lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original)\b")
# What PEFT puts in the name of a whole parameter, where it has wrapped the module.
_WRAPPER = re.compile(r"\.(?:token_adapter\.)?(base_layer|original_module|modules_to_save)(?=\.)")

_FLOAT16_STEP = 2.0**-24  # a copy in float16 loses this much of the least values of a bfloat16 checkpoint
_COMPARED_ROWS = 1024  # at once


class AdapterTensors(TensorFiles):
    """An adapter's tensors by their bare names, with a record of those that no weight has claimed."""

    def __init__(self, source: Checkpoint, family: Family, config: AdapterConfig) -> None:
        super().__init__(_checked_headers(source), lambda name: _bare_name(name, family))
        self.unclaimed = dict.fromkeys(name for name in self if not _TRAINING_STATE.search(name))
        self._config = config
        self._wrapped: dict[str, dict[str, str]] = defaultdict(dict)
        self._prefixes: dict[str, str] = {}  # by a module's bare name
        for name in self:
            wrapper = _WRAPPER.search(name)
            self._wrapped[_WRAPPER.sub("", name)][wrapper[1] if wrapper else ""] = name
            stored = self.stored_name(name)
            prefixed = _bare_name(stored, dataclasses.replace(family, prefixes=()))
            # Only a model that was compiled before PEFT got it has that wrapper in its modules' names.
            compiled = "_orig_mod." if "base_model.model._orig_mod." in stored else ""
            module = re.split(r"\.(?:lora_|token_adapter\.|weight$|bias$)", _WRAPPER.sub("", name))[0]
            self._prefixes[module] = compiled + prefixed.removesuffix(name)
        in_layers = (prefix for module, prefix in self._prefixes.items() if re.match(r"(encoder\.)?\w+\.\d+\.", module))
        self._usual_prefix = next(in_layers, "".join(family.prefixes[:1]))

    def claim(self, *names: str) -> None:
        """Marks tensors as used."""
        for name in names:
            self.unclaimed.pop(name, None)

    def trainers_name(self, target: WeightSlice) -> str:
        """Returns what the trainer's model called a target's module, which the config's patterns are written for."""
        module = target.module
        is_head = target.path.rpartition(".")[0] + ".weight" in HEADS
        return self._prefixes.get(module, "" if is_head else self._usual_prefix) + module

    def whole(self, target: WeightSlice) -> dict[str, str]:
        """Returns the names of the tensors that hold all of a target, by PEFT's wrapper in each, or "" for none."""
        return self._wrapped.get(target.name, {})

    def check_shape(self, name: str, shape: tuple[int, ...], target: WeightSlice, row_axis: int | None = None) -> None:
        """Raises, with advice, unless a tensor has this shape. Its `row_axis`, if any, runs over the target's rows."""
        try:
            self.check(name, shape, implied_by=f"{ADAPTER_CONFIG} with this model")
        except ValueError as error:
            if name not in self or (found := self.shape(name)) == shape:
                advice = "save the adapter again with PEFT"
            elif len(found) != len(shape) or 0 in found:
                advice = GATHER_ADVICE
            elif target.path in LARGE_TABLES and _differs_only_in(row_axis, found, shape):
                advice = _RESIZE_ADVICE
            elif target.path.startswith("score.") and _differs_only_in(row_axis, found, shape):
                advice = f"it has {found[0]} labels, so load a base model that was saved with as many"
            else:
                advice = f"check its rank, and that it was trained on this model{self._config.base_note}"
            raise ValueError(f"{error}; {advice}") from None

    def read_as(self, name: str, dtype: Any, scale: float = 1) -> np.ndarray:
        """Returns the scaled tensor in the engine's type. It must be finite, or it would spoil other requests too."""
        values = self.read(name)
        module = self.stored_name(name).partition(".lora_")[0]
        if not np.isfinite(values).all():
            raise ValueError(f"the adapter of {module} is not finite; its training diverged, so use an earlier save")
        with np.errstate(over="ignore", invalid="ignore"):
            values = (values if scale == 1 else values.astype(np.float32) * scale).astype(dtype, copy=False)
        if not np.isfinite(values).all():
            advice = "use a wider dtype" if scale == 1 else "check lora_alpha, or use a wider dtype"
            raise ValueError(f"the adapter of {module} is not finite in {values.dtype}; {advice}")
        return values


def lora_names(target: WeightSlice) -> tuple[str, str]:
    """Returns the names of a target's A and B."""
    half = "lora_embedding_{}" if target.path in EMBEDDINGS else "lora_{}.weight"
    return f"{target.module}.{half.format('A')}", f"{target.module}.{half.format('B')}"


def _trained_rows_name(target: WeightSlice) -> str:
    return f"{target.module}.token_adapter.trainable_tokens_delta"


def _bare_name(stored_name: str, family: Family) -> str:
    # A tied head with LoRA has the embedding's trained tokens on its inner layer.
    name = stored_name.replace(".base_layer.token_adapter.", ".token_adapter.")
    return plain_name(_ADAPTER_NAME.sub(r"\1", name), family)


def _differs_only_in(axis: int | None, found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return np.flatnonzero(np.not_equal(found, shape)).tolist() == [axis]


def _checked_headers(source: Checkpoint) -> list[Header]:
    if source.has(_PICKLED_WEIGHTS) and not source.has(ADAPTER_WEIGHTS):
        raise ValueError(
            f"it has only {_PICKLED_WEIGHTS}, a pickle, which can run code and is never loaded. If you trust it, "
            "load it with PEFT and call save_pretrained(folder, safe_serialization=True)"
        )
    headers = source.headers(ADAPTER_WEIGHTS)
    stored_names = list(TensorFiles(headers))
    if not stored_names:
        raise ValueError(f"{ADAPTER_WEIGHTS} holds no tensors; {GATHER_ADVICE}")
    adapter_names = {match[2] for match in map(_ADAPTER_NAME.search, stored_names) if match}
    if len(adapter_names) > 1:
        raise ValueError(f"it holds the adapters {sorted(adapter_names)!r:.200}; save each with PEFT's save_pretrained")
    return headers


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """An adapter's own embedding or head, or some rows of one."""

    values: np.ndarray  # in the engine's type
    rows: np.ndarray | None = None  # those of the model's table that `values` replace; None: they are all of it


@dataclasses.dataclass
class WholeWeights:
    """Reads the weights that an adapter has in place of the model's.

    They come from `modules_to_save`, from trained biases and tokens, and from `save_embedding_layers`.
    """

    tensors: AdapterTensors
    config: AdapterConfig
    dtype: str  # the engine's
    family: Family
    targets: AdapterTargets
    with_lora: Collection[str]  # the trainer's names of the modules that the config targets
    base_files: list[Header]  # of the files with the engine's embedding and head; empty if none have them
    skipped: list[str] = dataclasses.field(default_factory=list)  # the tensors that PEFT would not load

    def vectors(self) -> dict[WeightSlice, np.ndarray]:
        vectors = {}
        for target in self.targets.vectors:
            saved = self._saved(target)
            copy = self._loaded_over(target)
            if name := saved or copy:
                vectors[target] = self._read(name, target)
        return vectors

    def tables(self) -> dict[str, Table]:
        """Returns the adapter's tables by the path of a weight. A tied embedding and head that are alike are one."""
        slices = {target.path: target for target in self.targets.tables}
        saved = {path: self._saved(target) for path, target in slices.items()}
        copies = {path: self._loaded_over(target) for path, target in slices.items()}
        if self.config.is_tied:
            # The two modules have one parameter, and PEFT loads the head's tensor last.
            copies |= dict.fromkeys(LARGE_TABLES, copies[HEAD] or copies[EMBEDDING])
            if self.config.ties_saved_modules:
                saved[EMBEDDING] = saved[HEAD]
        trained_rows = self._trained_rows(slices)

        made: dict[tuple[str | None, ...], Table | None] = {}
        tables = {}
        for path, target in slices.items():
            rows_name, rows = trained_rows.get(path, (None, None))
            key = saved[path], None if saved[path] else copies[path], rows_name
            if key not in made:
                made[key] = self._table(target, *key, rows)
            if (table := made[key]) is not None:
                tables[path] = table
        return tables

    def _saved(self, target: WeightSlice) -> str | None:
        """Returns the tensor of a target whose module is in `modules_to_save`, and None for any other target."""
        if not self._is_saved(target):
            return None
        names = self.tensors.whole(target)
        own = [names[wrapper] for wrapper in ("", "modules_to_save") if wrapper in names]
        if not own:
            raise ValueError(
                f"{ADAPTER_CONFIG} has {self.tensors.trainers_name(target)} in modules_to_save, and there is no tensor "
                f"{target.name}; save the adapter again with PEFT"
            )
        self.tensors.claim(*own)
        return own[0]

    def _is_saved(self, target: WeightSlice) -> bool:
        is_tied_to_saved = self.config.ties_saved_modules and target.path in LARGE_TABLES
        return is_tied_to_saved or self.config.saves(self.tensors.trainers_name(target))

    def _loaded_over(self, target: WeightSlice) -> str | None:
        """Returns the tensor that PEFT would load into the model's own parameter, if there is one."""
        module = self.tensors.trainers_name(target)
        wrapper = ""
        if self._is_saved(target):
            wrapper = "original_module"
        elif module in self.with_lora or _trained_rows_name(target) in self.tensors:
            wrapper = "base_layer"
        names = self.tensors.whole(target)
        self.skipped += [name for other, name in names.items() if other != wrapper and name in self.tensors.unclaimed]
        self.tensors.claim(*names.values())
        return names.get(wrapper)

    def _trained_rows(self, slices: dict[str, WeightSlice]) -> dict[str, tuple[str, np.ndarray]]:
        """Returns the tensor and the ids of each table's `trainable_token_indices`."""
        found = {}
        for path, target in slices.items():
            module = self.tensors.trainers_name(target)
            if path.endswith(".weight") and (ids := self.config.trained_tokens(module, path == EMBEDDING)):
                if max(ids) >= target.shape[0]:
                    raise ValueError(
                        f"it trains the token {max(ids)}, and the model has {target.shape[0]}; {_RESIZE_ADVICE}"
                    )
                found[path] = _trained_rows_name(target), np.array(ids)
        if self.config.is_tied and EMBEDDING in found:
            has_other_ids = HEAD in found and not np.array_equal(found[HEAD][1], found[EMBEDDING][1])
            if not has_other_ids:
                found[HEAD] = found[EMBEDDING]
                self.tensors.claim(_trained_rows_name(slices[HEAD]))
        for path, (name, rows) in found.items():
            self.tensors.check_shape(name, (len(rows), slices[path].shape[1]), slices[path])
            self.tensors.claim(name)
        return found

    def _table(
        self, target: WeightSlice, saved: str | None, copy: str | None, rows_name: str | None, rows: np.ndarray | None
    ) -> Table | None:
        values = self._read(name, target) if (name := saved or copy) else None
        if values is not None and not saved and self._is_the_models(values, target):
            values = None
        if rows_name is None:
            return None if values is None else Table(values)
        trained = self.tensors.read_as(rows_name, self.dtype)
        if values is None:
            return Table(trained, rows)
        values[rows] = trained
        return Table(values)

    def _is_the_models(self, values: np.ndarray, target: WeightSlice) -> bool:
        """Returns whether a table is only a copy of the model's, which PEFT often saves, and so needs no memory."""
        if target.path not in LARGE_TABLES or not self.base_files:
            return False
        base = open_tensors(self.base_files, self.family)
        names = [other.name for other in self.targets.tables if other.leaf == target.leaf and other.name in base]
        if not names:
            return False
        own = base.read(names[0]).astype(values.dtype, copy=False)
        parts = (slice(first, first + _COMPARED_ROWS) for first in range(0, len(own), _COMPARED_ROWS))
        return all(np.abs(own[part].astype(np.float32) - values[part]).max() <= _FLOAT16_STEP for part in parts)

    def _read(self, name: str, target: WeightSlice) -> np.ndarray:
        self.tensors.check_shape(name, target.shape, target, row_axis=0)
        return self.tensors.read_as(name, self.dtype)
