"""Checks on arguments, whose errors name the argument, the value and what is allowed."""

import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any


def _plain(value: Any) -> Any:
    """A NumPy or JAX scalar as Python's."""
    return value.item() if getattr(value, "shape", None) == () else value


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {allowed}, not {value}")
    return int(value)


def optional_integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int | None:
    return None if value is None else integer(name, value, low, high)


def number(name: str, value: Any, low: float, high: float, *, above_low: bool = False) -> float:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not low <= float(value) <= high or (above_low and value == low):
        raise ValueError(f"{name} must be in {'(' if above_low else '['}{low:g}, {high:g}], not {value}")
    return float(value)


def instance(name: str, value: Any, kinds: Any, description: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {description}, not {value!r:.80}")


def flag(name: str, value: Any) -> None:
    instance(name, value, bool, "True or False")


def one_of(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def refuse_unbuilt(given: Mapping[str, Any], neutral: Mapping[str, Any]) -> None:
    """Lets through an option that isn't built only at the value which asks for nothing."""
    for name, value in given.items():
        if name not in neutral:
            raise TypeError(f"{name} is not an option of jax-runner")
        if value is not None and (getattr(value, "ndim", 0) > 0 or value != neutral[name]):
            raise ValueError(f"{name}={value!r:.80} is not supported yet; leave it out, or at {neutral[name]!r}")
