"""Runs a generator in a process of its own, since a compiler or a kernel can abort or hang the one that it runs in."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Mapping
from typing import Any


class Failure(ValueError):
    """The process didn't finish. What it yielded before still stands."""


def isolated(
    function: str, *arguments: Any, variables: Mapping[str, str], seconds: float | None = None
) -> Generator[Any, None, None]:
    """`function` is "module:name". Its arguments and what it yields pass as JSON."""
    environment = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", __name__, function, json.dumps(arguments)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        allowed = threading.TIMEOUT_MAX if seconds is None else seconds
        deadline, timer = time.monotonic() + allowed, threading.Timer(allowed, process.kill)
        timer.start()
        try:
            for line in process.stdout or ():
                if line.endswith("\n"):  # or it was cut off
                    message = json.loads(line)
                    if "error" in message:
                        raise Failure(message["error"])
                    yield message["value"]
            if process.wait() and time.monotonic() >= deadline:
                raise Failure(f"it was stopped after {allowed:.0f} s")
            if process.returncode:
                log.seek(0)
                raise Failure(f"its process ended with status {process.returncode}: {log.read()[-1000:].strip()}")
        finally:
            timer.cancel()
            process.kill()


def describe(error: Exception) -> str:
    text = " ".join(str(error).split())[:1000]
    return text if type(error) in (ValueError, TypeError) else f"{type(error).__name__}: {text}"


def _serve(function: str, arguments: str) -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as results:
        os.dup2(2, 1)  # compilers print
        module, _, name = function.partition(":")
        try:
            for value in getattr(importlib.import_module(module), name)(*json.loads(arguments)):
                print(json.dumps({"value": value}), file=results)
        except Exception as error:
            print(json.dumps({"error": describe(error)}), file=results)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
