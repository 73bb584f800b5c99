"""What a model remembers of its checkpoint, so that it can be saved in the same shape."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any, Self

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.generation import generation_fields
from ..checkpoint.save_marks import SaveMark
from ..checkpoint.sentence_transformers import sentence_files
from ..checkpoint.tensor_files import TensorFiles
from ..config import ModelConfig
from ..family import Family, RawConfig
from ..model import Model
from ..quantization.config import read_quantization_config
from .matching import open_tensors
from .unused_tensors import UnusedTensors, find_unused, given_by_name, in_memory, with_parts_of

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# They describe files that a save doesn't have.
UNSAVED_FIELDS = ("quantization_config", "compression_config", "transformers_weights", "auto_map")
# A save sets these itself, or they only say how the file was written.
_INCIDENTAL_FIELDS = (
    *UNSAVED_FIELDS,
    *("dtype", "torch_dtype", "tie_word_embeddings", "text_config", "transformers_version", "_name_or_path"),
)
# Its ids show the rules of a tokenizer, such as lower case, a space before a text and the tokens around it.
_SAMPLE_TEXT = "The Caf\u00e9's  1,024 \ufb01les\n"


@dataclasses.dataclass(eq=False)
class Origin:
    checkpoint: Checkpoint
    stored_config: RawConfig  # config.json
    text_config: RawConfig  # the text model's, with `hf_overrides`
    generation_config: Mapping[str, Any]
    loaded_tokenizer: Any = None  # the checkpoint's own; None if the engine took no such tokenizer
    tensors: TensorFiles | None = None  # their names and shapes; None until they are loaded, and for random weights
    unused: UnusedTensors = dataclasses.field(default_factory=dict)
    held_files: dict[str, bytes] | None = None  # see `side_files`; None until they are read
    own_saves: set[str] = dataclasses.field(default_factory=set)  # the ids of those that it was read from or written to

    def note_tensors(self, shapes: Any, family: Family) -> None:
        self.tensors = open_tensors(self.checkpoint.weight_files(), family)
        self.unused = find_unused(self.tensors, shapes, family, self.checkpoint.folder, self.is_quantized)
        self.own_saves |= _save_ids(self.checkpoint)
        if self.checkpoint.is_local:  # it may be gone by the time of a save
            self.held_files = self.side_files(shapes.config)

    def side_files(self, config: ModelConfig) -> dict[str, bytes]:
        """Returns the files that describe what comes before the model and after it, such as a processor's settings."""
        if self.held_files is not None:
            return self.held_files
        names = [] if config.pooler is None else sentence_files(self.checkpoint)
        if config.encoder is not None or (self.is_multimodal and self.tensors is not None):
            names += PROCESSOR_FILES
        paths = self.checkpoint.optional_files(names)
        return {str(path.relative_to(self.checkpoint.folder)): path.read_bytes() for path in paths}

    def updated_from(self, weights: Any, shapes: Any, family: Family) -> Self:
        """Returns the origin that the model has after an update from a checkpoint, another model or named arrays."""
        self.unused = in_memory(self.unused, family)
        if isinstance(weights, Checkpoint):
            self.own_saves |= _save_ids(weights)
            config = weights.config()
            if not self._has_parts_of(config):
                return self
            tensors = open_tensors(weights.weight_files(), family)
            is_quantized = read_quantization_config(family.text_config(config) or config) is not None
            found = in_memory(find_unused(tensors, shapes, family, weights.folder, is_quantized), family)
            return self._with(self.tensors or tensors, with_parts_of(self.unused, found))
        if isinstance(weights, Model):
            other = weights.config.origin
            if other is None or not self._has_parts_of(other.stored_config):
                return self
            found = in_memory(other.unused, family)
            return self._with(self.tensors or other.tensors, with_parts_of(self.unused, found))
        if isinstance(weights, Mapping) and (given := given_by_name(weights, self.unused, family)):
            return self._with(self.tensors, {**self.unused, **given})
        return self

    @property
    def is_quantized(self) -> bool:
        return read_quantization_config(self.text_config) is not None

    @property
    def is_multimodal(self) -> bool:
        return isinstance(self.stored_config.get("text_config"), Mapping) and "text_config" not in self.text_config

    def tokenizer(self) -> Any:
        """Returns the checkpoint's own tokenizer, or None if it has none."""
        if self.loaded_tokenizer is None and self.checkpoint.has_tokenizer():
            self.loaded_tokenizer = self.checkpoint.tokenizer()
        return self.loaded_tokenizer

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all that a save holds beside the model's weights. A save and its source have the same."""
        configs = [self.text_config, self.stored_config] if self.is_multimodal else [self.text_config]
        tokenizer = None
        with contextlib.suppress(ValueError):  # an engine on ids runs even if the checkpoint's can't be loaded
            tokenizer = self.tokenizer()
        described = [
            [{name: config[name] for name in config if name not in _INCIDENTAL_FIELDS} for config in configs],
            generation_fields(self.generation_config, self.text_config),
            tokenizer_traits(tokenizer),
            None if tokenizer is None else [tokenizer.pad_token, tokenizer.encode(_SAMPLE_TEXT)],
            {bare: one.digest for bare, one in self.unused.items()},
        ]
        return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()

    def _has_parts_of(self, stored_config: RawConfig) -> bool:
        """Whether both are the same kind of model, rather than one being the other's text model."""
        return stored_config.get("model_type") == self.stored_config.get("model_type")

    def _with(self, tensors: TensorFiles | None, unused: UnusedTensors) -> Self:
        is_same = tensors is self.tensors and all(one is self.unused.get(bare) for bare, one in unused.items())
        return self if is_same else dataclasses.replace(self, tensors=tensors, unused=unused)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def remember_origin(model: Model, origin: Origin) -> None:
    """Makes the model keep this origin, also when a jitted function returns it.

    Configs compare equal whatever their origins, so `jax.jit` would give a second model the config that it traced with.
    The digest is a static attribute, which makes it trace again.
    """
    model.config = dataclasses.replace(model.config, origin=origin)
    model.origin_digest = origin.digest


def tokenizer_traits(tokenizer: Any) -> list[Any] | None:
    """Returns what tells tokenizers apart, and stays the same when one is saved and loaded again."""
    if tokenizer is None:
        return None
    return [tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token]


def _save_ids(checkpoint: Checkpoint) -> set[str]:
    mark = SaveMark.read(checkpoint.weight_files()[0])
    return set() if mark is None else {mark.id}
