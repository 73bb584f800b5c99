"""A parameter of Qwen's XML has no quotes, so only its schema says whether 7 is a number or a string."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from .json_calls import dump_json, load_json
from .tools import Schema

REFERENCE = '"$ref": "#'  # in a schema's JSON; inside a string, its quotes would be escaped
_MAX_BRANCHES = 256
_UNIONS = ("anyOf", "oneOf", "allOf")
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_WORDS = {"true": True, "false": False, "null": None, "none": None}  # templates write them as Python does
ANNOTATIONS = frozenset(("title", "description", "default", "examples", "deprecated", "$comment", "$schema"))


def properties_of(root: Schema) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for branch in _branches(root, root):
        if isinstance(branch.get("properties"), Mapping):
            found = {**branch["properties"], **found}
    return found


def types_of(schema: Any, root: Schema) -> set[str]:
    """Empty if the schema doesn't say."""
    types: set[str] = set()
    for branch in _branches(schema, root):
        declared = branch.get("type")
        if declared is not None:
            types.update(name for name in _as_list(declared) if isinstance(name, str))
        else:
            types.update(_TYPE_NAMES.get(type(value), "string") for value in listed_values(branch))
        if branch.get("nullable") is True:
            types.add("null")
    return types


def listed_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))


def is_free_text(schema: Any, root: Schema) -> bool:
    """Whether any string will do, and nothing else but perhaps null."""
    keywords = {keyword for branch in _branches(schema, root) for keyword in branch}
    is_plain = keywords <= ANNOTATIONS | {"type", "anyOf", "$ref", "nullable"}
    return is_plain and types_of(schema, root) - {"null"} == {"string"}


def typed_json(text: str, types: set[str]) -> str:
    """The JSON of a value. Text that fits none of the other types is a string."""
    word = text.strip().lower()
    try:
        value: Any = _WORDS[word] if word in _WORDS else load_json(text)
    except ValueError:
        return dump_json(text)
    kind = _TYPE_NAMES[type(value)]
    if kind == "number" and "number" not in types and value.is_integer():
        value = int(value)
        kind = "integer"
    if kind == "null" and "string" in types and text not in ("null", "None"):  # "none" is often meant as a word
        return dump_json(text)
    fits = kind in types or (kind == "integer" and "number" in types)
    return dump_json(value if fits and kind != "string" else text)


def standalone(schema: Any, root: Schema) -> Any:
    """A part of a schema, with what its references point to."""
    if REFERENCE not in json.dumps(schema):
        return schema
    part, whole = json.loads(json.dumps([schema, root]).replace(REFERENCE, f"{REFERENCE}/$defs/root"))
    whole.pop("$id", None)
    return {**part, "$defs": {"root": whole}}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schema, and those that it refers to or is made of."""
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
    """None if it isn't in this schema."""
    first, *keys = str(reference).split("/")
    found: Any = root if first == "#" else None
    for key in keys:
        found = found.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
    return found
