"""Text, with a prompt on each line."""

import re
from collections.abc import Iterator

from .entries import Entry, text_entry
from .source import PromptSource

_CONTROL = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # all but white space and the escape of colour codes
_SWAPPED_LINE_END = "\u0a00"  # no character, but "\n" in UTF-16 of the other byte order


def read_text(source: PromptSource) -> Iterator[Entry]:
    for number, line in source.lines():
        if line.strip():
            yield text_entry(number, f"line {number} of {source.name}", line)


def read_presumed_text(source: PromptSource) -> Iterator[Entry]:
    """Reads a file that was detected as text. Every line is checked, since PowerShell appends UTF-16 to any file."""
    for entry in read_text(source):
        text = entry.prompt["prompt"] if entry.prompt else ""
        if "\0" in text or _SWAPPED_LINE_END in text:
            raise _not_text(entry.name)
        yield entry


def check_first_line(source: PromptSource, number: int, line: str) -> None:
    if _CONTROL.search(line):
        raise _not_text(f"line {number} of {source.name}")


def _not_text(name: str) -> ValueError:
    return ValueError(
        f"{name} has control characters, as UTF-16 with no byte-order mark does; save the file as UTF-8, or give "
        "--input-format text if they belong to the prompts"
    )
