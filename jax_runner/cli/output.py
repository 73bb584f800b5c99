"""What every command prints: strict JSON, tables, and writes whose failure says where they went."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any


class WriteError(ValueError):
    """A failed write of output, which ends the command."""


def strict_json(value: Any, indent: int | None = None) -> str:
    """Returns the value as JSON, with null for NaN and infinity, which JSON lacks."""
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


def table(rows: Sequence[Sequence[object]]) -> str:
    """Returns plain text with the first column aligned left, and the others right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)
