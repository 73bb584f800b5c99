"""Gives the text of a parameter in Qwen's XML the type that its schema asks for."""

import ast
import contextlib
import functools
import json
from typing import Any

from ...utils import checks
from .json_calls import dump_json, load_json
from .tools import Schema
from .xml_parameters import TYPE_NAMES, items_of, properties_of, types_of

_WORDS = {"true": True, "false": False, "null": None, "none": None}  # templates write them as Python does
_MAX_DEPTH = 32  # values that lie deeper keep the types that they were written with


class _Expected:
    """What a schema says of one place in a value. Its answers are kept, since all of an array's items ask the same."""

    def __init__(self, schema: Any, root: Schema) -> None:
        self.types = types_of(schema, root)
        self._schema = schema
        self._root = root
        self._properties = properties_of(schema, root)
        self._members: dict[str, _Expected] = {}

    @functools.cached_property
    def item(self) -> "_Expected":
        return _Expected(items_of(self._schema, self._root), self._root)

    def member(self, key: str) -> "_Expected":
        if key not in self._members:
            self._members[key] = _Expected(self._properties.get(key), self._root)
        return self._members[key]


def typed_json(text: str, schema: Any, root: Schema) -> str:
    """Returns the JSON of a parameter's value."""
    expected = _Expected(schema, root)
    value = _from_text(text, expected.types)
    return dump_json(value if isinstance(value, str) else _retyped(value, expected, _MAX_DEPTH))


def _from_text(text: str, types: set[str]) -> Any:
    """Text that fits no other type stays a string if the schema allows one, or if it spells no value at all."""
    try:
        value = _parse(text)
    except ValueError:
        return text
    if isinstance(value, float):
        value = checks.with_integers(value)
    if "string" in types and value is None and text != "None" and text.lower() != "null":
        return text  # "none" is often meant as a word
    if not isinstance(value, str) and _fits(value, types):
        return value
    if "boolean" in types and text.strip() in ("0", "1"):
        return bool(value)
    return text if "string" in types else value


def _parse(text: str) -> Any:
    """Reads JSON, or a value as Python writes it. Raises ValueError for other text."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with contextlib.suppress(ValueError):
        return load_json(text)
    try:
        if text.startswith(("{", "[")):
            return load_json(json.dumps(ast.literal_eval(text)))
        return int(text) if text.lstrip("+-").isdecimal() else load_json(json.dumps(float(text)))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:  # those that literal_eval may raise
        raise ValueError("no value") from error


def _fits(value: Any, types: set[str]) -> bool:
    kind = TYPE_NAMES[type(value)]
    return kind in types or (kind == "integer" and "number" in types)


def _retyped(value: Any, expected: _Expected, depth: int) -> Any:
    """Mends the types inside an object or an array, such as a number that the model put in quotes."""
    if expected.types and not _fits(value, expected.types) and isinstance(value, str | int | float):
        mended = _from_text(value if isinstance(value, str) else dump_json(value), expected.types)
        value = mended if _fits(mended, expected.types) else value
    if depth and isinstance(value, dict):
        return {key: _retyped(part, expected.member(key), depth - 1) for key, part in value.items()}
    if depth and isinstance(value, list):
        return [_retyped(part, expected.item, depth - 1) for part in value]
    return value
