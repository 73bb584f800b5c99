"""Reads a file of prompts: text with one on each line, or JSON Lines."""

import dataclasses
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ..engine.params import SamplingParams

_PROMPT_KEYS = ("prompt", "prompt_token_ids")
_SAMPLING_KEYS = {field.name for field in dataclasses.fields(SamplingParams)}


class Entry(NamedTuple):
    line: int
    prompt: Any  # None for a conversation
    messages: Any  # None for a plain prompt
    sampling: dict[str, Any]  # what the line sets for itself
    extras: dict[str, Any]  # its other keys, which are handed back with the result


def read_prompts(name: str, form: str | None) -> list[Entry]:
    """`name` is "-" for standard input. With no `form`, a .jsonl or .json file, or text that starts so, is JSON."""
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
        text = content.decode(json.detect_encoding(content), "strict")
    except OSError as error:
        raise ValueError(f"{name} can't be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} of {name} is not valid Unicode; save the file as UTF-8") from error
    # Files that were joined end to end have byte-order marks inside.
    numbered = enumerate((line.removeprefix("\ufeff") for line in re.split(r"\r\n?|\n", text)), 1)
    lines = {number: line for number, line in numbered if line.strip()}
    if not lines:
        raise ValueError(f"{name} has no prompts")
    suffix = Path(name).suffix.lower()
    if form is None and suffix != ".txt":
        looks_like_json = re.match(r'\s*((\[\s*)?\{\s*"|\[\s*\d+\s*(,\s*\d+\s*)*\]\s*$)', next(iter(lines.values())))
        form = "jsonl" if suffix in (".jsonl", ".ndjson", ".json") or looks_like_json else "text"
    if form == "jsonl":
        return [_read_json(f"line {number} of {name}", number, line) for number, line in lines.items()]
    return [Entry(number, line, None, {}, {}) for number, line in lines.items()]


def _read_json(name: str, number: int, line: str) -> Entry:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"{name} is not JSON ({reason}); each line must be one whole value") from error
    if isinstance(value, list):
        value = {"messages" if value and isinstance(value[0], dict) else "prompt_token_ids": value}
    fields = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(fields, dict):
        raise ValueError(f"{name} is {line.strip():.40}; it must be a string, an object or a list of messages")
    prompt = {key: fields[key] for key in _PROMPT_KEYS if fields.get(key) is not None}
    messages = fields.get("messages")
    if bool(prompt) == (messages is not None):
        raise ValueError(
            f'{name} has the keys {list(fields)}; it needs either "messages", or "prompt" or "prompt_token_ids"'
        )
    sampling = {key: fields[key] for key in fields if key in _SAMPLING_KEYS and fields[key] is not None}
    if fields.get("max_tokens", 0) is None:  # the one null that means something
        sampling["max_tokens"] = None
    extras = {key: fields[key] for key in fields if key not in (*_SAMPLING_KEYS, *_PROMPT_KEYS, "messages")}
    return Entry(number, prompt or None, messages, sampling, extras)
