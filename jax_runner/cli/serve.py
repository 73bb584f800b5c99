"""Serve a model to OpenAI's clients."""

import argparse
import contextlib
import dataclasses
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from ..config.engine_args import INTEGER, NUMBER, OBJECT, SWITCH
from ..server.options import ServerOptions
from . import flags

_POLL_SECONDS = 0.2


def name_and_path(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PATH")
    return name, path


# The arguments of `add_argument`, by an option's name or else by its type.
_PARSING_BY_NAME: dict[str, Any] = {
    "api_key": {"nargs": "+", "action": "extend", "metavar": "KEY"},
    "served_model_name": {"nargs": "+", "action": "extend", "metavar": "NAME"},
    "lora_modules": {"nargs": "+", "action": "extend", "metavar": "NAME=PATH", "type": name_and_path},
    "default_chat_template_kwargs": OBJECT,
    "override_generation_config": OBJECT,
}
_PARSING_BY_TYPE: dict[Any, Any] = {bool: SWITCH, int: INTEGER, float: NUMBER}


def _flag_of(option: dataclasses.Field[Any]) -> tuple[str, Any]:
    shown = ("on" if option.default else "off") if option.type is bool else option.default
    description = option.metadata["help"] + ("" if shown is None else f" ({shown})")
    return description, _PARSING_BY_NAME.get(option.name) or _PARSING_BY_TYPE.get(option.type, {})


_SERVER = {option.name: _flag_of(option) for option in dataclasses.fields(ServerOptions)}
_ENGINE = {name: flag for name, flag in flags.ENGINE.items() if name != "model"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "SIGTERM or Ctrl-C lets the requests in progress finish, and a second one ends them."
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("model", nargs="?", metavar="MODEL", help="a Hub name or a folder")
    model.add_argument("--model", dest="named_model", metavar="MODEL", help="the same")
    flags.add_flags(parser, "server", _SERVER)
    flags.add_flags(parser, "engine", _ENGINE)


def run(parsed: argparse.Namespace) -> None:
    given = flags.given(parsed, _SERVER)
    arguments = flags.given(parsed, _ENGINE)
    if adapters := given.get("lora_modules"):
        given["lora_modules"] = dict(adapters)
        if len(given["lora_modules"]) < len(adapters):
            raise ValueError("--lora-modules has the same name twice")
        arguments.setdefault("enable_lora", True)
    options = ServerOptions(**given)

    from ..entrypoints.llm import LLM
    from ..server import RunningServer, bind
    from ..server.listener import raise_descriptor_limit

    raise_descriptor_limit()
    with contextlib.ExitStack() as stack:
        with contextlib.closing(bind(options)) as bound:
            llm = stack.enter_context(LLM(parsed.model or parsed.named_model, **arguments))
            server = stack.enter_context(RunningServer(llm, options, bound))
        with _catching_signals() as caught:
            print(f"Serving {server.model} at {server.url}", file=sys.stderr, flush=True)
            while server.is_running and not caught:
                time.sleep(_POLL_SECONDS)
        if not caught:
            raise RuntimeError("the server stopped by itself; its log says why")


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM in a list. After the block, either acts as Ctrl-C, which cuts the draining short."""
    caught: list[int] = []
    numbers = signal.SIGINT, signal.SIGTERM
    for number in numbers:
        signal.signal(number, lambda number, frame: caught.append(number))
    try:
        yield caught
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
