"""Checks a request's `tools` and `tool_choice`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...utils import checks

_NAME = re.compile(r'[^\s<>"\\]{1,256}')  # the names that every format can write
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}

# Tools' schemas often name types as a programming language does. These are the spellings of JSON Schema's names.
_TYPE_NAMES = {
    "string": r"str(ing)?|text|(var)?char|enum",
    "integer": r"integer|u?int\d*|long|short|unsigned",
    "number": r"number|float\d*|double",
    "boolean": r"bool(ean)?",
    "object": r"object|dict(\[.*\])?",
    "array": r"arr(ay)?|(list|tuple|sequence)(\[.*\])?",
    "null": r"null|none(type)?",
}
_SPELLINGS = {name: re.compile(f"{pattern}|any") for name, pattern in _TYPE_NAMES.items()}
# Only these keywords hold schemas. Under any other, such as `const` or `default`, a key named "type" is data.
_WITH_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")

type Schema = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class ToolUse:
    schemas: Mapping[str, Schema]  # of the arguments, for each function that may be called
    is_required: bool = False
    is_named: bool = False
    is_strict: bool = False  # whether calls that the model chooses to make must follow the schemas
    is_parallel: bool = True

    @property
    def is_auto(self) -> bool:
        """Returns whether the model chooses between a call and an answer."""
        return bool(self.schemas) and not self.is_required


def tool_use(
    tools: Sequence[Any] | None = None, tool_choice: Any = None, parallel_tool_calls: bool | None = None
) -> ToolUse:
    checks.instance("tools", tools, list | tuple | None, "a list")
    functions = [_function(f"tools[{index}]", tool) for index, tool in enumerate(tools or ())]
    schemas = {each["name"]: each["parameters"] for each in functions}
    is_parallel = parallel_tool_calls is not False

    if tool_choice == "none":
        return ToolUse({})
    is_strict = any(each.get("strict") for each in functions)
    if tool_choice in (None, "auto"):
        return ToolUse(schemas, is_strict=is_strict, is_parallel=is_parallel)
    if isinstance(tool_choice, Mapping) and tool_choice.get("type") == "allowed_tools":
        allowed, is_required = _allowed_tools(tool_choice.get("allowed_tools"), schemas)
        # The template shows the model every tool, so only a grammar keeps it from the others.
        is_strict = bool(allowed) and (is_strict or len(allowed) < len(schemas))
        return ToolUse(allowed, is_required=is_required, is_strict=is_strict, is_parallel=is_parallel)
    if tool_choice != "required" and not isinstance(tool_choice, Mapping):
        raise ValueError(
            f"tool_choice must be 'none', 'auto', 'required' or a function, not {checks.brief(tool_choice)}"
        )
    if not schemas:
        raise ValueError(f"tool_choice={checks.brief(tool_choice)} needs at least one function in tools")
    if tool_choice == "required":
        return ToolUse(schemas, is_required=True, is_parallel=is_parallel)
    checks.one_of("tool_choice.type", tool_choice.get("type", "function"), ("function", "allowed_tools"))
    name = _chosen_name("tool_choice", tool_choice, schemas)
    return ToolUse({name: schemas[name]}, is_required=True, is_named=True, is_parallel=False)


def _allowed_tools(given: Any, schemas: Mapping[str, Schema]) -> tuple[dict[str, Schema], bool]:
    """Returns the schemas of the functions that may be called, and whether a call is required."""
    where = "tool_choice.allowed_tools"
    checks.instance(where, given, Mapping, "an object with mode and tools")
    checks.one_of(f"{where}.mode", given.get("mode"), ("auto", "required"))
    checks.instance(f"{where}.tools", given.get("tools"), list | tuple, "a list")
    names = [_chosen_name(f"{where}.tools[{index}]", tool, schemas) for index, tool in enumerate(given["tools"])]
    is_required = given["mode"] == "required"
    if is_required and not names:
        raise ValueError(f"{where}.mode='required' needs at least one function in {where}.tools")
    return {name: schemas[name] for name in names}, is_required


def _chosen_name(where: str, tool: Any, schemas: Mapping[str, Schema]) -> str:
    name = _function(where, tool)["name"]
    if name not in schemas:
        raise ValueError(f"{where} names {name!r}, and tools has only {checks.brief(list(schemas))}")
    return name


def _function(where: str, tool: Any) -> Mapping[str, Any]:
    checks.instance(where, tool, Mapping, "an object")
    checks.one_of(f"{where}.type", tool.get("type", "function"), ("function",))
    function = tool.get("function")
    checks.instance(f"{where}.function", function, Mapping, "an object")
    name = function.get("name")
    if not (isinstance(name, str) and _NAME.fullmatch(name) and name.isprintable()):
        raise ValueError(
            f"{where}.function.name must be 1 to 256 characters, with no space, double quote, backslash or angle "
            f"bracket, not {checks.brief(name)}"
        )
    given = function.get("parameters")
    checks.instance(f"{where}.function.parameters", given, Mapping | None, "a JSON Schema")
    parameters = {"type": "object", **_with_standard_types(given or _NO_PARAMETERS)}
    checks.one_of(f"{where}.function.parameters.type", parameters["type"], ("object",))
    return {**function, "parameters": parameters}


def _with_standard_types(schema: Any) -> Any:
    """Returns a copy of a schema, or of a list of them, with JSON Schema's type names. An unknown name stays."""
    if isinstance(schema, list):
        return list(map(_with_standard_types, schema))
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword == "type":
            names = [name for given in (value if isinstance(value, list) else [value]) for name in _standard(given)]
            copy[keyword] = names[0] if len(names) == 1 else names
        elif keyword in _WITH_SCHEMAS:
            copy[keyword] = _with_standard_types(value)
        elif keyword in _WITH_NAMED_SCHEMAS and isinstance(value, Mapping):
            copy[keyword] = {name: _with_standard_types(part) for name, part in value.items()}
    return copy


def _standard(given: Any) -> list[Any]:
    if not isinstance(given, str) or given in _TYPE_NAMES:
        return [given]
    return [name for name, spelling in _SPELLINGS.items() if spelling.fullmatch(given.strip().lower())] or [given]
