"""A call as Qwen3.5 and Qwen3-Coder write it, inside the tags of a call:

<function=tide>
<parameter=port>
Brest
</parameter>
</function>
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from ...utils import checks
from .json_calls import dump_json
from .lark import LarkWriter, either, quoted
from .reader import END, Reading, Sink, TextReader
from .reply import ReplyWriter, TextField
from .syntax import CALL, CALL_END, Turn
from .tools import Schema
from .xml_parameters import (
    ANNOTATIONS,
    REFERENCE,
    is_free_text,
    listed_values,
    properties_of,
    referent,
    standalone,
    typed_json,
    types_of,
)

FUNCTION = "<function="
_FUNCTION_END = "</function>"
_PARAMETER = "<parameter="
_VALUE_END = "\n</parameter>"
# Without a grammar, models sometimes put spaces inside a parameter's tags, or leave out a line break or a closing tag.
_PARAMETER_WORDS = ("<", "parameter", "=")
_VALUE_END_WORDS = ("<", "/", "parameter", ">")
# A value may speak of the other tags, so they end it only where the markup goes on as it would after a call.
_LOOSE_VALUE_ENDS = (
    _VALUE_END_WORDS,
    _PARAMETER_WORDS,
    *((_FUNCTION_END, word) for word in (CALL_END, CALL, FUNCTION, END)),
    *((CALL_END, word) for word in (CALL, FUNCTION, END)),
    (CALL, FUNCTION),
    (FUNCTION,),
)
_TAG_STARTS = ("<parameter", "</parameter", "< ", "</ ", _FUNCTION_END, CALL_END, CALL)
_LOOSE_MARKERS = (*_TAG_STARTS, *(f"\n{start}" for start in (*_TAG_STARTS, FUNCTION)))
_BODY_STARTS = (_PARAMETER_WORDS, (_FUNCTION_END,), (CALL_END,), (END,))
_BODY_ENDS = (_FUNCTION_END, CALL_END, CALL, FUNCTION)
_KEY = re.compile(r"[^<>\n]+")
_OBJECT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


def xml_call_grammar(schemas: Mapping[str, Schema], lark: LarkWriter) -> str:
    return either(
        lark.rule(f"{quoted(f'{FUNCTION}{name}>\n')} {_parameters_grammar(name, schema, lark)} {quoted(_FUNCTION_END)}")
        for name, schema in schemas.items()
    )


def read_xml_call(turn: Turn, reader: TextReader, reply: ReplyWriter, field: TextField, opening: str) -> Reading[bool]:
    """Reads the function that comes next. If it is no call, the field gets it, after the `opening` that led to it."""
    yield from reader.take(FUNCTION)
    name, header = yield from _read_name(reader)
    # Without a body, the model only spoke of it, or began again.
    if not name or not turn.may_call(name) or not (yield from reader.is_at_words(*_BODY_STARTS)):
        field.add(opening + FUNCTION + header)
        return False
    reply.begin_call(name, field)
    reply.add_arguments("{")
    root = turn.tools.schemas.get(name, {})
    properties = properties_of(root, root)
    separator = ""
    while (marker := (yield from reader.until((*_BODY_ENDS, "<"), field.add))) == "<":
        if (tag := (yield from reader.take_words(*_PARAMETER_WORDS))) is None:
            field.add((yield from reader.character()))
            continue
        key, header = yield from _read_name(reader)
        if not key:
            field.add(tag + header)
            continue
        field.make_way_for_call()
        reply.add_arguments(f"{separator}{dump_json(key)}: ")
        yield from _read_value(reader, reply, properties.get(key), root, turn.has_grammar)
        separator = ", "
    field.make_way_for_call()
    reply.has_cut_call = marker is None and reader.is_cut
    if not reply.has_cut_call:  # the arguments of a call that was cut off must not look complete
        reply.add_arguments("}")
        yield from reader.take(_FUNCTION_END)
    return True


def _read_name(reader: TextReader) -> Reading[tuple[str, str]]:
    """Returns the name in a tag, which is empty if the tag isn't closed, and all the text that was read."""
    parts: list[str] = []
    yield from reader.until((">", "<", "\n"), parts.append)
    text = "".join(parts)
    return (text.strip(), text + ">") if (yield from reader.take(">")) else ("", text)


def _read_value(reader: TextReader, reply: ReplyWriter, schema: Any, root: Schema, has_grammar: bool) -> Reading[None]:
    yield from reader.take("\n")
    if has_grammar and not (is_free_text(schema, root) or _words(schema, root)):
        yield from _read_value_text(reader, reply.add_arguments, has_grammar)  # the grammar made it JSON
    elif types_of(schema, root) <= {"string"}:
        reply.add_arguments('"')
        if (yield from _read_value_text(reader, lambda text: reply.add_arguments(dump_json(text)[1:-1]), has_grammar)):
            reply.add_arguments('"')
    else:
        parts: list[str] = []
        yield from _read_value_text(reader, parts.append, has_grammar)
        reply.add_arguments(typed_json("".join(parts), schema, root))


def _read_value_text(reader: TextReader, sink: Sink, has_grammar: bool) -> Reading[bool]:
    """Passes on a value's text, and drops its closing tag. Returns False if it was cut off."""
    if has_grammar:
        return (yield from reader.through((_VALUE_END,), sink)) is not None
    while (yield from reader.until(_LOOSE_MARKERS, sink)):
        if (yield from reader.is_at_words(*_LOOSE_VALUE_ENDS)):
            yield from reader.take_words(*_VALUE_END_WORDS)
            return True
        sink((yield from reader.character()))
    return not reader.is_cut


def _words(schema: Any, root: Schema) -> list[str]:
    """Returns the choices of a parameter that is one of several strings, if each can go without quotes."""
    if isinstance(schema, Mapping) and schema.keys() - ANNOTATIONS == {"$ref"}:
        schema = referent(schema["$ref"], root)
    if not isinstance(schema, Mapping) or len(schema.keys() - ANNOTATIONS - {"type"}) != 1:
        return []
    values = listed_values(schema)
    are_words = all(isinstance(value, str) and _VALUE_END not in value for value in values)
    return values if are_words and types_of(schema, root) == {"string"} else []


def _parameters_grammar(name: str, root: Schema, lark: LarkWriter) -> str:
    """Returns an expression for a tool's parameters. They come in the schema's order, as they do in JSON."""
    where = f"the parameters of the tool {name!r}"
    if unknown := sorted(root.keys() - _OBJECT_KEYWORDS):
        raise ValueError(
            f"{where} have {checks.brief(unknown)} at their top, which can't be enforced in this model's format; "
            "give properties and required"
        )
    properties = root.get("properties", {})
    required = root.get("required", [])
    checks.instance(f"properties in {where}", properties, Mapping, "an object")
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise TypeError(f"required in {where} must be a list of strings, not {checks.brief(required)}")
    others = {key: root.get("additionalProperties", {}) for key in required if key not in properties}

    root_size = len(json.dumps(root))
    parts = []
    for key, schema in {**properties, **others}.items():
        written = json.dumps(schema)
        lark.count_schema(len(written) + (root_size if REFERENCE in written else 0))
        if not _KEY.fullmatch(key) or key != key.strip():
            raise ValueError(f"{where} have the name {checks.brief(key)}, which this model's format can't write")
        value = _value_grammar(schema, root, lark) if key in properties else _json_value_grammar(schema, root, lark)
        parameter = f"{quoted(f'{_PARAMETER}{key}>\n')} {value} {quoted('\n')}"
        parts.append(parameter if key in required else f"({parameter})?")
    return " ".join(parts)


def _value_grammar(schema: Any, root: Schema, lark: LarkWriter) -> str:
    if is_free_text(schema, root):
        return lark.text_through(_VALUE_END)
    if words := _words(schema, root):
        return either(quoted(word + _VALUE_END) for word in words)
    return _json_value_grammar(schema, root, lark)


def _json_value_grammar(schema: Any, root: Schema, lark: LarkWriter) -> str:
    """Returns an expression for a value as JSON. A string with a pattern or a length needs that, to be enforced."""
    return f"{lark.json(standalone({} if schema is True else schema, root))} {quoted(_VALUE_END)}"
