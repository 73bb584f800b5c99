"""Advice for the end of an error message, where a folder lacks a model's files. It goes by the files that are there."""

import re
from collections.abc import Sequence
from pathlib import Path

GGUF_ADVICE = "GGUF is not supported, so use the safetensors checkpoint that it was made from"
TIKTOKEN_ADVICE = "tiktoken's files don't say how to split text, so use the model's tokenizer.json"
GATHER_ADVICE = "a DeepSpeed or FSDP run must gather the whole weights before it saves them"
ADAPTER_ADVICE = "enable_lora=True, and give this folder to generate as a LoRARequest"

_TRAINER_STATE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|random_states")
_MISTRAL_VOCABULARY = re.compile(r"tekken.*\.json|tokenizer\.model\.v\w+")
_SHARD = re.compile(r"-\d+-of-\d+\.safetensors$")


def format_advice(names: Sequence[str]) -> str:
    """Returns advice for weights in a format that is never loaded, or nothing if there are none or safetensors too."""
    suffixes = {Path(name).suffix for name in names if "/" not in name and not _TRAINER_STATE.match(name)}
    if ".safetensors" in suffixes:
        return ""
    if ".gguf" in suffixes:
        return f"; {GGUF_ADVICE}"
    if suffixes & {".bin", ".pt", ".pth"}:
        return (
            "; its weights are pickles (.bin or .pth), which can run code and are never loaded. If you trust them, "
            "load them with transformers and call save_pretrained, which writes safetensors"
        )
    return ""


def layout_advice(names: Sequence[str]) -> str:
    """Returns advice for a model that isn't laid out as transformers saves one. `names` are paths in the folder."""
    inner = [str(Path(name).parent) for name in names if name.endswith("/config.json")]
    if inner:
        last = max(inner, key=lambda name: (len(name), name))  # so checkpoint-1000 comes after checkpoint-900
        return f"; give one of the folders in it, such as {last}"
    if "params.json" in names or "consolidated.safetensors" in names:
        return "; it is in Mistral's or Meta's own format, so use the model's release in transformers' format"
    if any(name.endswith((".distcp", "_model_states.pt")) for name in names):
        return "; it holds a trainer's state, so merge that with `accelerate merge-weights` or zero_to_fp32.py"
    return format_advice(names)


def naming_advice(names: Sequence[str]) -> str:
    """Returns advice for safetensors files under other names than the usual ones."""
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    files = [name for name in names if name.endswith(".safetensors")]
    if not indexes and any(map(_SHARD.search, files)):
        return ", nor the model.safetensors.index.json that shards need; download or save the model again"
    if found := indexes or files:
        return f'; if {found[0]} is the model, add "transformers_weights": "{found[0]}" to config.json'
    return "; weights must be safetensors"


def tokenizer_advice(names: Sequence[str]) -> str:
    """Returns advice for a vocabulary in a format that is never loaded, or nothing if there is none."""
    if found := [name for name in names if name.endswith((".tiktoken", "tiktoken.model"))]:
        return f" but {found[0]}; {TIKTOKEN_ADVICE}"
    if found := [name for name in names if _MISTRAL_VOCABULARY.fullmatch(name)]:
        return f" but {found[0]}, which is in Mistral's own format; use the model's tokenizer.json"
    return ""
