"""Writes a model's folder."""

import contextlib
import itertools
import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ... import interrupts
from ..config import ModelConfig
from ..family import Family
from ..loading.checkpoint import INDEX, WEIGHTS, Checkpoint
from ..loading.generation import generation_fields
from ..loading.matching import open_tensors, unwrapped
from ..loading.origin import Origin
from ..loading.sentence_transformers import sentence_files
from ..loading.tensor_files import TensorFiles
from .export import stored_names
from .staging import staged, write_json, write_tensors

logger = logging.getLogger("jax_runner")

MAX_SHARD_BYTES = 4 << 30

_SHARD = re.compile(r"model-\d{5}-of-\d{5}(-\d+)?\.safetensors")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# They describe files that a save doesn't have.
_DROPPED_FIELDS = ("quantization_config", "compression_config", "transformers_weights", "auto_map")

type NamedTensors = Iterable[tuple[str, np.ndarray]]


def save_checkpoint(
    folder: Path,
    shapes: Any,
    family: Family,
    tensors: NamedTensors,
    *,
    tokenizer: Any,  # None: the checkpoint's, if it has one
    generation_config: Mapping[str, Any],
    max_shard_bytes: int,
) -> None:
    origin: Origin = shapes.config.origin
    if origin.is_quantized and folder.resolve() == origin.checkpoint.folder.resolve():
        raise ValueError(f"{folder} holds the quantized checkpoint, and a save is widened; give it another folder")
    if tokenizer is None and origin.checkpoint.has_tokenizer():
        tokenizer = origin.checkpoint.tokenizer()
    generation_config = generation_config or origin.generation_config
    earlier = _earlier_weights(folder)
    written: list[str] = []

    def remove_earlier_weights() -> None:
        for name in earlier:
            if name not in written:
                (folder / name).unlink(missing_ok=True)

    with staged(folder, last=f"{WEIGHTS}*", then=remove_earlier_weights) as staging:
        write_json(staging / "config.json", _config_fields(shapes.config, origin))
        if shapes.config.generates:
            write_json(staging / "generation_config.json", generation_fields(generation_config, origin.text_config))
        if tokenizer is not None:
            _write_tokenizer(staging, tokenizer, shapes.config)
        _copy_settings(staging, shapes.config, origin)
        all_tensors = itertools.chain(tensors, _unused_tensors(shapes, family, origin))
        written += _write_weights(staging, folder, all_tensors, max_shard_bytes)
    if others := sorted({path.name for path in folder.glob("*.safetensors")} - set(written)):
        logger.warning("%s also holds %s, which vLLM may load in place of this save", folder, others[0])


def _copy_settings(staging: Path, config: ModelConfig, origin: Origin) -> None:
    """Those of what comes before the model, and after it."""
    names = [] if config.pooler is None else sentence_files(origin.checkpoint)
    if config.encoder is not None or (origin.is_multimodal and origin.tensors is not None):
        names += _PROCESSOR_FILES
    for path in origin.checkpoint.optional_files(names):
        copy = staging / path.relative_to(origin.checkpoint.folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def _config_fields(config: ModelConfig, origin: Origin) -> dict[str, Any]:
    def describe(fields: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in fields.items() if name not in _DROPPED_FIELDS}
        types = {name: config.dtype for name in ("dtype", "torch_dtype") if name in fields} or {"dtype": config.dtype}
        return kept | types | ({"tie_word_embeddings": config.tied_embeddings} if config.generates else {})

    text = describe(origin.text_config)
    if not origin.is_multimodal or origin.tensors is None:
        return text
    inner = origin.stored_config["text_config"]
    own_names = {name: inner[name] for name in ("architectures", "model_type") if name in inner}
    text.pop("architectures", None)
    shared = {name: text[name] for name in ("eos_token_id",) if name in origin.stored_config and name in text}
    return describe(origin.stored_config) | shared | {"text_config": text | own_names}


def _write_tokenizer(staging: Path, tokenizer: Any, config: ModelConfig) -> None:
    try:
        tokenizer.save_pretrained(staging)
    except Exception as error:  # tokenizers raises the bare class
        raise OSError(f"the tokenizer can't be written: {error}") from error
    settings = Checkpoint(staging).read_json("tokenizer_config.json")
    # Under this name, every version of transformers follows tokenizer.json.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if config.num_token_types > 1:  # that class leaves them out, and a pair would then be read as one text
        names = tokenizer.init_kwargs.get("model_input_names")
        settings["model_input_names"] = names or ["input_ids", "token_type_ids", "attention_mask"]
    if config.encoder is not None:  # transformers' processor and pipeline call methods that only this class has
        settings["tokenizer_class"] = "WhisperTokenizer"
    write_json(staging / "tokenizer_config.json", settings)


def _unused_tensors(shapes: Any, family: Family, origin: Origin) -> Iterator[tuple[str, np.ndarray]]:
    """Those that the engine never loaded, such as a tower for images. They are read from the checkpoint again."""
    if origin.tensors is None:
        return
    own = {name.removesuffix(".weight") for names in stored_names(shapes, family).values() for name in names}
    by_module: dict[str, dict[str, str]] = {}  # from saved names to bare ones
    for bare in origin.tensors:
        name = unwrapped(origin.tensors.stored_name(bare))
        module = name.rpartition(".")[0]
        if name not in own and module not in own and family.is_unused(name, shapes.config):
            by_module.setdefault(module, {})[name] = bare
    if not by_module:
        return
    tensors = None
    with contextlib.suppress(ValueError):
        tensors = open_tensors(Checkpoint(origin.checkpoint.folder).weight_files(), family)
    missing: list[str] = []
    for names in by_module.values():
        # A quantized module's scales go with its values.
        if tensors is None or not all(_is_plain(tensors, bare, origin) for bare in names.values()):
            missing += names
        else:
            yield from ((name, tensors.read(bare)) for name, bare in names.items())
    if missing:
        logger.warning(
            "the save lacks %s and %d more that text doesn't use, since they are quantized or no longer in %s",
            missing[0],
            len(missing) - 1,
            origin.checkpoint.folder,
        )


def _is_plain(tensors: TensorFiles, name: str, origin: Origin) -> bool:
    return name in tensors and (tensors.is_float(name) or not origin.is_quantized)


def _earlier_weights(folder: Path) -> list[str]:
    """A single file would win over new shards, so it comes first: its removal is what makes them count."""
    names = [WEIGHTS, INDEX, *(path.name for path in folder.glob("*.safetensors") if _SHARD.fullmatch(path.name))]
    with contextlib.suppress(ValueError):  # there may be no index, or a damaged one
        listed = Checkpoint(folder).indexed_files() if (folder / INDEX).is_file() else []
        names += [name for name in listed if name.endswith(".safetensors") and Path(name).name == name]
    return names


def _write_weights(staging: Path, folder: Path, tensors: NamedTensors, max_shard_bytes: int) -> list[str]:
    """Holds one shard at a time, and returns the names of its files."""
    shards: list[list[str]] = []
    total_bytes = 0
    for shard in _in_shards(tensors, max_shard_bytes):
        write_tensors(staging / str(len(shards)), shard)
        shards.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    files = [WEIGHTS] if len(shards) == 1 else _free_shard_names(folder, len(shards))
    for index, file in enumerate(files):
        (staging / str(index)).rename(staging / file)
    if len(shards) == 1:
        return files
    weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
    write_json(staging / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
    return [*files, INDEX]


def _in_shards(tensors: NamedTensors, max_shard_bytes: int) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    num_bytes = 0
    for name, tensor in tensors:
        if shard and num_bytes + tensor.nbytes > max_shard_bytes:
            yield shard
            shard = {}
            num_bytes = 0
        shard[name] = tensor
        num_bytes += tensor.nbytes
        interrupts.deliver()
    yield shard


def _free_shard_names(folder: Path, count: int) -> list[str]:
    """None replaces an earlier shard, so a crash can't leave a mix of two saves under one index."""
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    candidates = (
        [f"model-{index + 1:05}-of-{count:05}{suffix}.safetensors" for index in range(count)] for suffix in suffixes
    )
    return next(names for names in candidates if not any((folder / name).exists() for name in names))
