"""Writes a model's folder."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...utils import interrupts
from ..checkpoint.checkpoint import INDEX, WEIGHTS, Checkpoint
from ..checkpoint.generation import generation_fields
from ..checkpoint.tensor_files import SaveMark
from ..config import ModelConfig
from ..family import Family
from ..loading.origin import UNSAVED_FIELDS, Origin, read_unused
from ..loading.slices import embedding_and_head
from .export import Export
from .replacing import Destination, NamedTensors
from .staging import staging_in, write_json, write_tensors

logger = logging.getLogger("jax_runner")

MAX_SHARD_BYTES = 4 << 30


def save_checkpoint(
    folder: Path,
    export: Export,
    *,
    tokenizer: Any,  # None: the checkpoint's, if it has one
    generation_config: Mapping[str, Any],
    max_shard_bytes: int,
    overwrite: bool,
) -> None:
    config = export.config
    origin: Origin = config.origin
    tokenizer = origin.tokenizer() if tokenizer is None else tokenizer
    generation_config = generation_config or origin.generation_config
    with staging_in(folder) as staging:
        write_json(staging.path / "config.json", _config_fields(config, export.family, origin, export.dtype))
        if config.generates:
            fields = generation_fields(generation_config, origin.text_config)
            write_json(staging.path / "generation_config.json", fields)
        if tokenizer is not None:
            _write_tokenizer(staging.path, tokenizer, config)
        for name, content in origin.side_files(config).items():
            (staging.path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging.path / name).write_bytes(content)

        mark = SaveMark(export.precision, list(map(str, staging.names())))
        _write_pooler(staging.path, itertools.islice(export.tensors, export.num_pooler_tensors), mark)
        tensors: NamedTensors = itertools.chain(export.tensors, _unused_tensors(origin, export.family))
        destination = Destination(staging)
        stale = destination.all_files()
        if not overwrite:
            tensors, stale = destination.protect(tensors, mark, origin, tokenizer)
        written = _write_weights(staging.path, folder, tensors, mark, max_shard_bytes)
        origin.own_saves.add(mark.id)
        staging.commit(entries=(WEIGHTS, INDEX), stale=stale)
    if others := sorted({path.name for path in folder.glob("*.safetensors")} - set(written)):
        logger.warning("%s also holds %s, which vLLM would try to load with this save", folder, others[0])


def _config_fields(config: ModelConfig, family: Family, origin: Origin, dtype: str) -> dict[str, Any]:
    # A load may have untied the head, but only if the family names it. Any other model keeps the checkpoint's field.
    _, head = embedding_and_head(config, family)
    tying = {"tie_word_embeddings": config.tied_embeddings} if config.generates and head else {}

    def describe(fields: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in fields.items() if name not in UNSAVED_FIELDS}
        types = {name: dtype for name in ("dtype", "torch_dtype") if name in fields} or {"dtype": dtype}
        return kept | types | tying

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


def _write_pooler(staging: Path, tensors: NamedTensors, mark: SaveMark) -> None:
    """Writes a file for each of sentence-transformers' modules, from tensors named as "2_Dense/linear.weight"."""
    for folder, own in itertools.groupby(tensors, lambda pair: Path(pair[0]).parent):
        (staging / folder).mkdir(parents=True, exist_ok=True)
        write_tensors(staging / folder / WEIGHTS, {Path(name).name: tensor for name, tensor in own}, mark)


def _unused_tensors(origin: Origin, family: Family) -> Iterator[tuple[str, np.ndarray]]:
    missing = []
    for name, tensor in read_unused(origin.unused, family):
        if tensor is None:
            missing.append(name)
        else:
            yield name, tensor
    if missing:
        logger.warning(
            "the save lacks %s and %d more that text doesn't use, since they are quantized or no longer in %s",
            missing[0],
            len(missing) - 1,
            origin.checkpoint.folder,
        )


def _write_weights(
    staging: Path, folder: Path, tensors: NamedTensors, mark: SaveMark, max_shard_bytes: int
) -> list[str]:
    """Writes the weights, holding one shard at a time, and returns the names of the files."""
    shards: list[list[str]] = []
    total_bytes = 0
    for shard in _in_shards(tensors, max_shard_bytes):
        write_tensors(staging / str(len(shards)), shard, mark)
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
    """Returns names that no earlier shard has, so a crash can't leave a mix of two saves under one index."""
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    candidates = (
        [f"model-{index + 1:05}-of-{count:05}{suffix}.safetensors" for index in range(count)] for suffix in suffixes
    )
    return next(names for names in candidates if not any((folder / name).exists() for name in names))
