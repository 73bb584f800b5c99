"""Hashes of what decides a job's results, which result files store so that `--resume` can recognize them."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.engine import EngineConfig
from . import flags
from .prompt_files import Entry

if TYPE_CHECKING:
    from ..models.checkpoint.checkpoint import Checkpoint

_DIGEST_CHARS = 12
# A name that is added to either list keeps earlier files from being resumed.
_JOB_FLAGS = ("chat", "seed", "revision", "dtype", "hf_overrides", "load_format", "logprobs_mode")
_MODEL_FLAGS = (
    *("quantization", "kv_cache_dtype", "tokenizer_revision", "skip_tokenizer_init"),
    *("runner", "convert", "pooler_config", "enable_return_routed_experts"),
)


def entry_digest(entry: Entry) -> str:
    return _digest([entry.prompt, entry.messages, entry.sampling, entry.extras, *(entry.request or ())])


def flags_digest(parsed: argparse.Namespace) -> str:
    sources = [_identity(name) for name in (parsed.model, parsed.lora, getattr(parsed, "tokenizer", None)) if name]
    settings = flags.given(parsed, flags.SAMPLING) | {name: getattr(parsed, name, None) for name in _JOB_FLAGS}
    return _digest([sources, settings])


def model_digest(parsed: argparse.Namespace) -> str:
    """Hashes the files of the model, its tokenizer and its adapter, and the flags that say how to read them."""
    from ..models.checkpoint.checkpoint import Checkpoint
    from ..models.lora.peft_config import ADAPTER_CONFIG
    from ..models.lora.tensors import ADAPTER_WEIGHTS

    def option(name: str) -> Any:
        return getattr(parsed, name, getattr(EngineConfig, name))

    model = Checkpoint(parsed.model, option("revision"), download_dir=option("download_dir"))
    parts: list[Any] = [list(map(option, _MODEL_FLAGS)), _settings(model)]
    if option("load_format") != "dummy":
        parts.append(_samples(model.weight_files()))
    if (option("tokenizer") or option("tokenizer_revision")) and not option("skip_tokenizer_init"):
        name = option("tokenizer") or parsed.model
        parts.append(_settings(Checkpoint(name, option("tokenizer_revision"), download_dir=option("download_dir"))))
    if parsed.lora is not None:
        adapter = Checkpoint(parsed.lora, small_files=[ADAPTER_CONFIG])
        parts += [adapter.read_json(ADAPTER_CONFIG), _samples(adapter.weight_files(ADAPTER_WEIGHTS))]
    return _digest(parts)


def _settings(checkpoint: "Checkpoint") -> dict[str, Any]:
    from ..models.checkpoint.sentence_transformers import sentence_files

    return checkpoint.read_settings(also=sentence_files(checkpoint))


def _samples(files: list[Path]) -> dict[str, str]:
    """Returns a hash of a sample of every tensor, since training may have changed only a few."""
    from ..models.checkpoint.tensor_files import TensorFiles

    tensors = TensorFiles(files)
    return {name: tensors.digest(name) for name in tensors}


def _identity(name: str) -> str:
    """Identifies a folder by its weights and not by its path, so that a job can move to another machine."""
    from ..models.checkpoint.tensor_files import fingerprint

    folder = Path(name).expanduser()
    files = sorted(path for path in folder.glob("*.safetensors") if path.is_file())
    if files:
        return fingerprint(files)
    return folder.resolve().name if folder.is_dir() else name


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGEST_CHARS]
