"""Checks a request's `tools` and `tool_choice`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ... import checks
from .type_names import with_standard_types

_NAME = re.compile(r'[^\s<>"\\]{1,256}')  # what every format can write
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}

type Schema = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class ToolUse:
    schemas: Mapping[str, Schema]  # of the arguments, for each function that may be called
    is_required: bool = False
    is_named: bool = False
    is_strict: bool = False  # whether calls that the model chooses to make must follow the schemas
    is_parallel: bool = True


def tool_use(tools: Sequence[Any] | None, tool_choice: Any, parallel_tool_calls: bool | None) -> ToolUse:
    checks.instance("tools", tools, list | tuple | None, "a list")
    checks.instance("parallel_tool_calls", parallel_tool_calls, bool | None, "true or false")
    functions = [_function(f"tools[{index}]", tool) for index, tool in enumerate(tools or ())]
    schemas = {each["name"]: each["parameters"] for each in functions}
    is_parallel = parallel_tool_calls is not False

    if tool_choice == "none":
        return ToolUse({})
    if tool_choice in (None, "auto"):
        return ToolUse(schemas, is_strict=any(each.get("strict") for each in functions), is_parallel=is_parallel)
    if tool_choice != "required" and not isinstance(tool_choice, Mapping):
        raise ValueError(
            f"tool_choice must be 'none', 'auto', 'required' or a function, not {checks.brief(tool_choice)}"
        )
    if not schemas:
        raise ValueError(f"tool_choice={checks.brief(tool_choice)} needs at least one function in tools")
    if tool_choice == "required":
        return ToolUse(schemas, is_required=True, is_parallel=is_parallel)
    name = _function("tool_choice", tool_choice)["name"]
    if name not in schemas:
        raise ValueError(f"tool_choice names {name!r}, and tools has only {checks.brief(list(schemas))}")
    return ToolUse({name: schemas[name]}, is_required=True, is_named=True, is_parallel=False)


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
    parameters = {"type": "object", **with_standard_types(given or _NO_PARAMETERS)}
    checks.one_of(f"{where}.function.parameters.type", parameters["type"], ("object",))
    return {**function, "parameters": parameters}
