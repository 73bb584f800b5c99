"""Prompts for vLLM's benchmark scripts, from those of its data sets that need no download."""

import argparse
import dataclasses
import itertools
import json
import random
from pathlib import Path
from typing import Any

from ..utils import checks


@dataclasses.dataclass
class BenchmarkPrompt:
    prompt: str
    prompt_len: int  # in tokens
    expected_output_len: int
    multi_modal_data: None = None


def add_dataset_parser(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompts")
    group.add_argument("--dataset-name", choices=("random", "custom"), default="random")
    group.add_argument("--num-prompts", type=int, default=1000)
    group.add_argument("--seed", type=int, default=0)
    group.add_argument("--random-input-len", type=int, default=1024, help="the tokens that are drawn for a prompt")
    group.add_argument("--random-output-len", type=int, default=128)
    group.add_argument("--dataset-path", help='for custom: JSON Lines, each with a "prompt"')
    group.add_argument("--custom-output-len", type=int, default=256)
    group.add_argument("--no-oversample", action="store_true", help="don't repeat a file's prompts")
    group.add_argument("--skip-chat-template", action="store_true", help="take a file's prompts as they are")


def get_samples(args: argparse.Namespace, tokenizer: Any) -> list[BenchmarkPrompt]:
    checks.integer("--num-prompts", args.num_prompts, 1)
    if getattr(args, "enable_multimodal_chat", False):
        raise ValueError("enable_multimodal_chat is not supported; these prompts are text, for `generate`")
    if args.dataset_name == "random":
        prompts = _random_prompts(args, tokenizer)
        output_len = args.random_output_len
    else:
        prompts = _custom_prompts(args, tokenizer)
        output_len = args.custom_output_len
    return [BenchmarkPrompt(prompt, len(tokenizer.encode(prompt)), output_len) for prompt in prompts]


def _random_prompts(args: argparse.Namespace, tokenizer: Any) -> list[str]:
    if args.dataset_path is not None:
        raise ValueError(f"--dataset-path {args.dataset_path!r} needs --dataset-name custom")
    length = checks.integer("--random-input-len", args.random_input_len, 1)
    generator = random.Random(args.seed)
    ordinary_ids = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.added_tokens_decoder))
    prompts = []
    for _ in range(args.num_prompts):
        text = tokenizer.decode(generator.choices(ordinary_ids, k=length))
        # The text may split into more tokens than were drawn. A token that is part of a character has no text.
        token_ids = tokenizer.encode(text.replace("\N{REPLACEMENT CHARACTER}", ""), add_special_tokens=False)
        prompts.append(tokenizer.decode(token_ids[:length]))
    return prompts


def _custom_prompts(args: argparse.Namespace, tokenizer: Any) -> list[str]:
    checks.instance("--dataset-path", args.dataset_path, str, "a JSON Lines file")
    prompts = _read_prompts(Path(args.dataset_path))
    random.Random(args.seed).shuffle(prompts)
    prompts = list(itertools.islice(prompts if args.no_oversample else itertools.cycle(prompts), args.num_prompts))
    if args.skip_chat_template:
        return prompts
    conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(conversations, add_generation_prompt=True, tokenize=False)


def _read_prompts(path: Path) -> list[str]:
    prompts = []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            prompt = json.loads(line)["prompt"]
        except (ValueError, TypeError, KeyError):
            prompt = None
        if not isinstance(prompt, str):
            raise ValueError(f'line {number} of {str(path)!r} must be a JSON object whose "prompt" is text')
        prompts.append(prompt)
    if not prompts:
        raise ValueError(f"{str(path)!r} has no prompts")
    return prompts
