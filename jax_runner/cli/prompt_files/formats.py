"""Chooses a file's reader, by its name and its first lines. Where they disagree, the user must choose."""

import collections
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from .csv_files import find_header, read_table
from .entries import Entry
from .json_files import array_items, is_part_of_a_prompt, read_json_array, read_json_lines
from .source import HEAD_LINE_CHARS, PromptSource
from .text_files import check_first_line, read_presumed_text, read_text

type Reader = Callable[[PromptSource], Iterator[Entry]]

FORMATS: dict[str, Reader] = {
    "text": read_text,
    "jsonl": read_json_lines,
    "json": read_json_array,
    "csv": read_table,
    "tsv": functools.partial(read_table, is_quoted=False),
}

_OBJECT_OR_IDS = re.compile(r'\s*((\[\s*)?\{\s*"|\[\s*\d+\s*(,\s*\d+\s*)*+\]\s*$|\[[\d\s,]{1000})')
_PROMPT_FIELD = re.compile(
    r"""\s*((\[\s*)?\{\s*(["'].*)?)?["'](prompt|prompt_token_ids|messages)["']\s*:""", re.IGNORECASE
)
_NUM_PROBED_ITEMS = 50
_MAX_TITLE_LINES = 4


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
    number, first = next(iter(head.items()))
    check_first_line(source, number, first)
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
        return read_presumed_text
    is_first = header.line == number
    fraction = header.fraction_of_full_rows(head)
    # Sentences have a space after a comma, and few programs write one.
    if is_first and fraction == 1 and not header.is_spaced:
        return read_table
    is_under_a_title = header.line in _opening(head) and not header.is_spaced
    if is_first or is_under_a_title or fraction >= 0.5:
        raise _ambiguous(source, header.line, "the header of a table", "csv")
    return read_presumed_text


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
