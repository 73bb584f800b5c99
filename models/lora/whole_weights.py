"""Reads the whole weights that a PEFT adapter has in place of the model's.

They come from `modules_to_save`, from trained biases and tokens, and from `save_embedding_layers`.
"""

import dataclasses
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ..family import Family
from ..loading.layout import Piece
from ..loading.matching import open_tensors
from .peft_config import ADAPTER_CONFIG, AdapterConfig
from .targets import EMBEDDING, HEAD, LARGE_TABLES, AdapterTargets
from .tensors import RESIZE_ADVICE, AdapterTensors, trained_rows_name

_FLOAT16_STEP = 2.0**-24  # a copy in float16 loses this much of the least values of a bfloat16 checkpoint
_COMPARED_ROWS = 1024  # at once


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    values: np.ndarray  # in the engine's type
    rows: np.ndarray | None = None  # those of the model's table that `values` replace; None: they are all of it


@dataclasses.dataclass
class WholeWeights:
    tensors: AdapterTensors
    config: AdapterConfig
    dtype: str  # the engine's
    family: Family
    targets: AdapterTargets
    with_lora: Collection[str]  # the trainer's names of the modules that the config targets
    base_files: list[Path]  # those with the engine's embedding and head; empty if none have them
    skipped: list[str] = dataclasses.field(default_factory=list)  # the tensors that PEFT would not load

    def vectors(self) -> dict[Piece, np.ndarray]:
        vectors = {}
        for piece in self.targets.vectors:
            saved = self._saved(piece)
            copy = self._loaded_over(piece)
            if name := saved or copy:
                vectors[piece] = self._read(name, piece)
        return vectors

    def tables(self) -> dict[str, Table]:
        """Returns them by the path of a weight. A tied embedding and head that are alike are one object."""
        pieces = {piece.path: piece for piece in self.targets.tables}
        saved = {path: self._saved(piece) for path, piece in pieces.items()}
        copies = {path: self._loaded_over(piece) for path, piece in pieces.items()}
        if self.config.is_tied:
            # The two modules have one parameter, and PEFT loads the head's tensor last.
            copies |= dict.fromkeys(LARGE_TABLES, copies[HEAD] or copies[EMBEDDING])
            if self.config.ties_saved_modules:
                saved[EMBEDDING] = saved[HEAD]
        trained_rows = self._trained_rows(pieces)

        made: dict[tuple[str | None, ...], Table | None] = {}
        tables = {}
        for path, piece in pieces.items():
            rows_name, rows = trained_rows.get(path, (None, None))
            key = saved[path], None if saved[path] else copies[path], rows_name
            if key not in made:
                made[key] = self._table(piece, *key, rows)
            if (table := made[key]) is not None:
                tables[path] = table
        return tables

    def _saved(self, piece: Piece) -> str | None:
        """Returns the tensor of a piece whose module is in `modules_to_save`, and None for any other piece."""
        if not self._is_saved(piece):
            return None
        names = self.tensors.whole(piece)
        own = [names[wrapper] for wrapper in ("", "modules_to_save") if wrapper in names]
        if not own:
            raise ValueError(
                f"{ADAPTER_CONFIG} has {self.tensors.trainers_name(piece)} in modules_to_save, and there is no tensor "
                f"{piece.name}; save the adapter again with PEFT"
            )
        self.tensors.claim(*own)
        return own[0]

    def _is_saved(self, piece: Piece) -> bool:
        is_tied_to_saved = self.config.ties_saved_modules and piece.path in LARGE_TABLES
        return is_tied_to_saved or self.config.saves(self.tensors.trainers_name(piece))

    def _loaded_over(self, piece: Piece) -> str | None:
        """Returns the tensor that PEFT would load into the model's own parameter, if there is one."""
        module = self.tensors.trainers_name(piece)
        wrapper = ""
        if self._is_saved(piece):
            wrapper = "original_module"
        elif module in self.with_lora or trained_rows_name(piece) in self.tensors:
            wrapper = "base_layer"
        names = self.tensors.whole(piece)
        self.skipped += [name for other, name in names.items() if other != wrapper and name in self.tensors.unclaimed]
        self.tensors.claim(*names.values())
        return names.get(wrapper)

    def _trained_rows(self, pieces: dict[str, Piece]) -> dict[str, tuple[str, np.ndarray]]:
        """Returns the tensor and the ids of each table's `trainable_token_indices`."""
        found = {}
        for path, piece in pieces.items():
            module = self.tensors.trainers_name(piece)
            if path.endswith(".weight") and (ids := self.config.trained_tokens(module, path == EMBEDDING)):
                if max(ids) >= piece.shape[0]:
                    raise ValueError(
                        f"it trains the token {max(ids)}, and the model has {piece.shape[0]}; {RESIZE_ADVICE}"
                    )
                found[path] = trained_rows_name(piece), np.array(ids)
        if self.config.is_tied and EMBEDDING in found:
            has_other_ids = HEAD in found and not np.array_equal(found[HEAD][1], found[EMBEDDING][1])
            if not has_other_ids:
                found[HEAD] = found[EMBEDDING]
                self.tensors.claim(trained_rows_name(pieces[HEAD]))
        for path, (name, rows) in found.items():
            self.tensors.check_shape(name, (len(rows), pieces[path].shape[1]), pieces[path])
            self.tensors.claim(name)
        return found

    def _table(
        self, piece: Piece, saved: str | None, copy: str | None, rows_name: str | None, rows: np.ndarray | None
    ) -> Table | None:
        values = self._read(name, piece) if (name := saved or copy) else None
        if values is not None and not saved and self._is_the_models(values, piece):
            values = None
        if rows_name is None:
            return None if values is None else Table(values)
        trained = self.tensors.read_as(rows_name, self.dtype)
        if values is None:
            return Table(trained, rows)
        values[rows] = trained
        return Table(values)

    def _is_the_models(self, values: np.ndarray, piece: Piece) -> bool:
        """PEFT saves copies of an embedding and a head that it never trained. They need no memory of their own."""
        if piece.path not in LARGE_TABLES or not self.base_files:
            return False
        base = open_tensors(self.base_files, self.family)
        names = [other.name for other in self.targets.tables if other.leaf == piece.leaf and other.name in base]
        if not names:
            return False
        own = base.read(names[0]).astype(values.dtype, copy=False)
        parts = (slice(first, first + _COMPARED_ROWS) for first in range(0, len(own), _COMPARED_ROWS))
        return all(np.abs(own[part].astype(np.float32) - values[part]).max() <= _FLOAT16_STEP for part in parts)

    def _read(self, name: str, piece: Piece) -> np.ndarray:
        self.tensors.check_shape(name, piece.shape, piece, row_axis=0)
        return self.tensors.read_as(name, self.dtype)
