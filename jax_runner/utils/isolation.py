"""Runs a generator in a process of its own, since a compiler or a kernel can abort or hang the one that it runs in."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any


class Failure(ValueError):
    """The process didn't finish. What it yielded before still stands."""


class TimedOut(Failure):
    """The process was stopped."""


def isolated(
    function: str, *arguments: Any, variables: Mapping[str, str], seconds: float | None = None
) -> Generator[Any, None, None]:
    """Runs the generator "module:name" in a new process. Its arguments and what it yields pass as JSON."""
    environment = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", __name__, function]
    allowed = threading.TIMEOUT_MAX if seconds is None else seconds
    with tempfile.TemporaryFile("w+") as given, tempfile.TemporaryFile("w+", errors="replace") as log:
        json.dump(arguments, given)  # they may be too long for a command line
        given.seek(0)
        with subprocess.Popen(
            command, env=environment, stdin=given, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process:
            deadline = time.monotonic() + allowed
            timer = threading.Timer(allowed, process.kill)
            timer.start()
            try:
                yield from _read_values(process.stdout or ())
                if process.wait() and time.monotonic() >= deadline:
                    raise TimedOut(f"it was stopped after {allowed:.0f} s")
                if process.returncode:
                    log.seek(0)
                    raise Failure(f"its process ended with status {process.returncode}: {log.read()[-1000:].strip()}")
            finally:
                timer.cancel()
                process.kill()


def _read_values(lines: Iterable[str]) -> Iterator[Any]:
    for line in lines:
        if line.endswith("\n"):  # or it was cut off
            message = json.loads(line)
            if "error" in message:
                raise Failure(message["error"])
            yield message["value"]


def describe(error: Exception, whole: bool = False) -> str:
    text = str(error) if whole else " ".join(str(error).split())[:1000]
    return text if type(error) in (ValueError, TypeError) else f"{type(error).__name__}: {text}"


def _serve(function: str) -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as results:
        os.dup2(2, 1)  # compilers print
        module, _, name = function.partition(":")
        try:
            for value in getattr(importlib.import_module(module), name)(*json.load(sys.stdin)):
                print(json.dumps({"value": value}), file=results)
        except Exception as error:
            print(json.dumps({"error": describe(error, whole=True)}), file=results)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
