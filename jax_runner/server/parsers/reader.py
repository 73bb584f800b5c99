"""Reads text that arrives in pieces.

A parser is a generator, which yields when it needs more text. No method here answers until more text couldn't change
the answer, so a parser's result doesn't depend on the pieces. The work grows only in step with the text.
"""

import functools
import re
from collections.abc import Callable, Generator

type Reading[T] = Generator[None, None, T]
type Sink = Callable[[str], None]

END = ""  # among the words of `is_at_words`, it stands for the end of the text
_SPACES = re.compile(r"\s*")


class TextReader:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._is_complete = False
        self.is_cut = False  # whether a limit or a stop string ended the text, and not the model

    def add(self, text: str, is_last: bool, is_cut: bool = False) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self._is_complete = is_last
        self.is_cut = is_last and is_cut

    def put_back(self, text: str) -> None:
        """Rewinds to the start of `text`, which must be the last that was read."""
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text = text + self._text[self._position :]
            self._position = 0

    def peek(self) -> Reading[str]:
        """Returns the next character, or "" at the end."""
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
        """Consumes the marker if it comes next, and returns whether it did."""
        is_found = yield from self.is_at(marker)
        if is_found:
            self._position += len(marker)
        return is_found

    def take_words(self, *words: str) -> Reading[str | None]:
        """Consumes and returns the words, with any white space before each. Consumes nothing unless they all come."""
        taken = ""
        for word in words:
            taken += yield from self.spaces()
            is_found = not (yield from self.peek()) if word == END else (yield from self.take(word))
            if not is_found:
                self.put_back(taken)
                return None
            taken += word
        return taken

    def is_at_words(self, *choices: tuple[str, ...]) -> Reading[bool]:
        """Returns whether `take_words` would consume any of the choices."""
        for words in choices:
            if (taken := (yield from self.take_words(*words))) is not None:
                self.put_back(taken)
                return True
        return False

    def spaces(self) -> Reading[str]:
        parts = []
        while (yield from self.peek()).isspace():
            match = _SPACES.match(self._text, self._position)
            assert match is not None
            parts.append(match[0])
            self._position = match.end()
        return "".join(parts)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Gives the sink the text before the first marker, and returns that marker unconsumed, or None at the end."""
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
        """Reads as `until` does, and also consumes the marker."""
        marker = yield from self.until(markers, sink)
        self._position += len(marker or "")
        return marker

    def _pass_on(self, end: int, sink: Sink) -> None:
        if end > self._position:
            sink(self._text[self._position : end])
            self._position = end


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Returns a pattern that finds a marker, and one that finds a marker which the end of the text cuts short."""
    never = "(?!)"
    starts = {re.escape(marker[:length]) for marker in markers for length in range(1, len(marker))}
    return re.compile("|".join(map(re.escape, markers)) or never), re.compile(rf"(?:{'|'.join(starts) or never})\Z")
