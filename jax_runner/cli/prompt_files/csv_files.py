"""Tables with a column of prompts, as spreadsheets save them."""

import contextlib
import csv
import decimal
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .entries import KNOWN_KEYS, PROMPT_KEYS, Entry, entry_of, field_name
from .source import MAX_ENTRY_CHARS, PromptSource, too_long

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # one column doesn't show its separator, and a spreadsheet leaves the others unquoted
_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})(e[+-]?\d{1,2})?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class TableHeader(NamedTuple):
    line: int
    names: list[str]  # empty for a column that has none
    separator: str
    is_spaced: bool  # a space follows each separator
    is_quoted: bool = True  # if not, a quote is a character like any other

    @property
    def num_named(self) -> int:
        return sum(map(bool, self.names))

    def reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ENTRY_CHARS + 1))
        quoting: Any = csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.is_spaced, quoting=quoting, strict=True
        )

    def fraction_of_full_rows(self, head: dict[int, str]) -> float:
        """Returns the fraction of the first rows that are as wide as the header, or 0 for one column."""
        widths = []
        with contextlib.suppress(csv.Error):  # the head may end within a cell
            for cells in self.reader(f"{line}\n" for number, line in head.items() if number > self.line):
                widths.append(len(cells))
        return widths.count(len(self.names)) / len(widths) if widths and len(self.names) > 1 else 0


def find_header(head: dict[int, str]) -> TableHeader | None:
    """Returns the first line that names a column of prompts, unless it is a title above a fuller header."""
    headers = [_as_header(number, line) for number, line in head.items() if line.strip(_SEPARATORS + ' "')]
    for header, below in zip(headers, [*headers[1:], None], strict=False):
        if header is not None and not (below is not None and _is_title_of(header, below, head)):
            return header
    return None


def _is_title_of(header: TableHeader, below: TableHeader, head: dict[int, str]) -> bool:
    # A prompt may have the word "prompt" too, but then it is in a sentence, or the rows under it have other widths.
    return below.num_named > header.num_named and not below.is_spaced and below.fraction_of_full_rows(head) >= 0.5


def read_table(source: PromptSource, is_quoted: bool = True) -> Iterator[Entry]:
    head = source.head()
    header = find_header(head)
    if header is None:
        raise ValueError(
            f'{source.name} has no header with a "prompt" column, and starts with {next(iter(head.values()))!r:.60}; '
            "name the column so, or give --input-format text if each line is a prompt"
        )
    if header.line > min(head):
        source.warn(f"the header of {source.name} is on line {header.line}; what is above it is skipped")
    header = header._replace(is_quoted=is_quoted)
    columns = _column_names(source, header)
    for number, size, cells in _rows(source, header):
        name = f"line {number} of {source.name}"
        if "".join(cells[len(columns) :]).strip():
            raise ValueError(
                f"{name} has more cells than the header's {len(columns)}; put a cell that holds {header.separator!r} "
                "in double quotes"
            )
        if all(map(_is_named, cells, header.names)) and len(cells) >= len(columns):
            raise ValueError(f"{name} repeats the header; remove it")
        fields = _fields(name, zip(columns, cells, strict=False))
        if PROMPT_KEYS.isdisjoint(fields):
            raise ValueError(f"{name} has no prompt; fill that cell, or remove the row")
        yield entry_of(number, name, size, fields)


def _as_header(number: int, line: str) -> TableHeader | None:
    found = []
    for separator in _NO_SEPARATOR + _SEPARATORS:
        [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
        names = list(map(field_name, cells))
        if not PROMPT_KEYS.isdisjoint(names):
            [exact_cells] = csv.reader([line], delimiter=separator)
            found.append(TableHeader(number, names, separator, is_spaced=cells != exact_cells))
    return max(found, key=lambda header: len(header.names), default=None)


def _is_named(cell: str, name: str) -> bool:
    return len(cell) < 2 * len(name) + 2 and field_name(cell) == name  # the length spares most prompts the work


def _column_names(source: PromptSource, header: TableHeader) -> list[str]:
    """Returns names up to the last named column. An earlier one without a name, such as pandas' index, is numbered."""
    width = max(index for index, name in enumerate(header.names, 1) if name)
    columns = [name or f"column {index}" for index, name in enumerate(header.names[:width], 1)]
    if len(set(columns)) < len(columns):
        repeated = next(name for name in columns if columns.count(name) > 1)
        raise ValueError(f"line {header.line} of {source.name} names the column {repeated!r} twice")
    return columns


def _rows(source: PromptSource, header: TableHeader) -> Iterator[tuple[int, int, list[str]]]:
    """Yields the first line, the size and the cells of each row below the header that isn't empty."""
    start = 0
    size = 0

    def lines() -> Iterator[str]:
        nonlocal start, size
        for number, line in source.lines():
            if number > header.line:
                start = start if size else number
                size += len(line) + 1
                if size > MAX_ENTRY_CHARS + 1:
                    raise too_long(f"the row on line {start} of {source.name}, whose quotes may not be closed,")
                if "\0" in line:
                    raise ValueError(f"line {number} of {source.name} has a NUL, as UTF-16 does; save it as UTF-8")
                yield line + "\n"

    try:
        for cells in header.reader(lines()):
            is_empty = not "".join(cells).strip() or (len(cells) == 1 and not cells[0].strip(_SEPARATORS + " "))
            if not is_empty:
                yield start, size, cells
            size = 0
    except csv.Error as error:
        raise ValueError(
            f"the row on line {start} of {source.name} has a stray or unclosed quote; a cell that starts with one must "
            "end with one and double those inside; --input-format tsv takes quotes as they stand"
        ) from error


def _fields(name: str, cells: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Parses a row's cells. An empty cell in a known column sets nothing, and the user's own columns stay text."""
    fields: dict[str, Any] = {}
    for column, cell in cells:
        if column not in KNOWN_KEYS:
            fields[column] = cell
        elif column == "stop" and cell.strip(" "):  # a line break is a common one
            fields[column] = _strings(name, column, cell)
        elif cell.strip():
            fields[column] = cell if column == "prompt" else _value(name, column, cell.strip())
    return fields


def _strings(name: str, column: str, cell: str) -> list[Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(strings := json.loads(cell), list):
            return strings
    if re.fullmatch(r"\['.*'\]", cell):  # as pandas writes a list
        raise ValueError(f"{column} on {name} is {cell:.40}; a list must be JSON, with double quotes")
    return [cell]


def _value(name: str, column: str, cell: str) -> Any:
    if column == "bad_words":
        return _strings(name, column, cell)
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    if _MAYBE_THOUSANDS.fullmatch(cell):
        if "," in cell:
            raise ValueError(f"{column} on {name} is {cell}, which may be thousands or a fraction; write no comma")
        return float(cell)  # so a count of 1.000 is refused, and isn't taken for 1
    if _NUMBER.fullmatch(cell):
        number = decimal.Decimal(cell.replace(",", "."))
        return int(number) if number == int(number) else float(number)
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{column} on {name} is {cell!r:.40}; it must be a number, true, false or JSON") from error
