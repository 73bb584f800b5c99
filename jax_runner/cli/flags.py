"""The arguments of `LLM` and `SamplingParams` as flags. A flag that isn't given isn't passed on."""

import argparse
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ..config.engine import EngineConfig
from ..config.engine_args import INTEGER, INTEGERS, NUMBER, OBJECT, SWITCH, flag_of
from ..engine.params import LoRARequest, SamplingParams

type Flags = Mapping[str, tuple[str, Mapping[str, Any]]]  # by argument name: its help, and how argparse reads it


def _engine_flags(fields: Iterable[dataclasses.Field[Any]]) -> Flags:
    flags: dict[str, Any] = {"model": ("a Hub name or a folder", {"required": True})}
    return flags | {field.name: flag_of(field) for field in fields if field.metadata["help"]}


ENGINE = _engine_flags(dataclasses.fields(EngineConfig))
COMPILED = _engine_flags(field for field in dataclasses.fields(EngineConfig) if field.metadata["shapes_programs"])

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
    "logit_bias": ("added to logits, by token id", OBJECT),
    "allowed_token_ids": ("the only tokens to sample", INTEGERS),
    "bad_words": ("a word that must not be generated; may be repeated", {"action": "append"}),
    "logprobs": ("in JSON results: the chosen token's log-probability, and those of the N likeliest", INTEGER),
    "prompt_logprobs": ("the same, for the prompt", INTEGER),
    "stop": ("a string that ends the output; may be repeated", {"action": "append"}),
    "stop_token_ids": ("tokens that end the output", INTEGERS),
    "include_stop_str_in_output": ("keep the stop string in the text (off)", SWITCH),
    "ignore_eos": ("go on past the end-of-sequence token (off)", SWITCH),
    "skip_special_tokens": ("leave special tokens out of the text (on)", SWITCH),
    "structured_outputs": ('one of json, regex, choice and grammar, such as {"choice": ["yes", "no"]}', OBJECT),
}


_RANDOMISING = {"n", "temperature", "top_p", "top_k", "min_p", "seed"}
GREEDY_BY_DEFAULT = "It is greedy unless one of --temperature, --top-p, --top-k, --min-p, --n and --seed is given."


def sampling_params(parsed: argparse.Namespace, own: Mapping[str, Any], max_tokens: int) -> SamplingParams:
    """Returns the parameters that the flags give, with a request's `own` settings over them."""
    settings = given(parsed, SAMPLING) | dict(own)
    is_random = _RANDOMISING & {*vars(parsed), *own} - ({"n"} if settings.get("n") == 1 else set())
    fewest = settings["min_tokens"] if isinstance(settings.get("min_tokens"), int) else 0
    defaults: dict[str, Any] = {"temperature": 1.0 if is_random else 0.0, "max_tokens": max(max_tokens, fewest)}
    return SamplingParams(**defaults | settings)


def add_lora(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lora", metavar="ADAPTER", help="a PEFT adapter's folder or Hub name; implies --enable-lora")


def with_lora(parsed: argparse.Namespace) -> tuple[dict[str, Any], LoRARequest | None]:
    """Returns the engine's arguments, and the adapter of --lora if there is one."""
    if parsed.lora is None:
        return given(parsed, ENGINE), None
    return {"enable_lora": True} | given(parsed, ENGINE), LoRARequest("--lora", 1, parsed.lora)


def add_flags(parser: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, (description, reading) in flags.items():
        group.add_argument("--" + name.replace("_", "-"), help=description, default=argparse.SUPPRESS, **reading)


def given(parsed: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    return {name: value for name, value in vars(parsed).items() if name in flags}
