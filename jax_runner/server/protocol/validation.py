"""The base of the bodies' pydantic models. It words pydantic's errors as `checks` words the engine's."""

import contextlib
import functools
import itertools
from typing import Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from ...utils import checks
from .wire import write_json

_MAX_NAME_CHARACTERS = 256  # pydantic copies an unknown field's name several times
# Both tables go by the type of pydantic's error.
_EXPECTED = {
    "bool_type": "true or false",
    "bytes_type": "an upload",
    "float_type": "a number",
    "int_type": "an integer",
    "is_instance_of": "an object",
    "list_type": "a list",
    "model_type": "an object",
    "string_type": "a string",
}
_MESSAGES = {
    "extra_forbidden": "the field {quoted_field} is not supported; leave it out",
    "greater_than_equal": "{field} must be at least {ge}, not {value}",
    "literal_error": "{field} must be {expected}, not {value}",
    "missing": "{field} is required",
    "string_too_long": "{field} must have at most {max_length} characters, not {value}",
    "too_long": "the number of {field} must be at most {max_length}, not {actual_length}",
    "too_short": "the number of {field} must be at least {min_length}, not {actual_length}",
    "unsupported_value": "{field}={value} is not supported; leave it out, or at {allowed}",
    "value_error": "{error}",
} | {kind: f"{{field}} must be {expected}, not {{value}}" for kind, expected in _EXPECTED.items()}


class Body(BaseModel):
    """A JSON object in a request. Null counts as absent, 20.0 counts as 20, and an unknown field is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    ignored: ClassVar[set[str]] = set()  # fields that can't change a result, and so may have any value

    @classmethod
    def read(cls, given: Any, *path: str | int) -> Self:
        """Validates parsed JSON, and reports only its first fault. `path` leads from the whole body to this object."""
        checks.instance("the body", given, dict, "a JSON object")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise ValueError(_describe(error.errors(include_url=False)[0], path)) from None

    def given(self, *names: str) -> dict[str, Any]:
        """Returns the named fields that the request set."""
        attributes = _attribute_names(type(self))
        return {name: value for name in names if (value := getattr(self, attributes[name])) is not None}

    @model_validator(mode="before")
    @classmethod
    def _select_fields(cls, given: Any) -> Any:
        """Keeps the known fields and the first unknown one. pydantic would make an error for each of a million."""
        if not isinstance(given, dict):
            return given
        known = _attribute_names(cls)
        selected = {name: _with_integers(given[name]) for name in known if given.get(name) is not None}
        unknown = (name for name in given if name not in known and name not in cls.ignored and given[name] is not None)
        return selected | {name[:_MAX_NAME_CHARACTERS]: None for name in itertools.islice(unknown, 1)}


def only(neutral: Any) -> AfterValidator:
    """Marks a field whose feature isn't built. The field is accepted only at the value that asks for nothing."""

    def check(value: Any) -> None:
        if value != neutral:
            raise PydanticCustomError("unsupported_value", "unsupported value", {"allowed": write_json(neutral)})

    return AfterValidator(check)


def parsed_as(kind: type[int] | type[float]) -> BeforeValidator:
    """Marks a number in a form, which has only text. pydantic's own lax parsing would read "0-1" as -1."""

    def parse(value: Any) -> Any:
        with contextlib.suppress(ValueError):
            return kind(value) if isinstance(value, str) else value
        return value  # the field's type refuses it

    return BeforeValidator(parse)


@functools.cache
def _attribute_names(body_class: type[Body]) -> dict[str, str]:
    """Returns each field's attribute, by the field's name in JSON. pydantic has its own `json` and `schema`."""
    return {field.alias or name: name for name, field in body_class.model_fields.items()}


def _with_integers(value: Any) -> Any:
    """Turns 20.0 into 20, in lists too. Objects are left as they are, since a template may write their numbers out."""
    if isinstance(value, list) and not {float, list}.isdisjoint(map(type, value)):
        return list(map(_with_integers, value))
    return checks.with_integers(value) if isinstance(value, float) else value


def _describe(error: ErrorDetails, path: tuple[str | int, ...]) -> str:
    first, *rest = (*path, *error["loc"]) or ["the body"]
    field = str(first) + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in rest)
    return _MESSAGES.get(error["type"], "{field} is not valid: {reason}").format(
        field=field,
        quoted_field=checks.brief(field),
        value=checks.brief(error["input"]),
        reason=error["msg"],
        **error.get("ctx", {}),
    )
