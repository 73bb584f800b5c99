"""Tools' schemas often name types as a programming language does. This puts JSON Schema's names in their place."""

import re
from collections.abc import Mapping
from typing import Any

_NAMES = {
    "string": r"str(ing)?|text|(var)?char|enum",
    "integer": r"integer|u?int\d*|long|short|unsigned",
    "number": r"number|float\d*|double",
    "boolean": r"bool(ean)?",
    "object": r"object|dict(\[.*\])?",
    "array": r"arr(ay)?|(list|tuple|sequence)(\[.*\])?",
    "null": r"null|none(type)?",
}
_SPELLINGS = {name: re.compile(f"{pattern}|any") for name, pattern in _NAMES.items()}
# Only these hold schemas. Under any other, such as `const` or `default`, a key named "type" is data.
_WITH_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def with_standard_types(schema: Any) -> Any:
    """Returns a copy of a schema, or of a list of them. A name that isn't known stays as it is."""
    if isinstance(schema, list):
        return list(map(with_standard_types, schema))
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword == "type":
            names = [name for given in (value if isinstance(value, list) else [value]) for name in _standard(given)]
            copy[keyword] = names[0] if len(names) == 1 else names
        elif keyword in _WITH_SCHEMAS:
            copy[keyword] = with_standard_types(value)
        elif keyword in _WITH_NAMED_SCHEMAS and isinstance(value, Mapping):
            copy[keyword] = {name: with_standard_types(part) for name, part in value.items()}
    return copy


def _standard(given: Any) -> list[Any]:
    if not isinstance(given, str) or given in _NAMES:
        return [given]
    return [name for name, spelling in _SPELLINGS.items() if spelling.fullmatch(given.strip().lower())] or [given]
