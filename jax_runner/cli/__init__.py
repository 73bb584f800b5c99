"""The `jax-runner` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import bench, chat, check, generate, inspect

_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="jax-runner", description="An LLM inference engine in JAX.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in {
        "generate": generate,
        "chat": chat,
        "inspect": inspect,
        "check": check,
        "bench": bench,
    }.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    parsed = parser.parse_args(arguments)
    try:
        parsed.run(parsed)
    except (ValueError, TypeError) as error:
        print("jax-runner: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
