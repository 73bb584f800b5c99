"""What every command prints: strict JSON, and writes whose failure says where they went."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any


class WriteError(ValueError):
    """Output has nowhere to go, so there is no use in going on."""


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


def show(text: str, end: str = "\n") -> None:
    """Prints to standard output at once."""
    if sys.stdout is None:
        raise WriteError("standard output can't be written: it is closed")
    with writing_to("standard output"):
        print(text + end, end="", flush=True)


@contextlib.contextmanager
def writing_to(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"{name} can't be written: {error.strerror or error}") from error
