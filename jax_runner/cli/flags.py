"""The arguments of `LLM` and `SamplingParams` as flags. A flag that isn't given isn't passed on."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from ..engine.params import LoRARequest, SamplingParams

type Flags = Mapping[str, tuple[str, Mapping[str, Any]]]  # by argument name: its help, and how argparse reads it


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def json_object(text: str) -> Any:
    if not isinstance(found := json.loads(text), dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return found


_TEXT: dict[str, Any] = {}
INTEGER = {"type": int, "metavar": "N"}
_INTEGERS = {"type": integers, "metavar": "N,N,..."}
NUMBER = {"type": float, "metavar": "X"}
_OBJECT = {"type": json_object, "metavar": "JSON"}
_SWITCH = {"action": argparse.BooleanOptionalAction}

ENGINE: Flags = {
    "model": ("a Hub name or a folder", {"required": True}),
    "tokenizer": ("a Hub name or a folder, if not the model's", _TEXT),
    "skip_tokenizer_init": ("take and give ids only (off)", _SWITCH),
    "revision": ("a branch, tag or commit on the Hub", _TEXT),
    "dtype": ("auto, bfloat16, float16 or float32", _TEXT),
    "hf_overrides": ("fields that replace those of config.json", _OBJECT),
    "load_format": ("auto, or dummy for random weights", _TEXT),
    "max_model_len": ("the longest prompt plus output", INTEGER),
    "max_num_seqs": ("the most requests in a step", INTEGER),
    "max_num_batched_tokens": ("the most tokens in a step", INTEGER),
    "block_size": ("tokens per cache page: 16, 32, 64 or 128", INTEGER),
    "gpu_memory_utilization": ("the share of the GPU's memory to take", NUMBER),
    "kv_cache_memory_bytes": ("the cache's size in bytes", INTEGER),
    "num_gpu_blocks_override": ("the cache's size in pages", INTEGER),
    "enable_prefix_caching": ("reuse the pages of shared prefixes (on)", _SWITCH),
    "async_scheduling": ("schedule a step while the one before runs (on)", _SWITCH),
    "enforce_eager": ("run operation by operation (off)", _SWITCH),
    "token_buckets": ("the padded step sizes to compile", _INTEGERS),
    "attention_backend": ("auto, mosaic, triton or xla; mosaic and triton are interpreted on a CPU", _TEXT),
    "max_logprobs": ("the most log-probabilities that a request may ask for", INTEGER),
    "logprobs_mode": ("raw_logprobs, or processed_logprobs for those that are sampled from", _TEXT),
    "speculative_config": ('drafts, such as {"method": "ngram", "num_speculative_tokens": 3}', _OBJECT),
    "enable_lora": ("make room for adapters (off)", _SWITCH),
    "max_loras": ("adapters in a step", INTEGER),
    "max_lora_rank": ("the highest rank of an adapter", INTEGER),
    "tensor_parallel_size": ("devices that the model is split over", INTEGER),
    "data_parallel_size": ("replicas, each with its own devices", INTEGER),
    "decode_context_parallel_size": ("devices that share a sequence's cache", INTEGER),
    "capture_collectives": ("keep the collectives among GPUs inside CUDA graphs (off)", _SWITCH),
    "seed": ("seeds sampling and dummy weights", INTEGER),
}

SAMPLING: Flags = {
    "n": ("completions of each prompt", INTEGER),
    "temperature": ("0 is greedy", NUMBER),
    "top_p": ("keep the likeliest tokens that make up this probability", NUMBER),
    "top_k": ("keep this many tokens", INTEGER),
    "min_p": ("keep tokens at least this fraction as likely as the best", NUMBER),
    "max_tokens": ("the most tokens to generate", INTEGER),
    "min_tokens": ("the fewest tokens before a stop", INTEGER),
    "presence_penalty": ("taken from the logits of tokens in the output", NUMBER),
    "frequency_penalty": ("the same, times their count", NUMBER),
    "repetition_penalty": ("scales down the logits of tokens in the prompt or the output", NUMBER),
    "logit_bias": ("added to logits, by token id", _OBJECT),
    "allowed_token_ids": ("the only tokens to sample", _INTEGERS),
    "bad_words": ("a word that must not be generated; may be repeated", {"action": "append"}),
    "logprobs": ("in JSON results: the chosen token's log-probability, and those of the N likeliest", INTEGER),
    "prompt_logprobs": ("the same, for the prompt", INTEGER),
    "stop": ("a string that ends the output; may be repeated", {"action": "append"}),
    "stop_token_ids": ("tokens that end the output", _INTEGERS),
    "include_stop_str_in_output": ("keep the stop string in the text (off)", _SWITCH),
    "ignore_eos": ("go on past the end-of-sequence token (off)", _SWITCH),
    "skip_special_tokens": ("leave special tokens out of the text (on)", _SWITCH),
    "structured_outputs": ('one of json, regex, choice and grammar, such as {"choice": ["yes", "no"]}', _OBJECT),
}


_RANDOMISING = {"n", "temperature", "top_p", "top_k", "min_p", "seed"}
GREEDY_BY_DEFAULT = "It is greedy unless one of --temperature, --top-p, --top-k, --min-p, --n and --seed is given."


def sampling_params(parsed: argparse.Namespace, own: Mapping[str, Any], max_tokens: int) -> SamplingParams:
    """From the flags, with a request's `own` settings over them."""
    settings = given(parsed, SAMPLING) | dict(own)
    is_random = _RANDOMISING & {*vars(parsed), *own} - ({"n"} if settings.get("n") == 1 else set())
    fewest = settings["min_tokens"] if isinstance(settings.get("min_tokens"), int) else 0
    defaults: dict[str, Any] = {"temperature": float(bool(is_random)), "max_tokens": max(max_tokens, fewest)}
    return SamplingParams(**defaults | settings)


def add_lora(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lora", metavar="ADAPTER", help="a PEFT adapter's folder or Hub name; implies --enable-lora")


def with_lora(parsed: argparse.Namespace) -> tuple[dict[str, Any], LoRARequest | None]:
    """The engine's arguments, and the adapter."""
    if parsed.lora is None:
        return given(parsed, ENGINE), None
    return {"enable_lora": True} | given(parsed, ENGINE), LoRARequest("--lora", 1, parsed.lora)


def add_flags(parser: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, (description, reading) in flags.items():
        group.add_argument("--" + name.replace("_", "-"), help=description, default=argparse.SUPPRESS, **reading)


def given(parsed: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    return {name: value for name, value in vars(parsed).items() if name in flags}
