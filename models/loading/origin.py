"""What a model remembers of its checkpoint, so that a save has the same files, names and unused tensors."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.generation import generation_fields
from ..checkpoint.sentence_transformers import sentence_files
from ..checkpoint.tensor_files import SaveMark, TensorFiles, sample_digest
from ..config import ModelConfig
from ..family import Family, RawConfig
from ..model import Model
from ..quantization.config import read_quantization_config
from .matching import TASK_HEAD, LoadPlan, open_tensors, plain_name, unwrapped
from .slices import WeightMap

_HEAD = "lm_head.weight"

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# These fields of config.json describe files that a save doesn't have.
UNSAVED_FIELDS = ("quantization_config", "compression_config", "transformers_weights", "auto_map")
# A save sets these itself, or they only say how the file was written.
_INCIDENTAL_FIELDS = (
    *UNSAVED_FIELDS,
    *("dtype", "torch_dtype", "tie_word_embeddings", "text_config", "transformers_version", "_name_or_path"),
)
# This text's ids show the rules of a tokenizer, such as lower case, a space before a text and the tokens around it.
_SAMPLE_TEXT = "The Caf\u00e9's  1,024 \ufb01les\n"


class UnusedTensor(NamedTuple):
    """A tensor that the model never loads, such as one of a tower for images. A save carries it over."""

    name: str  # as it is saved
    digest: str  # of a sample, which tells whether a folder still holds this tensor
    source: Path | np.ndarray | None  # a checkpoint's folder, or the values; None: it is quantized or gone


type UnusedTensors = Mapping[str, UnusedTensor]  # by bare name


@dataclasses.dataclass(eq=False)
class Origin:
    """The checkpoint that a model came from. `ModelConfig.origin` holds it."""

    checkpoint: Checkpoint
    stored_config: RawConfig  # config.json
    text_config: RawConfig  # the text model's, with `hf_overrides`
    generation_config: Mapping[str, Any]
    loaded_tokenizer: Any = None  # the checkpoint's own; None if the engine took no such tokenizer
    tensors: TensorFiles | None = None  # their names and shapes; None until they are loaded, and for random weights
    unused: UnusedTensors = dataclasses.field(default_factory=dict)
    held_files: dict[str, bytes] | None = None  # see `side_files`; None until they are read
    own_saves: set[str] = dataclasses.field(default_factory=set)  # the ids of the saves that it has read or written

    def note_load(self, plan: LoadPlan) -> None:
        """Records what a save needs from a load: the tensors' names, the unused tensors and the small files."""
        self.tensors = plan.tensors
        self.unused = _find_unused(plan.tensors, plan.weight_map, self.checkpoint.folder, self.is_quantized)
        self.own_saves |= _save_ids(self.checkpoint)
        if self.checkpoint.is_local:  # it may be gone by the time of a save
            self.held_files = self.side_files(plan.weight_map.model.config)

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
        self.unused = _in_memory(self.unused, family)
        if isinstance(weights, Checkpoint):
            self.own_saves |= _save_ids(weights)
            config = weights.config()
            if not self._has_parts_of(config):
                return self
            tensors = open_tensors(weights.headers(), family)
            is_quantized = read_quantization_config(family.text_config(config) or config) is not None
            found = _in_memory(_find_unused(tensors, WeightMap(shapes, family), weights.folder, is_quantized), family)
            return self._with(self.tensors or tensors, _with_parts_of(self.unused, found))
        if isinstance(weights, Model):
            other = weights.config.origin
            if other is None or not self._has_parts_of(other.stored_config):
                return self
            found = _in_memory(other.unused, family)
            return self._with(self.tensors or other.tensors, _with_parts_of(self.unused, found))
        if isinstance(weights, Mapping) and (given := _given_by_name(weights, self.unused, family)):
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
        """Returns whether a config is of the same kind of model, rather than one being the other's text model."""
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
    mark = SaveMark.of(checkpoint.headers()[0])
    return set() if mark is None else {mark.id}


def _find_unused(tensors: TensorFiles, weight_map: WeightMap, folder: Path, is_quantized: bool) -> UnusedTensors:
    """Returns the checkpoint's tensors that fill no weight. Their values stay in the folder."""
    family = weight_map.family
    config = weight_map.model.config
    stored_names = (unwrapped(tensors.stored_name(bare)) for bare in tensors)
    spare = (name for name in stored_names if family.is_unused(name, config) or TASK_HEAD.search(name))
    names = {family.bare_name(name): name for name in spare}
    if not names:
        return {}
    if _HEAD in names and (config.tied_embeddings or config.origin.text_config.get("tie_word_embeddings")):
        tables = (one.name for one in weight_map.slices if one.name in tensors)
        if any(tensors.are_equal(_HEAD, table) for table in tables):
            del names[_HEAD]  # a copy of the embedding would go stale when that is updated
    used = {name.removesuffix(".weight") for name in weight_map.by_name}
    names = {bare: name for bare, name in names.items() if bare not in used and _module_of(bare) not in used}
    # A quantized module's scales are of no use without its values.
    quantized = {_module_of(bare) for bare in names if is_quantized and not tensors.is_float(bare)}
    return {
        bare: UnusedTensor(name, tensors.digest(bare), None if _module_of(bare) in quantized else folder)
        for bare, name in names.items()
    }


def _in_memory(unused: UnusedTensors, family: Family) -> UnusedTensors:
    """Reads the unused tensors that are in folders, which a training job may delete before it saves."""
    read = zip(unused.items(), read_unused(unused, family), strict=True)
    return {bare: one if one.source is values else one._replace(source=values) for (bare, one), (_, values) in read}


def _given_by_name(weights: Mapping[Any, Any], unused: UnusedTensors, family: Family) -> UnusedTensors:
    """Copies the new values that an update by checkpoint names has for any of `unused`."""
    given = {}
    for name, tensor in weights.items():
        if (bare := plain_name(str(name), family)) in unused and unused[bare].source is not None:
            values = np.array(tensor, order="C")
            given[bare] = UnusedTensor(unused[bare].name, sample_digest(values), values)
    return given


def _with_parts_of(earlier: UnusedTensors, later: UnusedTensors) -> UnusedTensors:
    """Replaces whole parts, such as a tower, since two checkpoints may name the tensors in one differently."""
    replaced = set(map(_part_of, later))
    return {**{bare: one for bare, one in earlier.items() if _part_of(bare) not in replaced}, **later}


def read_unused(unused: UnusedTensors, family: Family) -> Iterator[tuple[str, np.ndarray | None]]:
    """Yields each tensor's name and values. The values are None if it is quantized, or no longer in its folder."""

    @functools.cache
    def open_folder(folder: Path) -> TensorFiles:
        with contextlib.suppress(ValueError):
            return open_tensors(Checkpoint(folder).headers(), family)
        return TensorFiles([])

    for bare, (name, digest, source) in unused.items():
        if isinstance(source, Path):
            tensors = open_folder(source)
            yield name, tensors.read(bare) if bare in tensors and tensors.digest(bare) == digest else None
        else:
            yield name, source


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _part_of(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]
