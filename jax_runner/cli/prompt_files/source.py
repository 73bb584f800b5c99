"""The text of a prompt file, which can be read again and again without being held in memory."""

import codecs
import contextlib
import io
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

MAX_ENTRY_CHARS = 2**24  # a million token ids, or some four million tokens of text
HEAD_LINE_CHARS = 2**16

_CHUNK_CHARS = 2**16
_HEAD_LINES = 50
_END_OF_FILE = "\x1a"  # Ctrl-Z, which Windows' `copy` appends
_INVALID = "\udcff"  # stands for bytes that don't decode; no valid text has it

# A strict decoder fails on a whole block, so it couldn't name the line.
codecs.register_error("jax_runner.mark", lambda error: (_INVALID, getattr(error, "end", 0)))


class _Spool(io.RawIOBase):
    """Copies a stream to disk as it is first read. A pipe can then be read twice, and a file may change under a job."""

    def __init__(self, name: str, stream: IO[bytes], copy: IO[bytes]) -> None:
        self._name = name
        self._stream = stream
        self._copy = copy
        self._is_complete = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._copy.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        data = self._copy.read(len(buffer))
        if not data and not self._is_complete:
            data = self._stream.read(len(buffer))
            self._is_complete = len(data) < len(buffer)
            try:
                self._copy.write(data)
                self._copy.flush()
            except OSError as error:
                raise ValueError(
                    f"{self._name} can't be copied to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
                ) from error
        buffer[: len(data)] = data
        return len(data)


class PromptSource:
    """A file's text, with every line end as "\\n". Each method starts from the top, so use one at a time."""

    def __init__(self, name: str, file: io.BufferedReader) -> None:
        self.name = name
        self._text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "jax_runner.mark")
        self._warnings: set[str] = set()

    def head(self) -> dict[int, str]:
        """Returns the first lines that aren't blank, by number. A line that is cut at `HEAD_LINE_CHARS` is the last."""
        self._text.seek(0)
        head = {}
        for number, line in enumerate(iter(lambda: self._text.readline(HEAD_LINE_CHARS), ""), 1):
            self._check_decoded(line, number)
            line = line.removesuffix(_END_OF_FILE)
            if content := line.removeprefix("\ufeff").strip():
                head[number] = line.removeprefix("\ufeff").removesuffix("\n")
            if len(head) == _HEAD_LINES or (content and not line.endswith("\n")):
                break
        return head

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yields each line's number, and its text without the line end."""
        self._text.seek(0)
        readline = self._text.readline
        number = 0
        while line := readline(MAX_ENTRY_CHARS + 1):
            number += 1
            line = line.removesuffix(_END_OF_FILE).removesuffix("\n")
            if len(line) > MAX_ENTRY_CHARS:
                raise too_long(f"line {number} of {self.name}")
            if not line.isascii():
                self._check_decoded(line, number)
                line = line.removeprefix("\ufeff")  # files that were joined end to end have marks inside
            yield number, line

    def chunks(self) -> Iterator[str]:
        self._text.seek(0)
        number = 1
        while chunk := self._text.read(_CHUNK_CHARS):
            self._check_decoded(chunk, number)
            number += chunk.count("\n")
            yield chunk

    def warn(self, message: str) -> None:
        """Prints a warning once, however often the file is read."""
        if message not in self._warnings:
            self._warnings.add(message)
            print(f"jax-runner: warning: {message}", file=sys.stderr)

    def _check_decoded(self, text: str, first_line: int) -> None:
        if _INVALID in text:
            number = first_line + text.count("\n", 0, text.index(_INVALID))
            raise ValueError(
                f"line {number} of {self.name} is not valid Unicode, as in a Windows code page, a workbook or UTF-16 "
                "with no byte-order mark; save the file as UTF-8, which every --input-format takes"
            )


@contextlib.contextmanager
def open_source(name: str) -> Iterator[PromptSource]:
    """Opens a prompt file, or standard input for "-"."""
    with contextlib.ExitStack() as stack:
        try:
            stream = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).expanduser().open("rb"))
        except OSError as error:
            raise ValueError(f"{name} can't be read: {error.strerror}") from error
        copy = tempfile.TemporaryFile()  # noqa: SIM115 - closed below
        try:
            yield PromptSource(name, io.BufferedReader(_Spool(name, stream, copy), _CHUNK_CHARS))
        finally:
            with contextlib.suppress(OSError):  # a full disk has been reported already
                copy.close()


def too_long(name: str) -> ValueError:
    return ValueError(f"{name} has more than {MAX_ENTRY_CHARS:,} characters, which is the limit for one prompt's entry")
