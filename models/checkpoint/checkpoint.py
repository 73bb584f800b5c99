"""Finds a checkpoint's config, tokenizer and weights among its files."""

import contextlib
import functools
import logging
import os
import re
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..family import UNUSED_TENSORS
from .advice import ADAPTER_ADVICE, format_advice, layout_advice, naming_advice, tokenizer_advice
from .folder import LFS_POINTER, Folder
from .tensor_files import Header, TensorFiles
from .tokenizer import (
    COPIED_FILES,
    NAMED_TEMPLATES,
    OLDER_VOCABULARY,
    SENTENCEPIECE_FILES,
    TOKENIZER_FILES,
    load_tokenizer,
)

logger = logging.getLogger("jax_runner")

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SENTENCE_MODULES = "modules.json"
ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = (*TOKENIZER_FILES, SENTENCE_MODULES, ADAPTER_CONFIG, "config.json", "generation_config.json")
_VOCABULARIES = ("tokenizer.json", *SENTENCEPIECE_FILES, "vocab.json", "vocab.txt")


class Checkpoint(Folder):
    """A model's files. Opening one fetches the small ones, and the weights are fetched when they are asked for."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None = None,
        small_files: Sequence[str] = (),
        *,
        download_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        """Opens a checkpoint. `small_files` are fetched in place of a model's usual ones, as for an adapter."""
        super().__init__(name, revision, small_files or (*_SMALL_FILES, INDEX), download_dir)
        self._require(small_files)
        if not small_files and not self.has("tokenizer.json"):
            with contextlib.suppress(ValueError):  # whoever needs a tokenizer is told that there is none
                self._fetch(OLDER_VOCABULARY)

    def config(self) -> dict[str, Any]:
        self._require(["config.json", SENTENCE_MODULES, ADAPTER_CONFIG])  # each says which model this is
        if not self.has("config.json"):
            self._refuse_adapter()
            advice = layout_advice(self._file_names())
            raise ValueError(f"{self.name!r} has no config.json, so it is not a transformers checkpoint{advice}")
        return self.read_json("config.json")

    def check_has_no_adapter(self) -> None:
        """Raises if an adapter lies beside the weights. transformers applies it, so they alone are another model."""
        if self.has(ADAPTER_CONFIG):
            files = [name for name in self._file_names() if not name.startswith("adapter_")]
            if not any(name.endswith(".safetensors") for name in files):
                self._refuse_adapter()
            raise ValueError(
                f"{self.name!r} holds an adapter beside its weights, which transformers would apply. To run the two, "
                f"build the LLM with {ADAPTER_ADVICE}, or to --lora. If the weights have it merged in already, remove "
                f"{ADAPTER_CONFIG}"
            )

    def generation_config(self) -> dict[str, Any]:
        """Returns generation_config.json, or else config.json without its EOS ids, which overrides may change."""
        self._require(["generation_config.json"])
        if self.has("generation_config.json"):
            return self.read_json("generation_config.json")
        return self._optional_json("config.json") | {"eos_token_id": None}

    def has_tokenizer(self) -> bool:
        return any(map(self.has, _VOCABULARIES))

    def tokenizer(self) -> Any:
        advice = "name one with tokenizer=..., or pass skip_tokenizer_init=True and give token ids"
        self._require(self._deciding_tokenizer_files())
        if not self.has_tokenizer():
            if any((self.folder.parent / name).is_file() for name in _VOCABULARIES):  # a trainer's checkpoint-500
                advice = f"the folder above it has one, so pass tokenizer={str(self.folder.parent)!r}"
            raise ValueError(f"{self.name!r} has no tokenizer{tokenizer_advice(self._file_names())}; {advice}")
        settings = self._optional_json("tokenizer_config.json")
        config = self._optional_json("config.json")
        # transformers trips over byte-order marks, so it gets clean copies. It gets no file that could hold code.
        with tempfile.TemporaryDirectory() as clean:
            for name in self.find([*COPIED_FILES, *self._older_vocabulary()]):
                copy = Path(clean, name)
                copy.parent.mkdir(exist_ok=True)
                copy.write_bytes(self._read(name) if name in SENTENCEPIECE_FILES else self._read_text(name).encode())
            try:
                tokenizer = load_tokenizer(Path(clean), settings, config)
            except Exception as error:  # tokenizers raises the bare class
                reason = str(error).replace(clean, str(self.folder))
                raise ValueError(f"the tokenizer of {self.name!r} can't be loaded ({reason}); {advice}") from error
        tokenizer.name_or_path = self.name
        if not tokenizer.chat_template:
            tokenizer.chat_template = self._optional_json("chat_template.json").get("chat_template")
        return tokenizer

    def weight_files(self, single: str = WEIGHTS) -> list[Path]:
        """Downloads and returns the model's safetensors files, or the one that is named. Stray files are left out."""
        return self._model_paths if single == WEIGHTS else self._paths([single])

    def headers(self, single: str = WEIGHTS) -> list[Header]:
        """Returns the headers of `weight_files`."""
        return list(map(self.header, self.weight_files(single)))

    def indexed_files(self) -> list[str]:
        """Returns the names of the shards that the index lists."""
        return _shards(self._weight_map(INDEX))

    def optional_files(self, names: Sequence[str]) -> list[Path]:
        """Downloads and returns the files of these names that exist."""
        with contextlib.suppress(ValueError):  # without a network, only what is cached
            self._fetch([*names, "config.json"])  # the Hub's client warns if it finds none of the files
        return [self.folder / name for name in names if self.has(name)]

    def fetch_json(self, name: str) -> dict[str, Any]:
        """Downloads and returns a JSON object, which is empty if there is no such file."""
        found = self.optional_files([name])
        self._require([name])
        return self.read_json(name) if found else {}

    def read_settings(self, also: Sequence[str] = ()) -> dict[str, Any]:
        """Returns the content of each small file that affects results, however it is encoded or indented."""
        self.optional_files(also)
        names = [*self.find([*_SMALL_FILES, *self._older_vocabulary()]), *filter(self.has, also)]

        def read(name: str) -> Any:
            with contextlib.suppress(ValueError):  # a damaged file stops only those who need it
                if name.endswith(".json"):
                    return self.read_any_json(name)
                return self._read_text(name) if name.endswith((".txt", ".jinja")) else zlib.crc32(self._read(name))
            return None

        return {name: read(name) for name in names}

    def has_weights(self) -> bool:
        """Returns whether any safetensors file is on this machine."""
        return any(self.folder.glob("*.safetensors"))

    @functools.cached_property
    def remote_tensor_names(self) -> list[str] | None:
        """The tensors' names, as the Hub tells them without a download. None for a folder, or if the Hub doesn't."""
        if not self._on_hub or self._named_weights():
            return None
        from huggingface_hub import get_safetensors_metadata

        try:
            names = list(get_safetensors_metadata(self.name, revision=self.folder.name).weight_map)
            return [*names, *self._weight_map(INDEX)] if self.has(INDEX) else names
        except Exception:  # the download will say what is wrong
            return None

    @functools.cached_property
    def _model_paths(self) -> list[Path]:
        paths = self._paths(self._model_files())
        if self.has(ADAPTER_CONFIG):
            logger.warning("%r also holds an adapter, which applies only to requests that name it", self.name)
        return paths

    def _paths(self, names: Sequence[str]) -> list[Path]:
        self._fetch(names)
        for name in names:
            if not self.has(name):
                raise ValueError(f"{self.name!r} has no {name}{self._missing_advice(name)}")
            self._read(name, len(LFS_POINTER))
        return [self.folder / name for name in names]

    def _model_files(self) -> list[str]:
        """Chooses the files as transformers does: what config.json names, or model.safetensors, or the shards."""
        if named := self._named_weights():
            self._fetch([named])
            return _shards(self._weight_map(named)) if named.endswith(".json") and self.has(named) else [named]
        if not self.has(WEIGHTS):
            self._require([INDEX])
        if not self.has(INDEX):
            return [WEIGHTS]
        if not self.has(WEIGHTS) and self._hub_has(WEIGHTS):
            self._fetch([WEIGHTS])
        if not self.has(WEIGHTS):
            return _shards(self._weight_map(INDEX))

        try:
            weight_map = self._weight_map(INDEX)
        except ValueError:
            return [WEIGHTS]
        shards = _shards(weight_map)
        is_whole = self._single_file_holds(weight_map)
        if not is_whole:
            self._fetch(shards)
        if not all(map(self.has, shards)):
            return [WEIGHTS]
        if WEIGHTS in shards:
            return [WEIGHTS] if is_whole else shards
        if not is_whole:
            raise ValueError(
                f"{self.name!r} has both shards and a {WEIGHTS} that is damaged or lacks some of their tensors. "
                "transformers would read that file; remove it to load the shards"
            )
        logger.warning(
            "%r has both %s and shards; as in transformers, that file is loaded. Remove it to load the shards",
            self.name,
            WEIGHTS,
        )
        return [WEIGHTS]

    def _named_weights(self) -> str | None:
        name = self._optional_json("config.json").get("transformers_weights")
        if name is None:
            return None
        is_inside = isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts
        if not is_inside or not name.endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(
                f"config.json has transformers_weights={name!r}; it must name a safetensors file or index in its folder"
            )
        return str(name)

    def _weight_map(self, index: str) -> dict[str, str]:
        weight_map = self.read_json(index).get("weight_map")
        is_valid = isinstance(weight_map, dict) and all(isinstance(name, str) for name in weight_map.values())
        if not weight_map or not is_valid:
            raise ValueError(f"{self.folder / index} has no weight_map from tensor names to files")
        return dict(weight_map)

    def _single_file_holds(self, weight_map: dict[str, str]) -> bool:
        """Returns whether model.safetensors is the whole model, rather than a shard or a broken leftover."""
        try:
            tensors = TensorFiles([self.header(self.folder / WEIGHTS)])
        except ValueError:
            return False
        is_optional = re.compile(rf"lm_head\.weight$|{UNUSED_TENSORS}").search
        return all(name in tensors or is_optional(name) for name in weight_map)

    def _missing_advice(self, name: str) -> str:
        names = self._file_names()
        if name != WEIGHTS:
            return format_advice(names) or "; download or save it again"
        names = [other for other in names if not other.startswith("adapter_")]
        if not format_advice(names):
            self._refuse_adapter()
        return format_advice(names) or layout_advice(names) or naming_advice(names)

    def _refuse_adapter(self) -> None:
        if self.has(ADAPTER_CONFIG):
            base = self.read_json(ADAPTER_CONFIG).get("base_model_name_or_path")
            model = f"its base model, {base!r}," if base else "its base model"
            raise ValueError(f"{self.name!r} is a PEFT adapter, not a model; load {model} with {ADAPTER_ADVICE}")

    def _file_names(self) -> list[str]:
        """Returns the names of the files that may explain why another is missing."""
        if self._on_hub:
            from huggingface_hub import list_repo_files

            with contextlib.suppress(Exception):  # it only improves a message
                return list_repo_files(self.name, revision=self.folder.name)
        patterns = ("*", "*/config.json", "snapshots/*/config.json", "*/*.distcp", "*/*_model_states.pt")
        paths = (path for pattern in patterns for path in self.folder.glob(pattern))
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def _deciding_tokenizer_files(self) -> list[str]:
        """Returns the files that could change the tokenizer. The others repeat what newer files say."""
        settings = self._optional_json("tokenizer_config.json")
        lists_tokens = "added_tokens_decoder" in settings  # transformers then reads neither older list of tokens
        names = ["tokenizer_config.json", "tokenizer.json", "chat_template.jinja", NAMED_TEMPLATES]
        if not self.has("tokenizer.json"):
            names += [*OLDER_VOCABULARY] if lists_tokens else [*OLDER_VOCABULARY, "added_tokens.json"]
        if not lists_tokens and not settings.keys() & {"bos_token", "eos_token", "unk_token"}:
            names.append("special_tokens_map.json")
        if not settings.get("chat_template") and not self.has("chat_template.jinja"):
            names.append("chat_template.json")
        return names

    def _older_vocabulary(self) -> tuple[str, ...]:
        """Returns the names of the files that stand in for tokenizer.json, if that is missing."""
        return () if self.has("tokenizer.json") else OLDER_VOCABULARY


def _shards(weight_map: dict[str, str]) -> list[str]:
    return sorted(set(weight_map.values()))
