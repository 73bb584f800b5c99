"""A call as one JSON object, with a name and arguments: Qwen2.5's and Qwen3's between tags, and Llama 3's bare."""

import json
from collections.abc import Mapping
from typing import Any

from .lark import LarkWriter, either, quoted
from .reader import Reading, Sink, TextReader
from .reply import ReplyWriter, TextField
from .syntax import CALL, CALL_END, Turn
from .tools import Schema

_ARGUMENT_KEYS = ("arguments", "parameters")
_OPENERS = ("{", "[")
_NOT_JSON = ("<", "\\")  # outside a string, either ends the object, so that a broken one doesn't swallow the next tag
_STRUCTURE = (*_OPENERS, "}", "]", '"', *_NOT_JSON)


def json_call_grammar(schemas: Mapping[str, Schema], key: str, lark: LarkWriter) -> str:
    heads = {name: quoted(f'{{"name": "{name}", "{key}": ') for name in schemas}
    return either(f'{heads[name]} {lark.json(schema)} "}}"' for name, schema in schemas.items())


def read_json_call(
    turn: Turn, reader: TextReader, reply: ReplyWriter, field: TextField, opening: str, *, is_tagged: bool
) -> Reading[bool]:
    """Reads the object that comes next. If it is no call, the field gets it, after the `opening` that led to it.

    A stream can't take a call back. So one that no grammar checks is held until it has proved to be valid JSON.
    """
    parts = [(yield from reader.character())]
    has_nested = yield from _read_members(reader, parts.append, stops_at_nested=True)
    name = _name_before_arguments("".join(parts)) if has_nested else None
    if name and turn.has_grammar and turn.may_call(name):
        reply.begin_call(name, field)
        yield from _read_object(reader, reply.add_arguments)
        reply.has_cut_call = not (yield from reader.peek()) and reader.is_cut
        yield from _read_rest_of_call(reader, field)
        return True

    nested: list[str] = []
    if has_nested:
        yield from _read_object(reader, nested.append)
        parts += nested
        yield from _read_members(reader, parts.append)
    text = "".join(parts)
    if name is None:  # in any other order of keys, only the whole object tells
        call = _whole_call(text, needs_arguments=not is_tagged)
    elif _object(text) or ((yield from reader.is_at(CALL_END)) and _object(text + "}")):
        call = name, "".join(nested)
    elif not (yield from reader.peek()) and reader.is_cut and CALL_END not in text:
        call = name, "".join(nested)
        reply.has_cut_call = True
    else:
        call = None
    if call is None or not turn.may_call(call[0]):
        # A string that was left open may have run into the next call.
        broken, tag, rest = text.partition(CALL) if is_tagged and not _object(text) else (text, "", "")
        reader.put_back(tag + rest)
        field.add(opening + broken)
        return False
    reply.begin_call(call[0], field)
    reply.add_arguments(call[1])
    return True


def load_json(text: str) -> Any:
    """Parses JSON. Every failure is a ValueError, and so are NaN and Infinity, which clients can't read."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except RecursionError as error:
        raise ValueError("nested too deep") from error
    return value


def dump_json(value: Any) -> str:
    """Writes JSON without escaping Unicode, but for lone surrogates, which UTF-8 can't hold."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _read_object(reader: TextReader, sink: Sink) -> Reading[None]:
    sink((yield from reader.character()))
    yield from _read_members(reader, sink)


def _read_members(reader: TextReader, sink: Sink, stops_at_nested: bool = False) -> Reading[bool]:
    """Passes on the rest of an open object. Returns whether it stopped early, before an object among its values."""
    depth = 1
    while depth:
        marker = yield from reader.until(_STRUCTURE, sink)
        if marker is None or marker in _NOT_JSON:
            break
        if stops_at_nested and marker == "{" and depth == 1:
            return True
        sink((yield from reader.character()))
        if marker == '"':
            yield from _read_string(reader, sink)
        else:
            depth += 1 if marker in _OPENERS else -1
    return False


def _read_string(reader: TextReader, sink: Sink) -> Reading[None]:
    while marker := (yield from reader.through(('"', "\\"), sink)):
        sink(marker)
        if marker == '"':
            return
        sink((yield from reader.character()))


def _read_rest_of_call(reader: TextReader, field: TextField) -> Reading[None]:
    """Reads the closing brace after the arguments, and any keys before it. Anything else is kept as text."""
    parts = [(yield from reader.spaces())]
    if (yield from reader.take("}")):
        return
    if (yield from reader.is_at(",")):
        yield from _read_members(reader, parts.append)
    rest = "".join(parts)
    if _object('{"": 0' + rest) is None:
        field.add(rest)


def _object(text: str) -> dict[str, Any] | None:
    try:
        return load_json(text)
    except ValueError:
        return None


def _name(members: Mapping[str, Any]) -> str | None:
    name = members.get("name")
    return name if isinstance(name, str) and name and name.isprintable() else None


def _name_before_arguments(head: str) -> str | None:
    members = _object(head + "{}}")
    return _name(members) if members and list(members)[-1] in _ARGUMENT_KEYS else None


def _whole_call(text: str, needs_arguments: bool) -> tuple[str, str] | None:
    members = _object(text) or {}
    name = _name(members)
    key = next((key for key in _ARGUMENT_KEYS if key in members), None)
    if name is None:
        return None
    if key is None:  # other keys may be the arguments, misplaced
        return None if needs_arguments or len(members) > 1 else (name, "{}")
    arguments = members[key]
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):  # as OpenAI's API writes them
        arguments = _object(arguments) or arguments
    if arguments is None:
        arguments = {}
    return (name, dump_json(arguments)) if isinstance(arguments, dict) else None
