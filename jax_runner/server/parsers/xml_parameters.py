"""A parameter of Qwen's XML has no quotes, so only its schema says whether 7 is a number or a string."""

import collections
import json
from collections.abc import Iterator, Mapping
from typing import Any

from .tools import Schema

REFERENCE = '"$ref": "#'  # in a schema's JSON; inside a string, its quotes would be escaped
_MAX_BRANCHES = 256
_UNIONS = ("anyOf", "oneOf", "allOf")
TYPE_NAMES = {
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


def items_of(schema: Any, root: Schema) -> Schema:
    """Returns a schema for an array's items."""
    return {"anyOf": [branch["items"] for branch in _branches(schema, root) if "items" in branch]}


def types_of(schema: Any, root: Schema) -> set[str]:
    """Empty if the schema doesn't say."""
    types: set[str] = set()
    for branch in _branches(schema, root):
        declared = branch.get("type")
        if declared is not None:
            types.update(name for name in _as_list(declared) if isinstance(name, str))
        else:
            types.update(TYPE_NAMES.get(type(value), "string") for value in listed_values(branch))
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
