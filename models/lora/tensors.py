"""The tensors in a PEFT adapter's file, and the names that PEFT gives them."""

import dataclasses
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint.advice import GATHER_ADVICE
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.tensor_files import TensorFiles
from ..family import Family
from ..loading.layout import Piece
from ..loading.matching import plain_name
from .peft_config import ADAPTER_CONFIG, AdapterConfig
from .targets import EMBEDDINGS, HEADS, LARGE_TABLES, module_of

ADAPTER_WEIGHTS = "adapter_model.safetensors"
RESIZE_ADVICE = (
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


class AdapterTensors(TensorFiles):
    """Tensors go by their bare names. It keeps track of those that nothing has claimed."""

    def __init__(self, source: Checkpoint, family: Family, config: AdapterConfig) -> None:
        super().__init__(_checked_files(source), lambda name: _bare_name(name, family))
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
        for name in names:
            self.unclaimed.pop(name, None)

    def trainers_name(self, piece: Piece) -> str:
        """Returns what the trainer's model called a piece's module, which the config's patterns are written for."""
        module = module_of(piece)
        is_head = piece.path.rpartition(".")[0] + ".weight" in HEADS
        return self._prefixes.get(module, "" if is_head else self._usual_prefix) + module

    def whole(self, piece: Piece) -> dict[str, str]:
        """Returns the names of the tensors that hold all of a piece, by PEFT's wrapper in each, or "" for none."""
        return self._wrapped.get(piece.name, {})

    def check_shape(self, name: str, shape: tuple[int, ...], piece: Piece, row_axis: int | None = None) -> None:
        """`row_axis` is the tensor's axis that runs over the piece's rows, if it has one."""
        try:
            self.check(name, shape, implied_by=f"{ADAPTER_CONFIG} with this model")
        except ValueError as error:
            if name not in self or (found := self.shape(name)) == shape:
                advice = "save the adapter again with PEFT"
            elif len(found) != len(shape) or 0 in found:
                advice = GATHER_ADVICE
            elif piece.path in LARGE_TABLES and _differs_only_in(row_axis, found, shape):
                advice = RESIZE_ADVICE
            elif piece.path.startswith("score.") and _differs_only_in(row_axis, found, shape):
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


def lora_names(piece: Piece) -> tuple[str, str]:
    """Returns the names of a piece's A and B."""
    half = "lora_embedding_{}" if piece.path in EMBEDDINGS else "lora_{}.weight"
    return f"{module_of(piece)}.{half.format('A')}", f"{module_of(piece)}.{half.format('B')}"


def trained_rows_name(piece: Piece) -> str:
    return f"{module_of(piece)}.token_adapter.trainable_tokens_delta"


def _bare_name(stored_name: str, family: Family) -> str:
    # A tied head with LoRA has the embedding's trained tokens on its inner layer.
    name = stored_name.replace(".base_layer.token_adapter.", ".token_adapter.")
    return plain_name(_ADAPTER_NAME.sub(r"\1", name), family)


def _differs_only_in(axis: int | None, found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return np.flatnonzero(np.not_equal(found, shape)).tolist() == [axis]


def _checked_files(source: Checkpoint) -> list[Path]:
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
        raise ValueError(f"it holds the adapters {sorted(adapter_names)!r:.200}; save each with PEFT's save_pretrained")
    return files
