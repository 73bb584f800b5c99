"""Complete prompts and print the results."""

import argparse
import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from ..engine.outputs.results import RequestOutput
from . import flags
from .prompt_files import Entry, read_prompts

if TYPE_CHECKING:
    from ..engine.inputs.input_processor import InputProcessor

_EXAMPLE_PROMPT = "The three primary colours are"
_MAX_TOKENS = 64
_MAX_INTERPRETED_TOKENS = 4  # each takes seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = flags.GREEDY_BY_DEFAULT
    parser.add_argument("prompts", nargs="*", metavar="prompt", help=f"default: {_EXAMPLE_PROMPT!r}")
    parser.add_argument("--prompt", action="append", default=[], help="one more prompt; may be repeated")
    parser.add_argument("--chat", action="store_true", help="send each text as a user's message")
    flags.add_lora(parser)
    files = parser.add_argument_group("files", "Each result is written as a line of JSON as soon as it is finished.")
    files.add_argument(
        "--input", metavar="FILE", help="prompts or conversations, one on each line; - is standard input"
    )
    files.add_argument("--input-format", choices=("text", "jsonl"), help="default: by its name and its first line")
    files.add_argument("--output", metavar="FILE", help="a new file for the results (standard output)")
    flags.add_flags(parser, "engine", flags.ENGINE)
    flags.add_flags(parser, "sampling", flags.SAMPLING)


def run(parsed: argparse.Namespace) -> None:
    # All that can be checked comes before the slow part.
    flags.sampling_params(parsed, {}, _MAX_TOKENS)
    texts = [*parsed.prompts, *parsed.prompt]
    if parsed.input is not None and texts:
        raise ValueError("give prompts or --input, not both")
    if is_example := parsed.input is None and not texts:
        texts = [_EXAMPLE_PROMPT]
    entries = [Entry(number, text, None, {}, {}) for number, text in enumerate(texts, 1)]
    entries = entries or read_prompts(parsed.input, parsed.input_format)
    names = [f"prompt {entry.line - 1}" if texts else f"line {entry.line} of {parsed.input}" for entry in entries]
    for name, entry in zip(names, entries, strict=True):
        with _blaming(name):
            flags.sampling_params(parsed, entry.sampling, _MAX_TOKENS)
    path = None if parsed.output is None else Path(parsed.output).expanduser()
    if path is not None and path.is_file() and path.stat().st_size:
        raise ValueError(f"--output {parsed.output} is not empty; remove it, or name another")
    with _opened(path):
        pass

    from tqdm.auto import tqdm

    from ..assembly import start_engine
    from ..engine.client import OutputKind, stream

    arguments, lora = flags.with_lora(parsed)
    with start_engine(**arguments) as engine:
        processor = engine.input_processor
        max_tokens = _MAX_INTERPRETED_TOKENS if engine.runner.plan.spec.groups.is_interpreted else _MAX_TOKENS
        plain = flags.sampling_params(parsed, {}, max_tokens)
        processor.process([[0]], dataclasses.replace(plain, seed=0), lora)  # so that no line is blamed for a flag
        groups = []
        for name, entry in zip(names, entries, strict=True):
            params = flags.sampling_params(parsed, entry.sampling, max_tokens) if entry.sampling else plain
            with _blaming(name):
                groups += processor.process(
                    [_as_prompt(processor, name, entry, parsed.chat)], params, lora, names=[name]
                )
        if is_example:
            print(f"No prompt was given, so continuing {_EXAMPLE_PROMPT!r}", file=sys.stderr)
        by_id = {group.id: entry for group, entry in zip(groups, entries, strict=True)}
        results = tqdm(stream(engine.core, groups, OutputKind.FINAL_ONLY), "Generating", len(groups), unit=" prompts")
        if texts and path is None:
            in_order = sorted(results, key=lambda result: by_id[result.request_id].line)
            print(*(output.text for result in in_order for output in result.outputs), sep="\n\n")
            return
        with _opened(path) as file:
            for result in results:
                results.write(_as_json(by_id[result.request_id], result), file)
                file.flush()


def _as_prompt(processor: "InputProcessor", name: str, entry: Entry, as_chat: bool) -> Any:
    from ..engine.inputs.chat import FOR_AN_ANSWER, chat_prompts

    messages = entry.messages
    prompt = entry.prompt
    if as_chat and messages is None and (isinstance(prompt, str) or prompt.keys() == {"prompt"}):
        messages = [{"role": "user", "content": prompt if isinstance(prompt, str) else prompt["prompt"]}]
    options = FOR_AN_ANSWER | {"tools": entry.extras.get("tools")}
    return prompt if messages is None else chat_prompts(processor, [messages], options, name)[0]


def _as_json(entry: Entry, result: RequestOutput) -> str:
    """The line's own keys come back under "extra", where they can't collide with ours."""
    record: dict[str, Any] = {"line": entry.line, "prompt": result.prompt, "text": result.outputs[0].text}
    record["outputs"] = [
        _without_nones(dataclasses.asdict(output, dict_factory=_for_json)) for output in result.outputs
    ]
    if result.prompt_logprobs is not None:
        record["prompt_logprobs"] = dataclasses.asdict(result, dict_factory=_for_json)["prompt_logprobs"]
    return json.dumps(record | ({"extra": entry.extras} if entry.extras else {}))


def _for_json(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no minus infinity, which is the processed log-probability of a token that was filtered out."""
    return {name: None if value == -math.inf else value for name, value in fields}


def _without_nones(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(str(error) if name in str(error) else f"{name}: {error}") from error


@contextlib.contextmanager
def _opened(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    try:
        with path.open("a", encoding="utf-8") as file:
            yield file
    except OSError as error:
        raise ValueError(f"--output {path} can't be written: {error.strerror}") from error
