"""JSON Lines, and one JSON array."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ...utils import checks
from .entries import KNOWN_KEYS, PROMPT_KEYS, Entry, api_entry, entry_of, field_name, is_api_request
from .source import MAX_ENTRY_CHARS, PromptSource, too_long

_CONTENT = re.compile(r"[^\s\ufeff\x1a]")
_LONGEST_TOKEN = 12  # a value that a chunk's end cuts fails this near to it, unless it is a string
_INTEGER_KEYS = frozenset(
    {"n", "top_k", "seed", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs", "truncate_prompt_tokens"}
    | {key for key in KNOWN_KEYS if key.endswith("token_ids")}
)


def read_json_lines(source: PromptSource) -> Iterator[Entry]:
    for number, line in source.lines():
        if not line.strip():
            continue
        name = f"line {number} of {source.name}"
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(
                f"{name} is not JSON ({reason}); each line must be one whole value, unless --input-format names "
                "another format"
            ) from error
        yield _entry(source, number, name, len(line), value)


def read_json_array(source: PromptSource) -> Iterator[Entry]:
    items = array_items(source)
    for number, (value, size) in enumerate(items, 1):
        if number == 1 and is_part_of_a_prompt(value):
            yield _one_prompt(source, itertools.chain([(value, size)], items))
        else:
            yield _entry(source, number, f"item {number} of {source.name}", size, value)


def is_part_of_a_prompt(item: Any) -> bool:
    """Returns whether a list that starts with this item is one prompt, of ids or of messages, and not many prompts."""
    if isinstance(item, dict):
        return "role" in item and PROMPT_KEYS.isdisjoint(item)
    return isinstance(item, int)


def array_items(source: PromptSource) -> Iterator[tuple[Any, int]]:
    """Yields each item of the array, and its number of characters. `json.load` would hold the whole file."""
    scanner = _JsonScanner(source)
    scanner.take("[")
    if scanner.peek() == "]":
        scanner.take("]")
    else:
        yield scanner.value()
        while scanner.take(",]") == ",":
            yield scanner.value()
    if scanner.peek():
        raise scanner.error("more follows the array")


class _JsonScanner:
    """Decodes values with `json`, from a buffer that holds little more than one of them.

    An array thus reads as JSON Lines do. ijson 3.6 would refuse the NaN that Python writes, turn half a surrogate pair
    into another character, and crash on an integer of over 4,300 digits.
    """

    def __init__(self, source: PromptSource) -> None:
        self._name = source.name
        self._chunks = source.chunks()
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._position = 0
        self._first_line = 1  # of the buffer

    def peek(self) -> str:
        """Returns the next character that isn't white space, or "" at the end."""
        while not (found := _CONTENT.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def take(self, allowed: str) -> str:
        character = self.peek()
        if not character or character not in allowed:
            raise self.error(f"Expecting {' or '.join(map(repr, allowed))}")
        self._position += 1
        return character

    def value(self) -> tuple[Any, int]:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._buffer)
                if is_cut and self._read_more():
                    continue
                self._position = error.pos
                raise self.error(error.msg) from error
            except (ValueError, RecursionError) as error:
                raise self.error(str(error)) from error
            if end + _LONGEST_TOKEN > len(self._buffer) and self._read_more():  # a number may go on
                continue
            size = end - self._position
            self._check_size(size)
            self._position = end
            return value, size

    def error(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._where()} is not JSON ({reason}); the file must be one array, unless --input-format names another "
            "format"
        )

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long item is decoded only a few times."""
        size = len(self._buffer) - self._position
        self._check_size(size)
        wanted = min(size, MAX_ENTRY_CHARS - size)
        added = []
        for chunk in self._chunks:
            added.append(chunk)
            wanted -= len(chunk)
            if wanted < 0:
                break
        if added:
            self._first_line += self._buffer.count("\n", 0, self._position)
            self._buffer = "".join([self._buffer[self._position :], *added])
            self._position = 0
        return bool(added)

    def _check_size(self, size: int) -> None:
        if size > MAX_ENTRY_CHARS:
            raise too_long(f"the item on {self._where()}")

    def _where(self) -> str:
        line = self._first_line + self._buffer.count("\n", 0, self._position)
        return f"line {line} of {self._name}"


def _one_prompt(source: PromptSource, items: Iterator[tuple[Any, int]]) -> Entry:
    parts = []
    total = 0
    for part, size in items:
        parts.append(part)
        total += size + 1
        if total > MAX_ENTRY_CHARS:
            raise too_long(source.name)
    return _entry(source, 1, f"the list in {source.name}", total, parts)


def _entry(source: PromptSource, number: int, name: str, size: int, value: Any) -> Entry:
    if isinstance(value, dict) and is_api_request(value):
        return api_entry(number, name, size, value)
    if isinstance(value, str):
        fields: dict[str, Any] = {"prompt": value}
    elif isinstance(value, dict):
        fields = _with_our_names(source, name, value)
    elif isinstance(value, list) and (not value or isinstance(value[0], int | float)):
        fields = {"prompt_token_ids": value}
    elif isinstance(value, list) and isinstance(value[0], dict) and "role" in value[0]:
        fields = {"messages": value}
    else:
        raise ValueError(
            f"{name} is {json.dumps(value):.40}; it must be a string, an object, or a list of ids or of messages "
            "(a file that is one array of prompts needs --input-format json)"
        )
    for key in _INTEGER_KEYS & fields.keys():
        fields[key] = checks.with_integers(fields[key])  # pandas writes 20 as 20.0 in a column that has gaps
    return entry_of(number, name, size, fields)


def _with_our_names(source: PromptSource, name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Respells keys such as "Seed" if the prompt's key needs it too. Beside "prompt", they may be the user's own."""
    respelled = [key for key in fields if key not in KNOWN_KEYS and field_name(key) in KNOWN_KEYS]
    if not respelled:
        return fields
    if not PROMPT_KEYS.isdisjoint(fields):
        for ours in map(field_name, respelled):
            source.warn(f'a key of {source.name} that is spelled nearly as "{ours}" is only handed back under "extra"')
        return fields
    renamed = {field_name(key) if key in respelled else key: value for key, value in fields.items()}
    if len(renamed) < len(fields):
        raise ValueError(f"{name} has one key in two spellings, among {respelled}")
    return renamed
