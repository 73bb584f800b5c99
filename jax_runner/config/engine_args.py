"""`LLM`'s arguments as one object, and as flags for a script's own parser."""

import argparse
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from .engine import EngineConfig
from .vllm_options import ENGINE_OPTIONS


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def json_object(text: str) -> Any:
    if not isinstance(found := json.loads(text), dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return found


# How argparse reads a flag.
INTEGER = {"type": int, "metavar": "N"}
INTEGERS = {"type": integers, "metavar": "N,N,..."}
NUMBER = {"type": float, "metavar": "X"}
OBJECT = {"type": json_object, "metavar": "JSON"}
SWITCH = {"action": argparse.BooleanOptionalAction}

_READING_BY_TYPE: dict[Any, Mapping[str, Any]] = {
    bool: SWITCH,
    int: INTEGER,
    int | None: INTEGER,
    float: NUMBER,
    float | None: NUMBER,
    Sequence[int] | None: INTEGERS,
    Mapping[str, Any] | None: OBJECT,
    dict: OBJECT,
}
_SHORT_FLAGS = {"tensor_parallel_size": "-tp", "data_parallel_size": "-dp", "quantization": "-q"}


def _spellings(name: str) -> list[str]:
    flag = "--" + name.replace("_", "-")
    return [flag, _SHORT_FLAGS[name]] if name in _SHORT_FLAGS else [flag]


def flag_of(option: dataclasses.Field[Any]) -> tuple[str, Mapping[str, Any]]:
    """Returns an option's help, and the arguments with which argparse reads it."""
    description = option.metadata["help"]
    if option.type is bool:
        description += " (on)" if option.default else " (off)"
    return description, _READING_BY_TYPE.get(option.type, {})


if TYPE_CHECKING:
    _Options = Any
else:
    _defaults = {option.name: option.default for option in dataclasses.fields(EngineConfig)}
    _defaults |= dict.fromkeys(ENGINE_OPTIONS)
    _Options = dataclasses.make_dataclass(
        "_Options", [(name, Any, default) for name, default in _defaults.items()], kw_only=True
    )


@dataclasses.dataclass
class EngineArgs(_Options):
    """A field for each of `LLM`'s options. They are checked when an engine is built: `LLM(**vars(args))`."""

    model: Any  # a Hub name, a folder or a model

    if TYPE_CHECKING:

        def __init__(self, model: Any, **options: Any) -> None: ...

    @staticmethod
    def add_cli_args[Parser: argparse.ArgumentParser](parser: Parser) -> Parser:
        group = parser.add_argument_group("engine")
        group.add_argument("--model", help="a Hub name or a folder")
        for option in dataclasses.fields(EngineConfig):
            if option.metadata["help"]:
                description, reading = flag_of(option)
                group.add_argument(*_spellings(option.name), help=description, default=option.default, **reading)
        group = parser.add_argument_group("vLLM's options that have no effect")
        for name, inert in ENGINE_OPTIONS.items():
            if inert.flag_type is not None:
                group.add_argument(*_spellings(name), help=inert.reason, **_READING_BY_TYPE.get(inert.flag_type, {}))
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes the engine's flags, and leaves out the script's own."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in vars(args).items() if name in names})


class AsyncEngineArgs(EngineArgs):
    """`EngineArgs` under the name that vLLM has for `AsyncLLM`'s."""
