"""Threads for what would hold up an event loop: tokenizing, templates, grammars, adapters and long responses."""

import asyncio
import contextvars
import dataclasses
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Literal

from ...utils.cores import usable_cores

# Each lane has threads of its own, so that an ordinary request never queues behind slow ones.
type Lane = Literal["quick", "large", "grammar", "large grammar", "adapter", "recording", "response", "slow"]

LARGE_INPUT_SIZE = 1 << 15  # in characters or bytes
# Few large inputs are read at once, since tokenizing takes about a hundred times their size.
_THREADS: dict[Lane, int] = {
    "quick": 2,
    "large": 2,
    "grammar": 8,
    "large grammar": 2,
    "adapter": 2,
    "recording": min(max(2, usable_cores() // 2), 8),  # each waits for a process, which takes 0.2 s to start
    "response": 2,
    "slow": 1,
}
# An input's size doesn't tell how long its template takes. After this much CPU time, it starts again in the slow lane.
_TEMPLATE_SECONDS: dict[Lane, float] = {
    "quick": 0.03,
    "grammar": 0.03,
    "adapter": 0.03,
    "large": 0.5,
    "large grammar": 0.5,
}
_POLITE_AFTER_SECONDS = 0.02


class WorkInterrupted(BaseException):
    """Ends work in a worker's thread. Like asyncio's `CancelledError`, it passes the handlers of ordinary errors."""


@dataclasses.dataclass
class _Job:
    max_seconds: float
    is_abandoned: bool = False


_job: contextvars.ContextVar[_Job | None] = contextvars.ContextVar("job", default=None)


def choose_lane(size: int, *, has_grammar: bool = False, has_adapter: bool = False) -> Lane:
    if size > LARGE_INPUT_SIZE:
        return "large grammar" if has_grammar else "large"
    if has_grammar:
        return "grammar"
    return "adapter" if has_adapter else "quick"


def check_in(seconds: float) -> None:
    """Lets a worker end a template that has run for this long. Its work must have changed nothing so far."""
    if (job := _job.get()) is None:
        return
    if job.is_abandoned or seconds > job.max_seconds:
        raise WorkInterrupted
    if seconds > _POLITE_AFTER_SECONDS:
        time.sleep(0)  # other threads would wait 5 ms for the interpreter's lock, each time that they need it


class InputWorkers:
    def __init__(self) -> None:
        self._pools = {lane: ThreadPoolExecutor(count, f"jax-runner {lane}") for lane, count in _THREADS.items()}

    async def run[Result](
        self,
        lane: Lane,
        work: Callable[[], Result],
        turn_in: Callable[[Lane], AbstractAsyncContextManager[object]] = nullcontext,  # held while it is in that lane
    ) -> Result:
        """Runs work in a lane. If this is cancelled, queued work is dropped and running work ends at `check_in`."""
        job = _Job(_TEMPLATE_SECONDS.get(lane, math.inf))
        context = contextvars.Context()
        context.run(_job.set, job)
        try:
            async with turn_in(lane):
                return await asyncio.get_running_loop().run_in_executor(self._pools[lane], context.run, work)
        except WorkInterrupted:
            pass  # its traceback holds the parsed input, which must not wait in the queue
        finally:
            job.is_abandoned = True
        return await self.run("slow", work, turn_in)
