"""Gives the parameters of Qwen's XML their types. They have no quotes, so only a schema says whether 7 is a string."""

import ast
import collections
import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from ...utils import checks
from .json_calls import dump_json, load_json
from .tools import Schema

REFERENCE = '"$ref": "#'  # in a schema's JSON; inside a string, its quotes would be escaped
_MAX_BRANCHES = 256
_WORDS = {"true": True, "false": False, "null": None, "none": None}  # templates write them as Python does
_MAX_DEPTH = 32  # values that lie deeper keep the types that they were written with
_UNIONS = ("anyOf", "oneOf", "allOf")
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANNOTATIONS = frozenset(("title", "description", "default", "examples", "deprecated", "$comment", "$schema"))


def properties_of(schema: Any, root: Schema) -> Mapping[str, Any]:
    """Returns the schema of each property. Of several for one name, the first counts."""
    given = (branch.get("properties") for branch in _branches(schema, root))
    return collections.ChainMap(*(properties for properties in given if isinstance(properties, dict)))


def _items_of(schema: Any, root: Schema) -> Schema:
    """Returns a schema for an array's items."""
    return {"anyOf": [branch["items"] for branch in _branches(schema, root) if "items" in branch]}


def types_of(schema: Any, root: Schema) -> set[str]:
    """Returns the names of the types that a schema allows, or none if it doesn't say."""
    types: set[str] = set()
    for branch in _branches(schema, root):
        declared = branch.get("type")
        if declared is not None:
            types.update(name for name in _as_list(declared) if isinstance(name, str))
        else:
            types.update(_JSON_TYPES.get(type(value), "string") for value in listed_values(branch))
        if branch.get("nullable") is True:
            types.add("null")
    return types


def listed_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))


def is_free_text(schema: Any, root: Schema) -> bool:
    """Returns whether any string will do, and nothing else but perhaps null."""
    keywords = {keyword for branch in _branches(schema, root) for keyword in branch}
    is_plain = keywords <= ANNOTATIONS | {"type", "anyOf", "$ref", "nullable"}
    return is_plain and types_of(schema, root) - {"null"} == {"string"}


def standalone(schema: Any, root: Schema) -> Any:
    """Returns a part of a schema as a schema of its own, with all that its references point to."""
    if REFERENCE not in json.dumps(schema):
        return schema
    part, whole = json.loads(json.dumps([schema, root]).replace(REFERENCE, f"{REFERENCE}/$defs/root"))
    whole.pop("$id", None)
    return {**part, "$defs": {"root": whole}}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """Yields a schema, and the schemas that it refers to or is made of."""
    waiting = [schema]
    seen: set[int] = set()  # references can form a cycle
    for _ in range(_MAX_BRANCHES):
        if not waiting:
            return
        branch = waiting.pop()
        if isinstance(branch, Mapping) and id(branch) not in seen:
            seen.add(id(branch))
            yield branch
            waiting += [part for keyword in _UNIONS for part in _as_list(branch.get(keyword, []))]
            if "$ref" in branch:
                waiting.append(referent(branch["$ref"], root))


def referent(reference: Any, root: Schema) -> Any:
    """Returns the part of `root` that a `$ref` points to, or None if it points elsewhere."""
    first, *keys = str(reference).split("/")
    found: Any = root if first == "#" else None
    for key in keys:
        found = found.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
    return found


class _Expected:
    """The types that a schema allows at one place in a value. They are cached, since an array's items share them."""

    def __init__(self, schema: Any, root: Schema) -> None:
        self.types = types_of(schema, root)
        self._schema = schema
        self._root = root
        self._properties = properties_of(schema, root)
        self._members: dict[str, _Expected] = {}

    @functools.cached_property
    def item(self) -> "_Expected":
        return _Expected(_items_of(self._schema, self._root), self._root)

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
    """Returns a text's value. It stays a string if it spells no value, or if a string is the only type that fits."""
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
    kind = _JSON_TYPES[type(value)]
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
