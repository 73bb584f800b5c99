"""What the readers of a `quantization_config` share: rules that give modules their formats, and refusals."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from .formats.base import Format

type Fields = Mapping[str, Any]

ANY_MODULE = ""
_SUPPORTED = "FP8, compressed-tensors in FP8 or 4 bits, AWQ in 4 bits, GPTQ and AutoRound in 2, 4 or 8 bits, and MXFP4"
_MAX_GROUP_SIZE = 1 << 20


class Rule(NamedTuple):
    target: re.Pattern[str] | str  # a pattern for the start of a module's name; or its name, or that of one around it
    format: Format | None  # None: such a module isn't quantized


def refuse(what: str) -> NoReturn:
    raise ValueError(
        f"config.json has a quantization_config for {what}, which is not supported; these are: {_SUPPORTED}. If its "
        'weights are no longer quantized, pass hf_overrides={"quantization_config": None}'
    )


def rule(pattern: str, stored: Format | None) -> Rule:
    return Rule(re.compile(pattern), stored)


def skipped(fields: Fields) -> list[Rule]:
    """Writers name a module by its start, its end or a part between, some with a star for any text."""
    names = fields.get("modules_to_not_convert") or fields.get("ignored_layers") or ()
    patterns = (re.escape(name).replace(r"\.\*", ".*").replace(r"\*", ".*") for name in names)
    return [rule(rf"(.*\.)?{pattern}(\.|$)", None) for pattern in patterns]


def checked_size(name: str, value: Any) -> int:
    if type(value) is not int or not 1 <= value <= _MAX_GROUP_SIZE:
        raise ValueError(f"config.json's quantization_config has {name}={value!r:.80}; it must be a positive integer")
    return value


def group_size_of(value: Any) -> int | None:
    return None if value in (-1, None) else checked_size("group_size", value)
