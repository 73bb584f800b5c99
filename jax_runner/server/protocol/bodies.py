"""Reads a request's JSON, and writes a response's."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...utils import checks

MAX_DEPTH = 160  # room for a schema's 128 levels, and far from Python's limit on recursion
_ITEMS_PER_PIECE = 256
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_KINDS = {bool: "true or false", str: "a string", list: "a list", dict: "an object", bytes: "an upload"}

# It writes ASCII only, so no client can mistake a character of the text for the end of a line.
write_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_pieces(value: Any, name: str = "") -> Iterator[str]:
    """Yields a response's JSON in short pieces. One call for all of a long one would hold the GIL for seconds."""
    if isinstance(value, dict) and value:
        for index, (key, member) in enumerate(value.items()):
            yield f"{',' if index else '{'}{write_json(key)}:"
            yield from json_pieces(member, key)
        yield "}"
    elif isinstance(value, list) and value and name == "choices":
        for index, choice in enumerate(value):
            yield "," if index else "["
            yield from json_pieces(choice)
        yield "]"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), _ITEMS_PER_PIECE):
            yield ("," if start else "[") + write_json(value[start : start + _ITEMS_PER_PIECE])[1:-1]
        yield "]"
    else:
        yield write_json(value)


def read_json(raw: bytes) -> Any:
    too_deep = f"the body is nested more than {MAX_DEPTH} levels deep, which is the limit"
    try:
        text = raw.decode("utf-8-sig")
        body = json.loads(text, parse_constant=_read_constant)
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        raise ValueError(f"the body is not valid JSON: {error}") from error
    if any(itertools.islice(levels(body), MAX_DEPTH, None)):
        raise ValueError(too_deep)
    if _ESCAPED_SURROGATE.search(text):
        try:
            json.dumps(body, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the body has the lone surrogate {error.object[error.start]!a}") from None
    return body


def levels(value: Any) -> Iterator[list[Any]]:
    """The value, then all that it holds, then all that those hold, and so on."""
    level = [value]
    while level:
        yield level
        containers = (one for one in level if isinstance(one, list | dict))
        level = [item for one in containers for item in (one.values() if isinstance(one, dict) else one)]


def _read_constant(name: str) -> float:
    """Python's clients write a ban in `logit_bias` as -Infinity. Every other field's own check refuses it."""
    if name != "-Infinity":
        raise ValueError(f"{name} is not a number that JSON has")
    return float(name)


def _with_integers(value: Any) -> Any:
    """Takes 20.0 as 20, in lists too. Objects are left as they are, since a template may write their numbers out."""
    if isinstance(value, list) and not {float, list}.isdisjoint(map(type, value)):
        return list(map(_with_integers, value))
    return checks.with_integers(value) if isinstance(value, float) else value


class BodyFields:
    """An object whose fields are taken one by one, so that none is ignored. Null counts as absent."""

    def __init__(self, body: Any, name: str | None = None) -> None:
        """`name` is None for the whole body."""
        checks.instance(name or "the body", body, dict, "a JSON object")
        self._prefix = "" if name is None else f"{name}."
        self._left = {field: _with_integers(value) for field, value in body.items() if value is not None}

    def take(self, name: str, kind: type | None = None, default: Any = None) -> Any:
        """With no `kind`, the caller checks the value."""
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if kind is not None:
            checks.instance(self._prefix + name, value, kind, _KINDS[kind])
        return value

    def require(self, name: str, kind: type | None = None) -> Any:
        if name not in self._left:
            raise ValueError(f"{self._prefix}{name} is required")
        return self.take(name, kind)

    def take_given(self, *names: str) -> dict[str, Any]:
        return {name: self._left.pop(name) for name in names if name in self._left}

    def refuse_the_rest(self, neutral: Mapping[str, Any] | None = None) -> None:
        """A field of `neutral` isn't built, and is let through at the value that asks for nothing."""
        for name, value in self._left.items():
            if neutral is None or name not in neutral:
                raise ValueError(f"the field {checks.brief(self._prefix + name)} is not supported; leave it out")
            if value != neutral[name]:
                allowed = f"leave it out, or at {write_json(neutral[name])}"
                raise ValueError(f"{self._prefix}{name}={checks.brief(value)} is not supported; {allowed}")
