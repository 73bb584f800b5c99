"""Runs the tasks of one job of `jax-runner check`, in the job's own process.

This file is run by its path, and uses only the standard library of Python 3.11, so that a benchmark's peer can run in
an environment that has neither JAX nor jax-runner.
"""

import faulthandler
import functools
import importlib
import json
import re
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

# A result has a "name", an "error" if it failed, and a reason under "skipped" if it didn't run.
Result = dict[str, Any]
Timer = Callable[[], Result]

STOP_SIGNAL = signal.SIGUSR2  # prints every thread's stack, and then ends the process
# The start of the warning that a kernel was passed over for a slower one.
FALLBACK_WARNING = r"the (mosaic|hopper|portable) (\w+ )?backend|cuDNN's attention"
_ORPHAN_SECONDS = 5  # how long a process may outlive its run
_MOST_ALARM_SECONDS = 10**8
_OUT_OF_TIME = "the time is nearly up; a larger --seconds, or fewer --parts, gives it more"


class CheckTask(NamedTuple):
    """One named piece of work. It returns a result, or it compiles and returns a timer to call on an idle card."""

    name: str
    run: Callable[[], Result | Timer]


def task(name: str, function: Callable[..., Result | Timer], *arguments: Any) -> CheckTask:
    return CheckTask(name, functools.partial(function, *arguments))


def run_tasks(
    tasks: Iterable[CheckTask],
    announce: Callable[[str], None] = lambda name: None,
    wait_for_turn: Callable[[], None] = lambda: None,
    is_late: Callable[[], bool] = lambda: False,
) -> Iterator[Result]:
    """Runs the tasks, waits for the card, and then calls the timers that they returned. A failure becomes a result."""
    timers = []
    try:
        for name, run in tasks:
            if is_late():
                yield {"name": f"{name}, and what follows it", "skipped": _OUT_OF_TIME}
                break
            announce(name)
            outcome = _attempt(run)
            if callable(outcome):
                timers.append((name, outcome))
            else:
                yield {"name": name, **outcome}
    except Exception as error:
        yield {"name": "setting up", **_failure(error)}
    if timers:
        wait_for_turn()
    for name, timer in timers:
        announce(name)
        yield {"name": name, **({"skipped": _OUT_OF_TIME} if is_late() else _attempt(timer))}


def _attempt(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        return _failure(error)


def _failure(error: Exception) -> Result:
    return {"error": f"{type(error).__name__}: {error}", "traceback": "".join(traceback.format_exception(error))}


def _serve(function: str, arguments: list[Any], messages_path: str, deadline: float, run_seconds: float) -> None:
    """Writes one line of JSON for each event. A line on standard input starts its turn, and holds a new deadline."""
    show_warning = warnings.showwarning

    def send(**message: Any) -> None:
        with open(messages_path, "a") as messages:
            print(json.dumps(message), file=messages)

    def report_fallback(message: Warning | str, *details: Any, **options: Any) -> None:
        if re.match(FALLBACK_WARNING, str(message)):
            send(result={"name": "choice of backend", "error": str(message)})
        show_warning(message, *details, **options)

    def wait_for_turn() -> None:
        nonlocal deadline
        send(is_waiting=True)
        deadline = float(sys.stdin.readline())

    def tasks() -> Iterator[CheckTask]:
        module, _, name = function.partition(":")
        yield from getattr(importlib.import_module(module), name)(*arguments)

    # If the scheduler is killed, a job that hangs would otherwise keep the card for ever.
    signal.alarm(int(min(run_seconds + _ORPHAN_SECONDS, _MOST_ALARM_SECONDS)))
    warnings.filterwarnings("default", FALLBACK_WARNING)  # whatever PYTHONWARNINGS says
    warnings.showwarning = report_fallback
    for result in run_tasks(tasks(), lambda name: send(task=name), wait_for_turn, lambda: time.time() > deadline):
        send(result=result)
    send(is_finished=True)


if __name__ == "__main__":
    # faulthandler works in native code too, where a kernel that never ends would block a handler in Python.
    faulthandler.enable()
    faulthandler.register(STOP_SIGNAL, chain=True)
    with open(sys.argv[1]) as order:
        _serve(**json.load(order))
    signal.raise_signal(signal.SIGKILL)  # taking JAX or PyTorch apart is slow, and hangs after some faults
