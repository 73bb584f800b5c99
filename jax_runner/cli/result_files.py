"""A job's results as lines of JSON: writing them, and reading them back to go on with the job."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..engine.outputs.results import CompletionOutput, RequestOutput
from .batch import EntryResult, SeededEntry, messages_of
from .job_digests import entry_digest, flags_digest, model_digest
from .openai_batch import ApiResponse
from .output import strict_json, writing_to
from .prompt_files import Entry

_OPENING = b'{"line":'


class ResultFormat:
    """Writes a result as a line, and recognizes it by a digest of its entry, the flags and the model."""

    def __init__(self, parsed: argparse.Namespace) -> None:
        self._parsed = parsed
        self._as_chat = parsed.chat
        self._flags_digest = flags_digest(parsed)
        self._model_digest: str | None = None

    def model_digest(self) -> str:
        """Returns the model's part of a digest. The first call reads the model's files, and may download them."""
        self._model_digest = self._model_digest or model_digest(self._parsed)
        return self._model_digest

    def line(self, entry: Entry, result: EntryResult) -> str:
        """Returns a result as JSON. The entry's own keys go under "extra", where they can't collide with ours."""
        record = self._opening(entry)
        record["digest"] += f"-{self.model_digest()}"
        if isinstance(result, ApiResponse):
            assert entry.request is not None
            record |= result.as_record(entry.request)
        else:
            record |= _result_record(result)
        if entry.extras:
            record["extra"] = entry.extras
        return strict_json(record)

    def mismatch(self, entry: Entry, record: dict[str, Any]) -> str | None:
        """Returns why `record` is not this job's result for `entry`, or None if it is."""
        if "digest" not in record:
            return self._mismatch_without_digest(entry, record)
        of_entry, _, rest = str(record["digest"]).partition("-")
        of_flags, _, of_model = rest.partition("-")
        if of_entry != entry_digest(entry):
            return f"is not the result of {entry.name}"
        if of_flags != self._flags_digest:
            return "was written with another model, adapter, --chat, --seed or sampling flag"
        if of_model and of_model != self.model_digest():  # the second release wrote no such part
            return (
                "was written with other weights, config files, tokenizer or chat template, or with another flag such "
                "as --quantization or --kv-cache-dtype"
            )
        return None

    def could_start(self, entry: Entry, torn: bytes) -> bool:
        """Returns whether `torn` may be the start of this entry's result, with a digest or without."""
        bare: dict[str, Any] = {"line": entry.line, "prompt": (entry.prompt or {}).get("prompt")}
        openings = [json.dumps(self._opening(entry))[:-2], json.dumps(bare)[:-1]]
        if messages_of(entry, self._as_chat) is not None:
            openings[1] = f'{{"line": {entry.line}, "prompt": '
        return any(_agree(torn, opening.encode()) for opening in openings)

    def _opening(self, entry: Entry) -> dict[str, Any]:
        """Returns the start of an entry's result, up to the model's part of the digest."""
        return {"line": entry.line, "digest": f"{entry_digest(entry)}-{self._flags_digest}"}

    def _mismatch_without_digest(self, entry: Entry, record: dict[str, Any]) -> str | None:
        """Compares the prompt and the extra keys, for results of the first release, which wrote no digest."""
        written = record.get("prompt")
        if not isinstance(written, str):
            return f"has neither a digest nor a prompt to compare with {entry.name}"
        if (messages := messages_of(entry, self._as_chat)) is None:
            is_same = written == (entry.prompt or {}).get("prompt")
        else:
            questions = [one.get("content") for one in messages if isinstance(one, dict) and one.get("role") == "user"]
            is_same = all(text.strip() in written for text in questions if isinstance(text, str))
            is_same = is_same and written not in questions
        if is_same and strict_json(record.get("extra", {})) == strict_json(entry.extras):
            return None
        return f"is not the result of {entry.name}"


class JobProgress(NamedTuple):
    remaining: Iterator[SeededEntry]
    num_done: int = 0
    num_failed: int = 0


class ResultFile:
    """The --output file, which stays unchanged until `resume` has accepted all of it, or a result is written."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self._name = f"--output {name}"
        self._path = Path(name).expanduser()
        self._file = file

    def write(self, line: str) -> None:
        with writing_to(self._name):
            self._file.write(f"{line}\n".encode())
            self._file.flush()

    def check_empty(self) -> None:
        if self._path.is_file() and self._path.stat().st_size:
            raise ValueError(f"{self._name} is not empty; give --resume to go on with it, remove it, or name another")

    def resume(self, entries: Iterator[SeededEntry], last_line: int, form: ResultFormat) -> JobProgress:
        """Matches each result with its entry, and drops a torn last line."""
        if not self._path.is_file():
            raise ValueError(f"--resume needs {self._name} to be a regular file")
        unmatched = _UnmatchedEntries(entries, last_line)
        num_done = 0
        num_failed = 0
        whole_size = 0
        for number, line in self._lines():
            if not line.endswith(b"\n"):
                self._check_torn(number, line, unmatched, form)
                with writing_to(self._name):
                    self._file.truncate(whole_size)
                break
            whole_size += len(line)
            if line.strip():
                record = self._parse(number, line)
                if reason := form.mismatch(self._find(number, record["line"], unmatched), record):
                    raise self._foreign(number, reason)
                unmatched.remove(record["line"])
                num_done += 1
                num_failed += _has_failed(record)
        return JobProgress(unmatched.remaining(), num_done, num_failed)

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        with self._path.open("rb") as file:
            for number, start in enumerate(iter(lambda: file.readline(len(_OPENING)), b""), 1):
                # Before the rest is read, since another kind of file may be one huge line.
                if not _agree(start.rstrip(b"\0\r\n"), _OPENING):
                    raise self._foreign(number, "is not a result")
                yield number, start if start.endswith(b"\n") else start + file.readline()

    def _parse(self, number: int, line: bytes) -> dict[str, Any]:
        with contextlib.suppress(ValueError, RecursionError):
            match record := json.loads(line):
                case {"line": int(), "text": str(), "outputs": [*outputs]}:
                    if all(isinstance(output, dict) for output in outputs):
                        return record
                case {"line": int(), "custom_id": str(), "response": {"status_code": int()}}:
                    if "outputs" not in record:
                        return record
        raise self._foreign(number, "is not a result")

    def _check_torn(self, number: int, line: bytes, unmatched: "_UnmatchedEntries", form: ResultFormat) -> None:
        torn = line.rstrip(b"\0")  # a crash can leave zeros where the data never landed
        if found := re.match(rb'\{"line": (\d{1,18}),', torn):
            entry = self._find(number, int(found[1]), unmatched)
            if not form.could_start(entry, torn):
                raise self._foreign(number, f"is not the start of this job's result for {entry.name}")
        elif not (_OPENING + b" ").startswith(torn.rstrip(b"0123456789")):
            raise self._foreign(number, "is not a result")

    def _find(self, number: int, line: int, unmatched: "_UnmatchedEntries") -> Entry:
        if (entry := unmatched.find(line)) is None:
            raise self._foreign(number, f'has "line": {line}, for which there is no prompt or an earlier result')
        return entry

    def _foreign(self, number: int, reason: str) -> ValueError:
        return ValueError(
            f"can't resume: line {number} of {self._name} {reason}; the file is unchanged, so give the input and the "
            "flags that it was written with, or name another"
        )


class _UnmatchedEntries:
    """The entries that have no result yet. Results come nearly in order, so few entries are held in memory."""

    def __init__(self, entries: Iterator[SeededEntry], last_line: int) -> None:
        self._unread = entries
        self._last_line = last_line
        self._read: dict[int, SeededEntry] = {}
        self._read_to = 0

    def find(self, line: int) -> Entry | None:
        while self._read_to < line <= self._last_line:
            seeded = next(self._unread)
            self._read_to = seeded.entry.line
            self._read[self._read_to] = seeded
        return self._read[line].entry if line in self._read else None

    def remove(self, line: int) -> None:
        del self._read[line]

    def remaining(self) -> Iterator[SeededEntry]:
        return itertools.chain(self._read.values(), self._unread)


@contextlib.contextmanager
def open_results(name: str) -> Iterator[ResultFile]:
    path = Path(name).expanduser()
    with writing_to(f"--output {name}"):
        file = path.open("ab")
    try:
        if path.is_file():
            _lock(name, file)
        yield ResultFile(name, file)
    finally:
        with writing_to(f"--output {name}"):
            file.close()


def _lock(name: str, file: BinaryIO) -> None:
    """Locks the file, since a job that is resumed while it still runs would write every result twice."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ValueError(f"--output {name} is being written by another job") from error
        except OSError:  # some network file systems have no locks
            pass


def _has_failed(record: dict[str, Any]) -> bool:
    if "outputs" not in record:
        return record["response"]["status_code"] != 200
    return any(output.get("finish_reason") == "error" for output in record["outputs"])


def _result_record(result: RequestOutput) -> dict[str, Any]:
    record: dict[str, Any] = {"prompt": result.prompt, "text": result.outputs[0].text}
    record["outputs"] = list(map(_output_record, result.outputs))
    if result.prompt_logprobs is not None:
        record["prompt_logprobs"] = dataclasses.asdict(result)["prompt_logprobs"]
    return record


def _output_record(output: CompletionOutput) -> dict[str, Any]:
    record = {name: value for name, value in dataclasses.asdict(output).items() if value is not None}
    if output.routed_experts is not None:
        record["routed_experts"] = output.routed_experts.tolist()
    return record


def _agree(one: bytes, other: bytes) -> bool:
    return one.startswith(other) or other.startswith(one)
