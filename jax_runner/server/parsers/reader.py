"""Reads text that arrives in pieces.

A parser is a generator, which yields when it needs more text. No method here answers until more text couldn't change
the answer, so a parser's result doesn't depend on the pieces. Only the start of a marker is ever read twice.
"""

import functools
import re
from collections.abc import Callable, Generator

type Reading[T] = Generator[None, None, T]
type Sink = Callable[[str], None]

_SPACES = re.compile(r"\s*")


class TextReader:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._is_complete = False

    def add(self, text: str, is_last: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self._is_complete = is_last

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self._is_complete:
            yield
        return self._text[self._position : self._position + 1]

    def character(self) -> Reading[str]:
        character = yield from self.peek()
        self._position += len(character)
        return character

    def is_at(self, marker: str) -> Reading[bool]:
        while True:
            ahead = self._text[self._position : self._position + len(marker)]
            if ahead == marker or self._is_complete or not marker.startswith(ahead):
                return ahead == marker
            yield

    def take(self, marker: str) -> Reading[bool]:
        """Passes the marker, if it comes next."""
        is_found = yield from self.is_at(marker)
        if is_found:
            self._position += len(marker)
        return is_found

    def spaces(self) -> Reading[str]:
        parts = []
        while (yield from self.peek()).isspace():
            match = _SPACES.match(self._text, self._position)
            assert match is not None
            parts.append(match[0])
            self._position = match.end()
        return "".join(parts)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Gives the sink the text before the first marker, and returns that marker, unread. None at the end."""
        whole, unfinished = _patterns(markers)
        longest = max(map(len, markers), default=0)
        while True:
            held = len(self._text)
            if not self._is_complete and (start := unfinished.search(self._text, max(self._position, held - longest))):
                held = start.start()
            match = whole.search(self._text, self._position)
            if match and match.start() < held:
                self._pass_on(match.start(), sink)
                return match[0]
            self._pass_on(held, sink)
            if self._is_complete:
                return None
            yield

    def through(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """As `until`, and passes the marker."""
        marker = yield from self.until(markers, sink)
        self._position += len(marker or "")
        return marker

    def _pass_on(self, end: int, sink: Sink) -> None:
        if end > self._position:
            sink(self._text[self._position : end])
            self._position = end


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One finds a marker, and the other a marker that the end of the text cuts short."""
    never = "(?!)"
    starts = {re.escape(marker[:length]) for marker in markers for length in range(1, len(marker))}
    return re.compile("|".join(map(re.escape, markers)) or never), re.compile(rf"(?:{'|'.join(starts) or never})\Z")
