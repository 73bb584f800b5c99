"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .hf import import_transformers

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = (
    *_VOCABULARIES,
    _INDEX,
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
)


class Checkpoint:
    """Opening one fetches its small files. The weights are fetched only when they are asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(name)
        path = Path(os.path.expanduser(self.name))
        self._on_hub = not (self.name and path.is_dir())
        if not self._on_hub:
            if revision is not None:
                raise ValueError(f"revision={revision!r} applies to Hub names, and {self.name!r} is a folder")
            self.folder = path
        elif path.exists() or path.is_absolute() or self.name.startswith((".", "~")) or self.name.count("/") > 1:
            raise ValueError(f"{self.name!r} is not a folder; give a checkpoint's folder or its name on the Hub")
        else:
            self.folder = self._download(_SMALL_FILES, revision)

    def config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").is_file():
            raise ValueError(f"{self.name!r} has no config.json, so it is not a transformers checkpoint")
        return self._read_json("config.json")

    def generation_config(self) -> dict[str, Any]:
        return self._read_json("generation_config.json") if (self.folder / "generation_config.json").is_file() else {}

    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _VOCABULARIES)

    def tokenizer(self) -> Any:
        advice = "name one with tokenizer=..., or pass skip_tokenizer_init=True and give token ids"
        if not self.has_tokenizer():
            raise ValueError(f"{self.name!r} has no tokenizer; {advice}")
        transformers = import_transformers()
        try:
            return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # tokenizers raises the bare class
            raise ValueError(f"the tokenizer of {self.name!r} can't be loaded ({error}); {advice}") from error

    def weight_files(self) -> list[Path]:
        """Where there is an index, it decides: other safetensors files may hold the same weights again."""
        names = [_WEIGHTS]
        if (self.folder / _INDEX).is_file():
            weight_map = self._read_json(_INDEX).get("weight_map")
            if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
                raise ValueError(f"{self.folder / _INDEX} has no weight_map from tensor names to files")
            names = sorted(set(weight_map.values()))
        if self._on_hub and not all((self.folder / name).is_file() for name in names):
            self._download(names, revision=self.folder.name)  # a snapshot's folder is named after its commit
        for name in names:
            if not (self.folder / name).is_file():
                raise ValueError(f"{self.name!r} has no {name}; weights must be in safetensors files")
        return [self.folder / name for name in names]

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(f"{self.folder / name} can't be read as JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{self.folder / name} must hold a JSON object, not a {type(content).__name__}")
        return content

    def _download(self, names: Sequence[str], revision: str | None) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=list(names)))
        except errors.GatedRepoError as error:
            raise ValueError(f"{self.name!r} is gated; accept its terms on the Hub and run `hf auth login`") from error
        except errors.RevisionNotFoundError as error:
            raise ValueError(f"{self.name!r} has no revision {revision!r} on the Hub") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ValueError(f"{self.name!r} is neither a folder nor a model that you can see on the Hub") from error
        except Exception as error:  # the HTTP client's errors share no base with the Hub's
            raise ValueError(
                f"{self.name!r} is not a folder, is not whole in the Hub cache, and could not be downloaded; "
                f"check the name and the network ({type(error).__name__}: {str(error).partition('\n')[0]})"
            ) from error
