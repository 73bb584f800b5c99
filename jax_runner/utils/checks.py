"""Checks on arguments, whose errors name the argument, the value and what is allowed."""

import math
import numbers
import reprlib
from collections.abc import Collection, Mapping, Sized
from typing import Any

_SHOWN_CHARACTERS = 80
_SHOWN_ITEMS = 12
_SHOWN_BITS = 256


class _BriefRepr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Describes a huge integer by its size, since Python refuses to write thousands of digits."""
        return repr(x) if x.bit_length() <= _SHOWN_BITS else f"an integer of {x.bit_length():,} bits"

    def repr_bytes(self, x: bytes, level: int) -> str:
        return repr(x[:_SHOWN_CHARACTERS])

    repr_bytearray = repr_bytes


_BRIEF_REPR = _BriefRepr(
    maxlevel=3,
    maxlist=_SHOWN_ITEMS,
    maxtuple=_SHOWN_ITEMS,
    maxdict=_SHOWN_ITEMS,
    maxstring=_SHOWN_CHARACTERS,
    maxother=_SHOWN_CHARACTERS,
)


def brief(value: Any) -> str:
    """Returns a short text of a value for a message, without ever writing out the whole of a huge one."""
    return _BRIEF_REPR.repr(value)[:_SHOWN_CHARACTERS]


def length(values: Sized) -> int:
    """Returns `len(values)`, even for a range that is too long for `len`."""
    if isinstance(values, range) and values:
        return (values[-1] - values[0]) // values.step + 1
    return len(values)


def _plain(value: Any) -> Any:
    """Turns a NumPy or JAX scalar into Python's."""
    return value.item() if getattr(value, "shape", None) == () else value


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {brief(value)}")
    if not low <= int(value) <= high:
        allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {allowed}, not {brief(value)}")
    return int(value)


def optional_integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int | None:
    return None if value is None else integer(name, value, low, high)


def with_integers(value: Any) -> Any:
    """Returns a copy of a JSON value in which whole numbers, which some tools write as 32.0, are integers.

    A float that is too large to be exact stays one, since it may have lost digits.
    """
    if isinstance(value, Mapping):
        return {name: with_integers(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [with_integers(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def number(name: str, value: Any, low: float, high: float, *, above_low: bool = False) -> float:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {brief(value)}")
    try:
        is_inside = low <= float(value) <= high
    except OverflowError:
        raise ValueError(f"{name} must fit in a float, and is {brief(value)}") from None
    if not is_inside or (above_low and value == low):
        raise ValueError(f"{name} must be in {'(' if above_low else '['}{low:g}, {high:g}], not {brief(value)}")
    return float(value)


def instance(name: str, value: Any, kinds: Any, description: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {description}, not {brief(value)}")


def flag(name: str, value: Any) -> None:
    instance(name, value, bool, "True or False")


def one_of(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {brief(value)}")


def truncation_length(name: str, value: Any) -> int | None:
    length = optional_integer(name, value)
    if length is not None and length < 1 and length != -1:
        raise ValueError(f"{name} must be at least 1, or -1 for as many tokens as fit, not {brief(value)}")
    return length
