"""The threads that compute the masks of deferred matchers, so that the engine's own is never stuck in one."""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ...utils.cores import usable_cores
from .deferred import DeferredMatcher

type Drafts = Mapping[DeferredMatcher, Sequence[int]]

HEAVY_SECONDS = 0.01  # masks that cost more have threads of their own, so that lighter ones don't queue behind them
LATE_SECONDS = 0.02  # a step gives up on a mask that it has seen unfinished twice, this far apart
_ROW_SECONDS = 0.002  # a step also gives up on a grammar whose rows take LATE_SECONDS more than this much each
# After a mask that was late by its own cost, steps give up sooner for a time, so that a stream of them costs little.
_WARY_LATE_SECONDS = 0.003
_WARY_SECONDS = 2
_MAX_STEP_THREADS = 32  # all but one of them are finishing masks that came late


class MaskWorkers:
    def __init__(self) -> None:
        cores = usable_cores()
        self._for_steps = ThreadPoolExecutor(_MAX_STEP_THREADS, "jax-runner masks")
        self._light = _Lane(max(1, cores // 2), "jax-runner light masks")
        self._heavy = _Lane(max(1, cores // 4), "jax-runner heavy masks")
        self._wary_until = 0.0

    def prepare(self, matcher: DeferredMatcher, is_suspect: bool = False) -> None:
        """Starts on the matcher's next mask. `is_suspect` says that its grammar has been slow for other requests."""
        lane = self._heavy if is_suspect or matcher.cost > HEAVY_SECONDS else self._light
        matcher.job = lane.submit(matcher)

    def compute(self, drafts: Drafts) -> dict[DeferredMatcher, list[bytes]]:
        """Returns a step's masks. A matcher that is left out turned out to be slow, and has a job that goes on."""
        masks = {matcher: matcher.masks(own) for matcher, own in drafts.items() if matcher.is_ready}
        left = collections.deque(matcher for matcher in drafts if matcher not in masks)
        excess: dict[Any, float] = collections.defaultdict(float)
        while left:
            batch = _Batch(left, drafts, excess)
            job = self._for_steps.submit(batch.run)
            patience = _WARY_LATE_SECONDS if time.monotonic() < self._wary_until else LATE_SECONDS
            if (late := batch.wait(job, patience)) is not None:
                late.job = job
                job.add_done_callback(functools.partial(self._note_late_mask, late))
                excess[late.start] = max(excess[late.start], 0) + LATE_SECONDS
            masks |= batch.masks
        for matcher in drafts:
            if matcher not in masks and matcher.job is None:
                self.prepare(matcher, is_suspect=True)
        return masks

    def _note_late_mask(self, matcher: DeferredMatcher, job: Future[None]) -> None:
        if matcher.last_cost > LATE_SECONDS:  # and not just because the machine was busy
            self._wary_until = time.monotonic() + _WARY_SECONDS


class _Lane:
    """Threads that prepare masks. Grammars take turns, so one with many requests doesn't hold up the others."""

    def __init__(self, num_threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(num_threads, name)
        self._lock = threading.Lock()
        self._queues: dict[Any, collections.deque[tuple[DeferredMatcher, Future[None]]]] = {}  # by grammar, next first

    def submit(self, matcher: DeferredMatcher) -> Future[None]:
        job: Future[None] = Future()
        with self._lock:
            self._queues.setdefault(matcher.start, collections.deque()).append((matcher, job))
        self._pool.submit(self._run_next)
        return job

    def _run_next(self) -> None:
        with self._lock:
            grammar = next(iter(self._queues))
            queue = self._queues.pop(grammar)
            matcher, job = queue.popleft()
            if queue:
                self._queues[grammar] = queue
        if job.set_running_or_notify_cancel():
            try:
                matcher.prepare()
            except BaseException as error:  # a panic in llguidance is no Exception
                job.set_exception(RuntimeError(f"a grammar's mask failed: {error!r}"))
            else:
                job.set_result(None)


class _Batch:
    """A step's matchers, which one thread goes through. A task for each would cost more than a cheap mask does."""

    def __init__(self, left: collections.deque[DeferredMatcher], drafts: Drafts, excess: dict[Any, float]) -> None:
        self.masks: dict[DeferredMatcher, list[bytes]] = {}
        self._left = left
        self._drafts = drafts
        self._excess = excess  # by grammar, the seconds that its rows have taken beyond _ROW_SECONDS each
        self._lock = threading.Lock()
        self._current: DeferredMatcher | None = None
        self._is_abandoned = False

    def run(self) -> None:
        while (matcher := self._take_next()) is not None:
            if self._excess[matcher.start] <= LATE_SECONDS:
                self.masks[matcher] = matcher.masks(self._drafts[matcher])
                if not self._is_abandoned:  # one slow mask alone never costs a grammar its other rows
                    self._excess[matcher.start] += min(matcher.last_cost, LATE_SECONDS) - _ROW_SECONDS

    def wait(self, job: Future[None], patience: float) -> DeferredMatcher | None:
        """Waits for `run`. If a mask is late, it returns that matcher, after which the thread takes no other."""
        seen = None
        while True:
            with contextlib.suppress(TimeoutError):
                job.result(patience)
                return None
            with self._lock:
                if self._current is not None and self._current is seen:
                    self._is_abandoned = True
                    return seen
                seen = self._current

    def _take_next(self) -> DeferredMatcher | None:
        with self._lock:
            self._current = self._left.popleft() if self._left and not self._is_abandoned else None
            return self._current
