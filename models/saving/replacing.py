"""Decides which of a folder's files a model's save replaces, and refuses to lose any that can't be made again."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint.checkpoint import INDEX, SENTENCE_MODULES, WEIGHTS, Checkpoint
from ..checkpoint.tensor_files import SaveMark, TensorFiles
from ..checkpoint.tokenizer import OLDER_VOCABULARY, TOKENIZER_FILES
from ..loading.origin import PROCESSOR_FILES, Origin, tokenizer_traits
from .staging import StagedSave

type NamedTensors = Iterable[tuple[str, np.ndarray]]

# Each of these patterns is of files that some library would load with a save, or in its place.
_WEIGHTS = (WEIGHTS, INDEX, "model-*-of-*.safetensors")
_OTHER_WEIGHTS = ("pytorch_model*.bin", "pytorch_model.bin.index.json", "consolidated*.safetensors*", "adapter_model.*")
_TOKENIZER = (*TOKENIZER_FILES, *OLDER_VOCABULARY, "chat_template.*", "tekken.json")
_SETTINGS = (
    *("config.json", "generation_config.json", "quantize_config.json", "hf_quant_config.json"),
    *("adapter_config.json", "modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
)


def refusal(folder: Path, reason: str) -> ValueError:
    return ValueError(f"{folder} {reason}; give another folder, or pass overwrite=True to replace it")


class Destination:
    """The model files that a folder has before a save. The save's small files must be staged already."""

    def __init__(self, staging: StagedSave) -> None:
        self._staging = staging
        self._folder = folder = staging.folder
        self._checkpoint = checkpoint = Checkpoint(folder)
        self._loaded: list[Path] = []  # the files from which its model would be loaded
        with contextlib.suppress(ValueError):  # it may have none, or damaged ones
            self._loaded = checkpoint.weight_files()
        listed = [path.name for path in self._loaded if path.parent == folder]
        with contextlib.suppress(ValueError):
            listed += checkpoint.indexed_files() if checkpoint.has(INDEX) else []
        names = (Path(name) for name in listed if name.endswith(".safetensors") and Path(name).name == name)
        self._weights = self._find(_WEIGHTS) | {name for name in names if (folder / name).is_file()}

    def all_files(self) -> set[Path]:
        return self._weights | self._find(_OTHER_WEIGHTS + _TOKENIZER + _SETTINGS + PROCESSOR_FILES)

    def protect(
        self, tensors: NamedTensors, mark: SaveMark, origin: Origin, tokenizer: Any
    ) -> tuple[NamedTensors, set[Path]]:
        """Raises if the save would lose anything. Returns the tensors to write, and the files that they make stale.

        Whether the folder has the very same weights is known only as the tensors pass, so they too may raise.
        """
        # A shard that has our mark and that no index lists is what a crash left.
        unlisted = {name for name in self._weights if self._folder / name not in self._loaded}
        unlisted = {name for name in unlisted if not (SaveMark.of(self._folder / name) or self._is_live_index(name))}
        self._refuse_any(unlisted | self._find(_OTHER_WEIGHTS))

        earlier = SaveMark.of(self._loaded[0]) if self._loaded else None
        if earlier is not None and earlier.id in origin.own_saves:
            stale = self._weights | (set(map(Path, earlier.files)) & self.all_files())
            if Path(SENTENCE_MODULES) in stale - set(self._staging.names()):
                raise refusal(self._folder, f"holds a {SENTENCE_MODULES} that this save would lose")
            if not mark.is_coarser_than(earlier):
                return self._if_all_kept(tensors, may_differ=True), stale
        else:
            self._refuse_any(self._other_settings(origin, tokenizer))
        self._refuse_any(self._changed_modules())
        return self._if_all_kept(tensors, may_differ=False), self._weights

    def _is_live_index(self, name: Path) -> bool:
        return name == Path(INDEX) and bool(self._loaded)

    def _other_settings(self, origin: Origin, tokenizer: Any) -> set[Path]:
        """Returns the small files that would be replaced, or would change what loads."""
        tokenizer_files = self._find(_TOKENIZER)
        names = self._find(_SETTINGS) | {name for name in self._staging.names() if (self._folder / name).exists()}
        names = {name for name in names - tokenizer_files if name.suffix != ".safetensors"}
        if self._folder == origin.checkpoint.folder.resolve():
            names = set()  # the save's are made from these
        if tokenizer_files and not self._has_tokenizer(tokenizer):
            names |= tokenizer_files
        return {name for name in names if not self._staging.is_unchanged(name)}

    def _has_tokenizer(self, tokenizer: Any) -> bool:
        with contextlib.suppress(ValueError):  # the folder may have only some of a tokenizer's files
            return tokenizer_traits(self._checkpoint.tokenizer()) == tokenizer_traits(tokenizer)
        return False

    def _changed_modules(self) -> set[Path]:
        """Returns the weight files of modules such as Dense whose values the save would replace."""
        staged = (name for name in self._staging.names() if name.suffix == ".safetensors")
        return {name for name in staged if (self._folder / name).exists() and not self._has_same_values(name)}

    def _has_same_values(self, name: Path) -> bool:
        with contextlib.suppress(ValueError):  # the folder's may be damaged
            old, new = (TensorFiles([root / name]) for root in (self._folder, self._staging.path))
            return all(key in new and np.array_equal(old.read(key), new.read(key)) for key in old)
        return False

    def _if_all_kept(self, tensors: NamedTensors, may_differ: bool) -> Iterator[tuple[str, np.ndarray]]:
        """Passes the tensors on, and raises unless they include all that the folder has."""
        try:
            stored = TensorFiles(list(map(self._checkpoint.header, self._loaded)))
        except ValueError as error:
            raise refusal(self._folder, f"holds another model's {self._loaded[0].name}, which can't be read") from error
        unmatched = set(stored)
        for name, tensor in tensors:
            if name in stored and not may_differ:
                values = stored.read(name)
                if not np.array_equal(values, tensor.astype(values.dtype)):
                    raise refusal(self._folder, f"holds weights that this save would lose: its {name} differs")
            unmatched.discard(name)
            yield name, tensor
        if unmatched:
            raise refusal(self._folder, f"holds weights that this save would lose, such as {min(unmatched)}")

    def _refuse_any(self, names: set[Path]) -> None:
        if names:
            raise refusal(self._folder, f"holds another model's {min(names)}")

    def _find(self, patterns: Iterable[str]) -> set[Path]:
        return set(map(Path, self._checkpoint.find(patterns)))
