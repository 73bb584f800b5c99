"""Other libraries doing the work that `jax-runner check` times, as jobs for card.py.

These run in the peer's environment, which may have Python 3.11 and no JAX, so they import nothing of jax-runner.
"""

from collections.abc import Callable, Iterator
from typing import Any

Result = dict[str, Any]
Timer = Callable[[], Result]
Task = tuple[str, Callable[[], Result | Timer]]  # as in jax_runner/diagnostics/check/worker.py


def skip(peer: str, reason: str) -> Iterator[Task]:
    yield peer, lambda: {"skipped": reason}
