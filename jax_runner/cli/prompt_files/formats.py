"""Chooses a file's reader by its name and its first lines, with plain text as the last resort."""

import collections
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from .csv_files import find_header, read_table
from .entries import Entry, text_entry
from .json_files import array_items, is_part_of_a_prompt, read_json_array, read_json_lines
from .source import HEAD_LINE_CHARS, PromptSource

type Reader = Callable[[PromptSource], Iterator[Entry]]

_OBJECT_OR_IDS = re.compile(r'\s*((\[\s*)?\{\s*"|\[\s*\d+\s*(,\s*\d+\s*)*+\]\s*$|\[[\d\s,]{1000})')
_PROMPT_FIELD = re.compile(
    r"""\s*((\[\s*)?\{\s*(["'].*)?)?["'](prompt|prompt_token_ids|messages)["']\s*:""", re.IGNORECASE
)
_NUM_PROBED_ITEMS = 50
_MAX_TITLE_LINES = 4
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # all but white space and the escape of colour codes
_SWAPPED_LINE_END = "\u0a00"  # no character, but "\n" in UTF-16 of the other byte order


def _read_text(source: PromptSource) -> Iterator[Entry]:
    for number, line in source.lines():
        if line.strip():
            yield text_entry(number, f"line {number} of {source.name}", line)


def _read_presumed_text(source: PromptSource) -> Iterator[Entry]:
    """Reads a file that was detected as text. Every line is checked, since PowerShell appends UTF-16 to any file."""
    for entry in _read_text(source):
        text = entry.prompt["prompt"] if entry.prompt else ""
        if "\0" in text or _SWAPPED_LINE_END in text:
            raise _not_text(entry.name)
        yield entry


def _not_text(name: str) -> ValueError:
    return ValueError(
        f"{name} has control characters, as UTF-16 with no byte-order mark does; save the file as UTF-8, or give "
        "--input-format text if they belong to the prompts"
    )


FORMATS: dict[str, Reader] = {
    "text": _read_text,
    "jsonl": read_json_lines,
    "json": read_json_array,
    "csv": read_table,
    "tsv": functools.partial(read_table, is_quoted=False),
}


def read_entries(source: PromptSource, form: str | None) -> Iterator[Entry]:
    """Reads a file in `form`, which is a key of `FORMATS`, or None to detect the format."""
    entries: Iterator[Entry] = iter(())
    if head := source.head():
        reader = _choose_reader(source, head) if form is None else FORMATS[form]
        entries = reader(source)
    if (first := next(entries, None)) is None:
        raise ValueError(f"{source.name} has no prompts")
    return itertools.chain([first], entries)


def _choose_reader(source: PromptSource, head: dict[int, str]) -> Reader:
    """Raises if the file could be read in two ways, so that the user chooses."""
    number, first = next(iter(head.items()))
    if _CONTROL.search(first):
        raise _not_text(f"line {number} of {source.name}")
    suffix = Path(source.name).suffix.lower()
    is_json = suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and _OBJECT_OR_IDS.match(first))
    if first.lstrip().startswith("[") and _is_one_array(source, first, is_known_json=bool(is_json)):
        return read_json_array
    if is_json:
        return read_json_lines
    if suffix in (".csv", ".tsv"):
        return read_table
    _check_not_json(source, head)
    header = find_header(head)
    if header is None or header.line == max(head):
        return _read_presumed_text
    is_first = header.line == number
    fraction = header.fraction_of_full_rows(head)
    # Sentences have a space after a comma, and few programs write one.
    if is_first and fraction == 1 and not header.is_spaced:
        return read_table
    is_under_a_title = header.line in _opening(head) and not header.is_spaced
    if is_first or is_under_a_title or fraction >= 0.5:
        raise _ambiguous(source, header.line, "the header of a table", "csv")
    return _read_presumed_text


def _is_one_array(source: PromptSource, first_line: str, is_known_json: bool) -> bool:
    items = itertools.islice(array_items(source), _NUM_PROBED_ITEMS)
    try:
        first, _ = next(items)
        if is_part_of_a_prompt(first):  # on one line, such a list is a line of JSON Lines
            return "".join(first_line.split()) in ("[", "[{")
        if not is_known_json:
            collections.deque(items, maxlen=0)  # text may start with a list, but doesn't go on as one
    except (StopIteration, ValueError):
        return is_known_json
    return True


def _check_not_json(source: PromptSource, head: dict[int, str]) -> None:
    number, first = next(iter(head.items()))
    is_one_quotation = len(head) == 1 and first.startswith('"') and "\\" not in first
    if all(map(_is_json, head.values())) and not is_one_quotation:
        raise _ambiguous(source, number, "JSON", "jsonl or json")
    for number, line in head.items():
        opens_a_value = number in _opening(head) and "".join(line.split()) in ("[", "{", "[{")
        is_cut_value = len(line) >= HEAD_LINE_CHARS - 1 and _OBJECT_OR_IDS.match(line)
        if opens_a_value or is_cut_value or _PROMPT_FIELD.match(line):
            raise _ambiguous(source, number, "JSON", "jsonl or json")


def _opening(head: dict[int, str]) -> list[int]:
    """Returns the lines on which the content may start, after a title."""
    return list(head)[: _MAX_TITLE_LINES + 1]


def _is_json(line: str) -> bool:
    try:
        return isinstance(json.loads(line), str | list | dict)
    except (ValueError, RecursionError):
        return False


def _ambiguous(source: PromptSource, number: int, likeness: str, form: str) -> ValueError:
    return ValueError(
        f"line {number} of {source.name} looks like {likeness}, but the file may be plain text; give --input-format "
        f"{form}, or --input-format text if each line is a prompt"
    )
