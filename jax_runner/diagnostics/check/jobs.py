"""A job of `jax-runner check`, and the process that runs it."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import worker
from .worker import STOP_SIGNAL, Result

_MOST_STDERR_BYTES = 1 << 16
_LAST_START = 0.85  # after this fraction of its time, a job that may be skipped starts no other task


class CheckJob(NamedTuple):
    """A function that yields tasks, and what it needs of the machine."""

    part: str
    function: str  # "module:name"
    arguments: Sequence[Any] = ()  # passed as JSON
    gib: float = 1.5  # of the card, while it runs or waits beside other jobs
    turn_seconds: float = 0  # how long it needs an H100 to itself; 0 if it times nothing
    is_exclusive: bool = False  # it needs the whole card and all cores, from its start to its end
    is_required: bool = False  # it checks results, so running out of time fails it and skips nothing
    variables: Mapping[str, str] = {}
    python: str = sys.executable

    @property
    def label(self) -> str:
        plain = [repr(argument) for argument in self.arguments if isinstance(argument, str | int)]
        return f"{self.function.partition(':')[2]}({', '.join(plain)})"


class JobProcess:
    """A job's process. Its messages and standard error go to files, which outlast a crash and never block it."""

    def __init__(self, job: CheckJob, scratch: Path, seconds: float, run_seconds: float) -> None:
        """Starts the job, which has `seconds` until its turn. The whole run has `run_seconds` left."""
        self.job = job
        self.is_waiting = False  # for its turn on the card
        self.has_ended = False
        self._task = "setting up"
        self._is_finished = False
        self._num_messages = 0
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self._messages = folder / "messages"
        self._stderr = folder / "stderr"
        self._messages.touch()
        order = {"function": job.function, "arguments": job.arguments, "messages_path": str(self._messages)}
        limits = {"deadline": self._soft_deadline(seconds), "run_seconds": run_seconds}
        (folder / "order").write_text(json.dumps(order | limits))
        with self._stderr.open("wb") as stderr:
            self._process = subprocess.Popen(
                [job.python, "-P", "-u", worker.__file__, folder / "order"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | dict(job.variables),
                stdin=subprocess.PIPE,
                stdout=stderr,
                stderr=stderr,
                bufsize=0,
                process_group=0,  # so that the compilers that it starts can be stopped with it
            )

    def start_turn(self, seconds: float) -> None:
        assert self._process.stdin
        self.is_waiting = False
        with contextlib.suppress(BrokenPipeError):  # it has died, which `poll` reports
            self._process.stdin.write(f"{self._soft_deadline(seconds)}\n".encode())

    def poll(self) -> list[Result]:
        """Returns the results since the last call, and a failure if the process has died."""
        status = self._process.poll()
        results = self._read_messages()
        if status is not None:
            results += self._end(f"its process ended with status {status}")
        return results

    def ask_to_stop(self) -> None:
        self._process.send_signal(STOP_SIGNAL)

    def stop(self, reason: str, grace_seconds: float) -> list[Result]:
        """Ends the process after `ask_to_stop`. Returns its last results, and a failure with every thread's stack."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        return self._read_messages() + self._end(reason)

    def kill(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.stdin.close()
        self.has_ended = True

    def _soft_deadline(self, seconds: float) -> float:
        return math.inf if self.job.is_required else time.time() + _LAST_START * seconds

    def _read_messages(self) -> list[Result]:
        *lines, _unfinished = self._messages.read_text().split("\n")
        messages = list(map(json.loads, lines[self._num_messages :]))
        self._num_messages = len(lines)
        for message in messages:
            self._task = message.get("task", self._task)
            self.is_waiting |= "is_waiting" in message
            self._is_finished |= "is_finished" in message
        return [self._completed(message["result"]) for message in messages if "result" in message]

    def _end(self, reason: str) -> list[Result]:
        self.kill()
        return [] if self._is_finished else [self._completed({"name": self._task, "error": reason})]

    def _completed(self, result: Result) -> Result:
        """Adds the job and the end of its standard error to a failure."""
        if not result.get("error"):
            return result
        stderr = self._stderr.read_bytes()[-_MOST_STDERR_BYTES:].decode(errors="replace")
        return result | {"job": self.job.label, "stderr": stderr}
