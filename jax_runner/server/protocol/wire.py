"""The API's wire format: the JSON of requests and responses, and errors in OpenAI's form."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ...engine.output_stream import EngineStoppedError, StepFailedError

MAX_DEPTH = 160  # room for a schema's 128 levels, and far from Python's limit on recursion
_ITEMS_PER_PIECE = 256
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}

# Responses are ASCII only, so no client can mistake a character of the text for the end of a line.
write_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class ApiError(ValueError):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValueError | TypeError):  # as the engine refuses bad input
        return ApiError(400, str(error))
    if isinstance(error, EngineStoppedError):
        return ApiError(503, str(error))
    return ApiError(500, str(error) if isinstance(error, StepFailedError) else "the server failed; see its log")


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
    """Yields the levels of a JSON value: the value itself, then its members, then theirs, and so on."""
    level = [value]
    while level:
        yield level
        containers = (one for one in level if isinstance(one, list | dict))
        level = [item for one in containers for item in (one.values() if isinstance(one, dict) else one)]


def _read_constant(name: str) -> float:
    """Allows only -Infinity, which Python's clients write for a ban in `logit_bias`. Other fields refuse it later."""
    if name != "-Infinity":
        raise ValueError(f"{name} is not a number that JSON has")
    return float(name)
