"""Checks messages as OpenAI's clients write them, and puts them in the form that vLLM gives a template."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...utils import checks

type Message = dict[str, Any]
type Warn = Callable[[str], None]

MAX_CHARACTERS = 20_000_000
MAX_VALUES = 1_000_000
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # templates differ in which they read
STANDARD_FIELDS = frozenset({"role", "content", "name", "tool_calls", "tool_call_id", *REASONING_FIELDS})

_TEXT_FIELDS = {"refusal": "refusal", "thinking": "thinking", "tool_reference": "name"}  # other types have "text"
_TEXT_TYPES = ("text", "input_text", "output_text", *_TEXT_FIELDS)
# A part's type, or the field that holds its data.
_MEDIA = re.compile(r"(input_)?(image|audio|video|file|prompt_embeds)(_url|_pil|_embeds)?")
# Some clients start their system message with this line. It differs in every request, and so would defeat the prefix
# cache. It is left out of the prompt, as in vLLM.
_BILLING_HEADER = "x-anthropic-billing-header"


def plain_copy(name: str, value: Any) -> Any:
    """Returns a deep copy with dictionaries in place of a client's objects. It stops as soon as it passes a limit."""
    num_characters = 0
    num_values = 0

    def copy(value: Any) -> Any:
        nonlocal num_characters, num_values
        num_values += 1
        if num_values > MAX_VALUES:
            raise ValueError(f"{name} holds more than {MAX_VALUES:,} keys and values, which is the limit")
        if isinstance(value, str):
            num_characters += len(value)
            if num_characters > MAX_CHARACTERS:
                raise ValueError(f"{name} has more than {MAX_CHARACTERS:,} characters, which is the limit")
            return str.__str__(value)  # an enum's value, not its name
        if isinstance(value, Mapping):
            return {copy(key): copy(item) for key, item in value.items()}
        if isinstance(value, list | tuple | Iterator):
            return [copy(item) for item in value]
        if isinstance(value, type):
            return value
        if hasattr(value, "model_dump"):
            return copy(value.model_dump(exclude_none=True))
        if dataclasses.is_dataclass(value):
            return {field.name: copy(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return value

    try:
        return copy(value)
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply, or contains itself") from None


def parse_message(name: str, given: Any, warn: Warn) -> Message:
    """Returns the message without its null fields, and with its content as a list of parts."""
    checks.instance(name, given, dict, 'a dictionary with "role" and "content"')
    has_content = "content" in given or given.get("role") == "assistant" or given.keys() <= STANDARD_FIELDS
    if "role" not in given or not has_content:
        raise ValueError(f'{name} has the keys {list(given)!r:.200}; it needs "role" and "content"')
    role = given["role"]
    checks.instance(f"the role of {name}", role, str, "a string")
    message = {field: value for field, value in given.items() if value is not None}

    content = message.get("content", [])
    checks.instance(f"the content of {name}", content, str | list, "a string or a list of text parts")
    if role == "assistant" and not content and message.get("refusal"):
        content = message.pop("refusal")
    parts = (_parse_part(name, part, warn) for part in (content if isinstance(content, list) else [content]))
    message["content"] = [part for part in parts if part is not None]
    if role == "system":
        message["content"] = list(_without_billing_header(message["content"], warn))

    calls = message.pop("tool_calls", [])
    checks.instance(f"the tool_calls of {name}", calls, list, "a list")
    for index, call in enumerate(calls):
        _check_tool_call(f"tool call {index} of {name}", call)
    if calls:  # an empty list would send many templates down their branch for calls
        message["tool_calls"] = calls

    reasonings = [message[field] for field in REASONING_FIELDS if field in message]
    if role == "assistant" and reasonings:
        if any(other and other != reasonings[0] for other in reasonings):
            warn(f"A message has differing {', '.join(REASONING_FIELDS)} fields, and only the first of those is used")
        message.update(dict.fromkeys(REASONING_FIELDS, reasonings[0]))
    return message


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a tool or a call that has its name: "function", or in transformers' short form the whole."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def with_function_fields(call: dict[str, Any], **fields: Any) -> dict[str, Any]:
    function = function_of(call)
    return call | fields if function is call else call | {"function": function | fields}


def with_parsed_arguments(message: Message, warn: Warn) -> Message:
    """Turns the arguments of a message's calls from OpenAI's JSON text into the objects that templates expect."""
    if "tool_calls" not in message:
        return message
    calls = [
        with_function_fields(call, arguments=_parse_arguments(function_of(call).get("arguments"), warn))
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def for_template(messages: list[Message], *, as_parts: bool, knows_developer: bool) -> list[Message]:
    if not knows_developer and any(message["role"] == "developer" for message in messages):
        messages = [_as_system(message) if message["role"] == "developer" else message for message in messages]
        # Many templates allow a system message only at the start.
        if any(message["role"] == "system" for message in messages[1:]):
            texts = (_joined(message["content"], as_parts) for message in messages if message["role"] == "system")
            merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
            return [merged, *(_with_content(one, as_parts) for one in messages if one["role"] != "system")]
    return [_with_content(message, as_parts) for message in messages]


def _parse_part(name: str, part: Any, warn: Warn) -> dict[str, Any] | None:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        raise ValueError(f'{name} has the part {part!r:.80}; a part is a string or {{"type": "text", "text": ...}}')
    part = {field: value for field, value in part.items() if value is not None}
    kind = str(part.pop("type", ""))
    for label in filter(_MEDIA.fullmatch, (kind, *map(str, part))):
        if kind not in _TEXT_TYPES or "uuid" in part:  # with a uuid, vLLM takes any part for its media
            raise ValueError(f"{name} has a part with {label!r}; only text is supported, so take that part out")
        warn(f"The {label} of a text part is left out of the prompt")
    text = part.pop(_TEXT_FIELDS.get(kind, "text"), None)
    if text is None:
        text = part.pop("text", None)
    if text is None and kind in _TEXT_TYPES:
        warn(f"A part of type {kind!r} has no {_TEXT_FIELDS.get(kind, 'text')!r} field, and is left out of the prompt")
        return None
    if not isinstance(text, str):
        raise ValueError(f"{name} has a part of type {kind!r:.80} with no text; the types are {', '.join(_TEXT_TYPES)}")
    if kind == "tool_reference":
        return {"type": kind, "name": text}
    part.pop("closed", None)  # it belongs to the type "thinking"
    return {"type": "text", "text": text} | part


def _without_billing_header(parts: list[dict[str, Any]], warn: Warn) -> Iterator[dict[str, Any]]:
    for part in parts:
        if not part.get("text", "").startswith(_BILLING_HEADER):
            yield part
            continue
        warn(f"The {_BILLING_HEADER} line of a system message is left out of the prompt")
        if rest := part["text"].partition("\n")[2]:
            yield part | {"text": rest}


def _check_tool_call(name: str, call: Any) -> None:
    checks.instance(name, call, dict, 'a dictionary with "function"')
    if (kind := call.get("type") or "function") != "function":
        raise ValueError(f'{name} has the type {kind!r:.80}; chat templates know only "function"')
    if function_of(call) is call and "name" not in call:
        raise ValueError(f'{name} needs "function": {{"name": ..., "arguments": ...}}')


def _parse_arguments(arguments: Any, warn: Warn) -> dict[str, Any]:
    try:
        parsed = json.loads(arguments) if arguments and isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = arguments
    if isinstance(parsed, dict):
        return parsed
    # A model may well have written them, and a refusal would fail every later turn of the conversation.
    if parsed not in (None, ""):
        warn("The arguments of a tool call are not a JSON object, so the prompt has {} in their place")
    return {}


def _as_system(message: Message) -> Message:
    return {field: value for field, value in message.items() if field != "tools"} | {"role": "system"}


def _with_content(message: Message, as_parts: bool) -> Message:
    parts = message["content"]
    # Even the templates that loop over parts mostly print a tool's result whole.
    is_text_result = message["role"] == "tool" and all(part["type"] == "text" for part in parts)
    return message if as_parts and not is_text_result else message | {"content": _joined(parts, as_parts)}


def _joined(parts: list[dict[str, Any]], keep_empty: bool) -> str:
    texts = (part["text"] if part["type"] == "text" else part["name"] for part in parts)
    return "\n".join(text for text in texts if text or keep_empty)
