"""Jobs for the tests of `check`'s scheduler. They import no JAX, so they start at once."""

import ctypes
import os
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path


def note(log, line):
    with open(log, "a") as file:
        print(line, file=file)


def meets(log, name, others):
    """Its compiling ends only once the others have begun theirs."""

    def compiles():
        note(log, f"{name} compiles")
        while not all(f"{other} compiles" in Path(log).read_text() for other in others):
            time.sleep(0.01)
        return timer

    def timer():
        note(log, f"{name} starts timing")
        time.sleep(0.15)  # in which another job would write, if it weren't alone
        note(log, f"{name} ends timing")
        return {"ms": 1.0}

    yield name, compiles


def waits_in_another_thread(started):
    started.set()
    time.sleep(600)


def hangs_in_native_code():
    print("last words", file=sys.stderr)
    ctypes.PyDLL(None).sleep(600)  # with the interpreter's lock held


def hangs(in_its_turn):
    def hang():
        started = threading.Event()
        threading.Thread(target=waits_in_another_thread, args=[started], daemon=True).start()
        started.wait()
        hangs_in_native_code()

    compiler = subprocess.Popen(["sleep", "600"])
    yield "before", lambda: {"compiler": compiler.pid}
    yield "the hang", (lambda: hang) if in_its_turn else hang


def aborts():
    yield "before", dict
    yield "the crash", os.abort


def raises():
    def fail():
        raise RuntimeError("first line\n" + "middle line\n" * 200 + "last line")

    yield "the failure", fail
    yield "after", dict
    raise ValueError("outside any task")


def warns(text):
    yield "after", lambda: warnings.warn(text, stacklevel=1) or {}


def reads(path):
    """It waits until the file holds its first result."""

    def wait():
        while '"first"' not in Path(path).read_text():
            time.sleep(0.01)
        return {"seen": Path(path).read_text()}

    yield "first", dict
    yield "second", wait


def tells_variable(name):
    yield name, lambda: {"value": os.environ.get(name)}
