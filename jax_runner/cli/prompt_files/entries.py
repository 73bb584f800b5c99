"""One prompt of a file, and the fields that every format gives it."""

import dataclasses
from typing import Any, NamedTuple

from ...engine.params import SamplingParams
from ...utils import checks

PROMPT_KEYS = frozenset({"prompt", "prompt_token_ids", "messages"})
SAMPLING_KEYS = frozenset(field.name for field in dataclasses.fields(SamplingParams)) - {"output_kind"}
KNOWN_KEYS = PROMPT_KEYS | SAMPLING_KEYS | {"tools"}


class ApiRequest(NamedTuple):
    """A line of OpenAI's batch files."""

    custom_id: str
    url: str
    body: dict[str, Any]


class Entry(NamedTuple):
    line: int  # where it starts; in a JSON array, its place. Either counts from 1.
    name: str  # what messages call it
    size: int  # its characters in the file
    prompt: dict[str, Any] | None  # None for a conversation
    messages: Any  # None for a plain prompt
    sampling: dict[str, Any]  # what the line sets for itself
    extras: dict[str, Any]  # its other keys, which are handed back with the result
    request: ApiRequest | None = None  # None unless it is a line of an OpenAI batch file


def text_entry(line: int, name: str, text: str) -> Entry:
    return Entry(line, name, len(text), {"prompt": text}, None, {}, {})


def entry_of(line: int, name: str, size: int, fields: dict[str, Any]) -> Entry:
    """Sorts fields into an entry. A null counts as absent, except that a null `max_tokens` fills the context."""
    prompt = {}
    sampling = {}
    extras = {}
    for key, value in fields.items():
        if key in SAMPLING_KEYS:
            if value is not None or key == "max_tokens":
                sampling[key] = value
        elif key not in PROMPT_KEYS:
            extras[key] = value
        elif value is not None:
            prompt[key] = value
    messages = prompt.pop("messages", None)
    if bool(prompt) == (messages is not None):
        raise ValueError(
            f'{name} has the keys {list(fields)!s:.200}; it needs either "messages", or "prompt" or "prompt_token_ids"'
        )
    if not isinstance(prompt.get("prompt", ""), str):
        raise ValueError(f"the prompt of {name} must be a string, not {prompt['prompt']!r:.40}")
    for key in ("messages", "prompt_token_ids"):
        if not isinstance(fields.get(key), list | None):
            raise ValueError(f'"{key}" of {name} must be a list, not {fields[key]!r:.40}')
    if prompt in ({"prompt": ""}, {"prompt_token_ids": []}):
        raise ValueError(f"{name} is empty; it needs at least one token")
    return Entry(line, name, size, prompt or None, messages, sampling, extras)


def is_api_request(fields: dict[str, Any]) -> bool:
    return "body" in fields and ("custom_id" in fields or "url" in fields) and PROMPT_KEYS.isdisjoint(fields)


def api_entry(line: int, name: str, size: int, fields: dict[str, Any]) -> Entry:
    extras = dict(fields)
    checks.one_of(f'"method" of {name}', extras.pop("method", "POST"), ("POST",))
    request = ApiRequest(extras.pop("custom_id", None), extras.pop("url", None), extras.pop("body"))
    checks.instance(f'"custom_id" of {name}', request.custom_id, str, "a string")
    checks.instance(f'"body" of {name}', request.body, dict, "an object")
    if misplaced := sorted(extras.keys() & KNOWN_KEYS):
        raise ValueError(f'{name} has {misplaced} beside its "body"; put them inside it')
    return Entry(line, name, size, None, None, {}, extras, request)


def field_name(written: str) -> str:
    """Returns our name for a field, such as max_tokens for "Max tokens". An unknown field keeps its spelling."""
    name = "_".join(written.lower().replace("-", " ").split())
    return name if name in KNOWN_KEYS else written.strip()
