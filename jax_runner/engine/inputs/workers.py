"""Threads for what would hold up an event loop: tokenizing, templates, grammars, adapters and long responses."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

# Each lane has threads of its own, so that an ordinary request never queues behind slow ones.
type Lane = Literal["quick", "large", "grammar", "large grammar", "adapter", "response"]

LARGE_INPUT_SIZE = 1 << 15  # in characters or bytes
# Few large inputs are read at once, since tokenizing takes about a hundred times their size.
_THREADS: dict[Lane, int] = {"quick": 2, "large": 2, "grammar": 8, "large grammar": 2, "adapter": 2, "response": 2}


def choose_lane(size: int, *, has_grammar: bool = False, has_adapter: bool = False) -> Lane:
    if size > LARGE_INPUT_SIZE:
        return "large grammar" if has_grammar else "large"
    if has_grammar:
        return "grammar"
    return "adapter" if has_adapter else "quick"


class InputWorkers:
    def __init__(self) -> None:
        self._pools = {lane: ThreadPoolExecutor(count, f"jax-runner {lane}") for lane, count in _THREADS.items()}

    async def run[Result](self, lane: Lane, work: Callable[[], Result]) -> Result:
        """Work that is cancelled before its turn is never done."""
        return await asyncio.get_running_loop().run_in_executor(self._pools[lane], work)
