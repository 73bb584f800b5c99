"""The `jax-runner` command."""

import argparse
import contextlib
import gc
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from . import bench, chat, check, generate, inspect, run, serve
from .output import show

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "inspect": inspect,
    "check": check,
    "bench": bench,
    "run": run,
}
_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")

    def print_help(self, file: Any = None) -> None:
        show(self.format_help(), end="")  # argparse would hide a write that fails


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = argparse.Namespace()
    try:
        _make_parser().parse_args(arguments, parsed)
        with contextlib.nullcontext() if parsed.run is run.run else _collecting_rarely():
            parsed.run(parsed)
    except (Exception, KeyboardInterrupt) as error:
        with contextlib.suppress(OSError):  # standard error may be the same closed pipe
            _report(error, is_debugging="debug" in parsed)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    finally:
        _drop_unwritable_output()
    return 0


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Makes garbage collections rare, since they would walk the many objects of imports and traces, and delay steps."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jax-runner", description="An LLM inference engine in JAX.", allow_abbrev=False)
    _add_debug(parser)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        _add_debug(command)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _add_debug(parser: argparse.ArgumentParser) -> None:
    # A default on a command's own --debug would replace a --debug that came before the command.
    parser.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help="show an error's traceback")


def _report(error: BaseException, is_debugging: bool) -> None:
    if is_debugging:
        traceback.print_exception(error)
    if isinstance(error, KeyboardInterrupt):
        return
    # The failure of a kernel or of the CUDA plugin holds a traceback, which is unreadable on one line.
    message, *details = re.split(r"\n(?=Traceback \(most recent call last\):)", str(error), maxsplit=1)
    if not isinstance(error, ValueError | TypeError):  # not bad input, so the message needs its type
        message = f"{type(error).__name__}: {message}" + ("" if is_debugging else " (--debug shows the traceback)")
    print("jax-runner: error:", *message.split(), file=sys.stderr)
    if details:
        print(*details, file=sys.stderr)


def _drop_unwritable_output() -> None:
    """Discards output that can't be written, or Python's last flush would report the failure a second time."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
