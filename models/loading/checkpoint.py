"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import contextlib
import importlib.util
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..hf_config import import_transformers

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_OLDER_VOCABULARY = ("tokenizer.model", "vocab.json", "merges.txt")  # needed only without tokenizer.json
_SMALL_FILES = (
    "tokenizer.json",
    _INDEX,
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_GGUF_ADVICE = "GGUF is not supported, so use the safetensors checkpoint that it was made from"
_LFS_POINTER = b"version https://git-lfs"


class _Silent(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)


class Checkpoint:
    """Opening one fetches its small files. The weights are fetched only when they are asked for."""

    def __init__(
        self, name: str | os.PathLike[str], revision: str | None = None, small_files: Sequence[str] = ()
    ) -> None:
        """`small_files` replace those of a model."""
        self.name = os.fspath(name)
        path = Path(os.path.expanduser(self.name))
        self._on_hub = not (self.name and path.is_dir())
        if not self._on_hub:
            if revision is not None:
                raise ValueError(f"revision={revision!r} applies to Hub names, and {self.name!r} is a folder")
            self.folder = path
        elif path.suffix == ".gguf":
            raise ValueError(f"{self.name!r} can't be loaded; {_GGUF_ADVICE}")
        elif path.exists() or path.is_absolute() or self.name.startswith((".", "~")) or self.name.count("/") > 1:
            raise ValueError(f"{self.name!r} is not a folder; give a checkpoint's folder or its name on the Hub")
        else:
            self.folder = self._download(small_files or (*_SMALL_FILES, _NAMED_TEMPLATES), revision)
            if not small_files and not (self.folder / "tokenizer.json").is_file():
                with contextlib.suppress(ValueError):  # whoever needs a tokenizer is told that there is none
                    self._download(_OLDER_VOCABULARY, revision=self.folder.name)

    def config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").is_file():
            raise ValueError(
                f"{self.name!r} has no config.json, so it is not a transformers checkpoint{self._advice()}"
            )
        return self.read_json("config.json")

    def generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json") if (self.folder / "generation_config.json").is_file() else {}

    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _VOCABULARIES)

    def tokenizer(self) -> Any:
        advice = "name one with tokenizer=..., or pass skip_tokenizer_init=True and give token ids"
        if not self.has_tokenizer():
            raise ValueError(f"{self.name!r} has no tokenizer; {advice}")
        is_sentencepiece = not any((self.folder / name).is_file() for name in ("tokenizer.json", "vocab.json"))
        if is_sentencepiece and not importlib.util.find_spec("sentencepiece"):
            raise ValueError(f"{self.name!r} has only a tokenizer.model; install sentencepiece and protobuf to read it")
        transformers = import_transformers()
        # transformers trips over byte-order marks, so it gets clean copies. It gets no file that could hold code.
        with tempfile.TemporaryDirectory() as clean:
            for name in (*_SMALL_FILES, *_OLDER_VOCABULARY, *self._named_templates()):
                if name not in (_INDEX, "generation_config.json") and (self.folder / name).is_file():
                    copy = Path(clean, name)
                    copy.parent.mkdir(exist_ok=True)
                    copy.write_bytes(self._read(name) if name == "tokenizer.model" else self._read_text(name).encode())
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(clean, trust_remote_code=False)
            except Exception as error:  # tokenizers raises the bare class
                reason = str(error).replace(clean, str(self.folder))
                raise ValueError(f"the tokenizer of {self.name!r} can't be loaded ({reason}); {advice}") from error
        tokenizer.name_or_path = self.name
        if not tokenizer.chat_template and (self.folder / "chat_template.json").is_file():
            tokenizer.chat_template = self.read_json("chat_template.json").get("chat_template")
        return tokenizer

    def weight_files(self, single: str = _WEIGHTS) -> list[Path]:
        """Where there is an index, it decides: other safetensors files may hold the same weights again."""
        names = [single]
        if single == _WEIGHTS and (self.folder / _INDEX).is_file():
            weight_map = self.read_json(_INDEX).get("weight_map")
            if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
                raise ValueError(f"{self.folder / _INDEX} has no weight_map from tensor names to files")
            names = sorted(set(weight_map.values()))
        if self._on_hub and not all((self.folder / name).is_file() for name in names):
            self._download(names, revision=self.folder.name)  # a snapshot's folder is named after its commit
        for name in names:
            if not (self.folder / name).is_file():
                advice = self._advice() or "; weights must be safetensors"
                if any(self.folder.glob("*.safetensors")):
                    advice = f", nor the {_INDEX} that shards need" if name == _WEIGHTS else "; download it again"
                raise ValueError(f"{self.name!r} has no {name}{advice}")
            self._read(name, len(_LFS_POINTER))
        return [self.folder / name for name in names]

    def _advice(self) -> str:
        """What to do about weights in a format that is never loaded."""
        names = [path.name for path in self.folder.iterdir()] if self.folder.is_dir() else []
        if self._on_hub:
            from huggingface_hub import list_repo_files

            with contextlib.suppress(Exception):  # it only improves a message
                names = list_repo_files(self.name, revision=self.folder.name)
        suffixes = {Path(name).suffix for name in names if name != "training_args.bin"}
        if ".safetensors" in suffixes:
            return ""
        if ".gguf" in suffixes:
            return f"; {_GGUF_ADVICE}"
        if suffixes & {".bin", ".pt", ".pth"}:
            return (
                "; its weights are pickles (.bin or .pth), which can run code and are never loaded. If you trust them, "
                "load them with transformers and call save_pretrained, which writes safetensors"
            )
        return ""

    def _named_templates(self) -> list[str]:
        return [str(path.relative_to(self.folder)) for path in self.folder.glob(_NAMED_TEMPLATES)]

    def _read(self, name: str, size: int = -1) -> bytes:
        path = self.folder / name
        try:
            with path.open("rb") as file:
                content = file.read(size)
        except OSError as error:
            raise ValueError(f"{path} can't be read: {error}") from error
        if content.startswith(_LFS_POINTER):
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
        return content

    def _read_text(self, name: str) -> str:
        content = self._read(name)
        try:
            return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.folder / name} is not UTF-8: {error}") from error

    def read_json(self, name: str) -> dict[str, Any]:
        text = self._read_text(name)
        try:
            content = json.loads(text, object_hook=_tagged_float)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.folder / name} can't be read as JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{self.folder / name} must hold a JSON object, not a {type(content).__name__}")
        return content

    def _download(self, names: Sequence[str], revision: str | None) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            # Only weights take long enough for a bar.
            bar: Any = None if any(name.endswith(".safetensors") for name in names) else _Silent
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=list(names), tqdm_class=bar))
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


def _tagged_float(found: dict[str, Any]) -> Any:
    """transformers 5 writes infinity as {"__float__": "Infinity"}."""
    return float(str(found["__float__"])) if found.keys() == {"__float__"} else found
