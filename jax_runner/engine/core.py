"""The engine's loop: add, step and abort. It joins the scheduler and the runner, under one lock."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Concatenate, NamedTuple

import numpy as np

from ..utils import interrupts
from .lockstep import Lockstep
from .output_processor import OutputProcessor
from .outputs.results import RequestOutput, Stats, StepRecord
from .records import ABSENT, Runner, StepFuture
from .request import Request, RequestGroup
from .scheduler.mask_scheduler import MaskScheduler
from .scheduler.router import ReplicaRouter
from .scheduler.scheduler import Scheduler
from .scheduler.scheduler_output import SchedulerOutput
from .stats import EngineLoad, StatsCollector

logger = logging.getLogger("jax_runner")

type _Method[**Arguments, Result] = Callable[Concatenate["EngineCore", Arguments], Result]


class _InFlight(NamedTuple):
    scheduled: list[SchedulerOutput]  # by replica
    future: StepFuture


def _update[**Arguments, Result](
    on_device: bool = False,  # whether the method needs the cache and the weights
) -> Callable[[_Method[Arguments, Result]], _Method[Arguments, Result]]:
    """Makes a method run under the lock, with Ctrl-C held, and after the recovery from any earlier fault."""

    def decorate(method: _Method[Arguments, Result]) -> _Method[Arguments, Result]:
        @functools.wraps(method)
        def locked(core: "EngineCore", /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            return core._run_update(functools.partial(method, core, *arguments, **keywords), on_device)

        return locked

    return decorate


class EngineCore:
    """The loop that all of an engine's callers share. After a fault it computes their requests again."""

    def __init__(
        self,
        runner: Runner,
        router: ReplicaRouter,
        async_scheduling: bool,
        trace_annotation: Callable[[str], Any] = contextlib.nullcontext,  # for a profiler
        lockstep: Lockstep | None = None,  # None: there is one process
    ) -> None:
        self.is_asleep = False
        self.is_closed = False
        self._runner = runner
        self._device_state = runner.device_state
        self._router = router
        self._masks = MaskScheduler(router.schedulers, runner.limits)
        self._async_scheduling = async_scheduling
        self._trace_annotation = trace_annotation
        self._lockstep = lockstep
        self._stats = StatsCollector(runner, router.schedulers)
        self._output_processor = OutputProcessor(self._stats, runner.limits.decode_query_len)
        self._unfinished: dict[Request, None] = {}  # oldest first
        self._aborted: list[Request] = []  # aborted, but not yet removed
        self._in_flight: _InFlight | None = None
        self._current_step: list[SchedulerOutput] = []  # set while a step is launched or read, and if that fails
        self._is_updating = False
        self._is_consistent = True
        self._was_evicted = False  # it was evicted with unfinished requests, and has not stepped since
        self._has_warned_of_eviction = False

    @property
    def lock(self) -> threading.RLock:
        return self._device_state.lock

    @_update(on_device=True)
    def add(self, requests: Sequence[Request]) -> None:
        """Queues each request with the scheduler of the replica that the router chooses."""
        if self._lockstep is not None:
            self._lockstep.record(requests)
        for request in requests:
            self._unfinished[request] = None
            self._router.add(request)
            self._masks.add(request)

    def abort(self, requests: Sequence[Request]) -> None:
        """Drops requests, with no further output."""
        with self.lock, interrupts.held():
            for request in requests:
                request.is_aborted = True
            self._aborted += requests
            # The garbage collector may close a stream in the middle of a step. Then the next update removes them.
            if not self._is_updating:
                self._run_update(lambda: None, on_device=False)

    @_update()
    def abort_with_output(self, requests: Sequence[Request]) -> None:
        """Ends requests, each with a last output whose `finish_reason` is "abort"."""
        for request in requests:
            if not request.is_finished:
                request.completion.fail("the request was aborted")
                request.completion.finish_reason = "abort"
                self._finish(request)

    @_update()
    def suspend(self, requests: Sequence[Request]) -> None:
        """Takes requests out of the loop with the tokens that they have, until they are added again."""
        self._read_in_flight([])
        for request in requests:
            self._remove(request)

    def take_failed_requests(self) -> list[Request]:
        """Returns the requests of the step that raised an exception, or none if it came from outside a step."""
        failed = self._current_step
        self._current_step = []
        return [row.request for scheduled in failed for row in scheduled.rows]

    @_update(on_device=True)
    def step(self) -> list[Request]:
        """Launches a step, and reads its results or, with `async_scheduling`, those of the step before.

        Returns each new token's request, for progress bars.
        """
        token_owners: list[Request] = []
        if self._was_evicted:
            self._catch_up(token_owners)
            return token_owners
        launched = self._launch(token_owners)
        self._read_in_flight(token_owners)
        self._in_flight = launched
        if not self._async_scheduling:
            self._read_in_flight(token_owners)
        return token_owners

    @_update()  # making an output brings the request's text up to date
    def outputs(self, groups: Iterable[RequestGroup]) -> list[RequestOutput]:
        return [group.next_output() for group in groups]

    @_update()
    def reset_prefix_cache(self) -> bool:
        return self._router.reset_prefix_cache()

    @_update()
    def stats(self) -> Stats:
        return self._stats.stats()

    def draft_outcomes(self) -> dict[int, int]:
        """Returns how often each number of a row's drafts was accepted."""
        return dict(self._stats.draft_outcomes)

    def load(self) -> EngineLoad:
        """Returns the counts without waiting for the lock, so they may be from the middle of a step."""
        return self._stats.load()

    @_update(on_device=True)
    def warmup(self, progress: bool) -> None:
        self._runner.warmup(progress)

    @_update()
    def invalidate_cache(self, change: Callable[[], None]) -> None:
        """Makes a change after which the cache means nothing. Unfinished requests will be computed again."""
        self._requeue_all()
        for request in self._unfinished:
            request.forget_partial_prompt()
        change()

    @contextlib.contextmanager
    def logging_steps(self) -> Iterator[list[StepRecord]]:
        log: list[StepRecord] = []
        with self.lock:
            self._stats.logs.append(log)
        try:
            yield log
        finally:
            with self.lock:
                self._stats.logs = [other for other in self._stats.logs if other is not log]

    @_update()
    def sleep(self) -> None:
        self._requeue_all()
        self.is_asleep = True
        self._runner.stop_compiling()
        self._device_state.drop_buffers()

    @_update()
    def wake_up(self) -> None:
        self._restore()
        self.is_asleep = False

    def close(self) -> None:
        with self.lock, interrupts.held():
            self._runner.close()
            self.is_closed = True
            self.is_asleep = False
            self.abort(list(self._unfinished))
            self._in_flight = None

    def _catch_up(self, token_owners: list[Request]) -> None:
        """Steps until a request gets a token or ends. Engines that evict each other in turn would otherwise stall."""
        num_unfinished = len(self._unfinished)
        while self._unfinished and len(self._unfinished) == num_unfinished and not token_owners:
            self._in_flight = self._launch(token_owners)
            self._read_in_flight(token_owners)
        self._was_evicted = False

    def _launch(self, token_owners: list[Request]) -> _InFlight | None:
        with self._trace_annotation("jax_runner.schedule"):
            self._masks.plan()
            scheduled = self._router.schedule()
        if scheduled is None:
            if self._in_flight is None:
                self._masks.wait()
            return None
        batches = [one.batch for one in scheduled]
        if self._lockstep is not None:
            self._lockstep.agree(batches)
        masks = None
        if any(batch.has_grammar for batch in batches):
            masks = functools.partial(self._grammar_masks, scheduled, token_owners)
        with self._trace_annotation("jax_runner.launch"):
            self._current_step = scheduled
            future = self._runner.execute(batches, masks)
            self._current_step = []
        self._stats.count_step(batches, future)
        return _InFlight(scheduled, future)

    def _read_in_flight(self, token_owners: list[Request]) -> None:
        if self._in_flight is None:
            return
        scheduled, future = self._in_flight
        self._in_flight = None
        launching = self._current_step  # a step with a grammar reads the one before it
        self._current_step = scheduled
        with self._trace_annotation("jax_runner.wait"):
            results = future.result()
        with self._trace_annotation("jax_runner.read"):
            for scheduler, one, sampled in zip(self._router.schedulers, scheduled, results, strict=True):
                for request in self._output_processor.process(scheduler, one.rows, sampled, token_owners):
                    self._finish(request)
        self._current_step = launching

    def _grammar_masks(
        self, scheduled: list[SchedulerOutput], token_owners: list[Request], drafts: Sequence[np.ndarray | None]
    ) -> list[dict[int, bytes]]:
        """Returns each replica's masks. They need the last step's tokens, so it reads that step while this one runs."""
        self._read_in_flight(token_owners)
        with self._trace_annotation("jax_runner.grammar"):
            return list(map(self._replica_masks, self._router.schedulers, scheduled, drafts))

    def _replica_masks(
        self, scheduler: Scheduler, scheduled: SchedulerOutput, drafts: np.ndarray | None
    ) -> dict[int, bytes]:
        first_samples: dict[Request, int] = {}
        own_drafts: dict[Request, list[int]] = {}
        for index, row in enumerate(scheduled.rows[: scheduled.batch.num_sampled_rows]):
            request = row.request
            if request.completion.grammar is None or row.sampler is None:
                continue
            if request.is_finished or request in scheduler.retrying:
                continue
            first_samples[request] = index * self._runner.limits.decode_query_len
            proposed = [] if drafts is None or row.prefill_start is not None else drafts[index].tolist()
            own_drafts[request] = [draft for draft in proposed if draft != ABSENT]
        masks: dict[int, bytes] = {}
        for request, own_masks in self._masks.compute(own_drafts).items():
            masks.update(enumerate(own_masks, first_samples[request]))
            if not own_masks:
                request.completion.check_grammar()
                self._finish(request)
        return masks

    def _finish(self, request: Request) -> None:
        request.notify()
        self._remove(request)

    def _remove(self, request: Request) -> None:
        self._router.remove(request)
        self._masks.remove(request)
        self._unfinished.pop(request, None)

    def _run_update[Result](self, update: Callable[[], Result], on_device: bool) -> Result:
        """Runs a change of the loop's state under the lock, with Ctrl-C held.

        Other exceptions can land between any two lines. So nothing is undone: after an update that didn't complete, the
        next one rebuilds all state from the requests' tokens. This is no context manager, since one that is
        interrupted as it starts or ends would keep the lock.
        """
        with self.lock, interrupts.held():
            if on_device:
                if self.is_asleep:
                    raise RuntimeError("this LLM is asleep; call wake_up() first")
                self._device_state.check_weights()
            was_consistent = self._is_consistent
            self._is_consistent = False
            try:
                self._is_updating = True
                if not was_consistent:
                    self._current_step = []
                    self._device_state.drop_buffers()  # a step that failed has passed its error on to them
                    self._requeue_all()
                if on_device:
                    self._restore()
                while self._aborted:
                    self._finish(self._aborted.pop())
                result = update()
                self._is_consistent = True
                return result
            finally:
                self._is_updating = False

    def _restore(self) -> None:
        if self._device_state.is_intact:
            return
        if self._device_state.is_evicted and self._unfinished:
            self._was_evicted = True
            if not self._has_warned_of_eviction:
                logger.warning("another LLM needed this one's memory, so its unfinished requests are computed again")
                self._has_warned_of_eviction = True
        self._device_state.restore()
        self._requeue_all()

    def _requeue_all(self) -> None:
        self._in_flight = None
        for request in self._unfinished:
            if not request.is_aborted:
                request.completion.repair()
            if request.is_finished:
                request.notify()
        self._unfinished = {request: None for request in self._unfinished if not request.is_finished}
        self._router.restart(self._unfinished)
        self._masks.restart(list(self._unfinished))
