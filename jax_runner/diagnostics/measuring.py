"""What the parts of `jax-runner check` share."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

from ..attention.paged.selection import compute_capability
from ..config import DEFAULT_UTILIZATION
from ..isolation import describe
from ..runner.device.startup import open_device
from .check import Result


def capability() -> str | None:
    """Starts JAX. None without an NVIDIA GPU, where every part takes tiny sizes."""
    return compute_capability(open_device(DEFAULT_UTILIZATION))


def attempt(name: str, measure: Callable[..., Result], *arguments: Any) -> Result:
    """A failure becomes a result, so that the next attempt is made."""
    try:
        return {"name": name, **measure(*arguments)}
    except Exception as error:
        return {"name": name, "error": describe(error)}


def seconds_per_call(function: Callable[..., Any], *arguments: Any) -> float:
    """The median of several rounds, after compiling. A round queues some calls, so that dispatch is hidden."""
    rounds, calls = (7, 5) if capability() else (1, 1)
    jax.block_until_ready(function(*arguments))
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*arguments)
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def share(value: float, card: Result, figure: str) -> float | None:
    """None if the card wasn't measured."""
    return value / card[figure] if figure in card else None
