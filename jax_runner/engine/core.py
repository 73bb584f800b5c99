"""The engine's loop: add, step and abort. It joins the scheduler and the runner, under one lock."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .lockstep import Lockstep
from .output_processor import OutputProcessor
from .outputs.results import RequestOutput, Stats, StepRecord
from .records import ABSENT, Runner, StepFuture
from .request import Request, RequestGroup
from .scheduler.router import ReplicaRouter
from .scheduler.scheduler_output import SchedulerOutput
from .stats import StatsCollector


class _InFlight(NamedTuple):
    scheduled: list[SchedulerOutput]  # by replica
    future: StepFuture


class EngineCore:
    def __init__(
        self,
        runner: Runner,
        router: ReplicaRouter,
        async_scheduling: bool,
        trace_annotation: Callable[[str], Any] = contextlib.nullcontext,  # for a profiler
        lockstep: Lockstep | None = None,  # None: there is one process
    ) -> None:
        self.lock = runner.device_state.lock
        self.is_asleep = False
        self._runner = runner
        self._device_state = runner.device_state
        self._router = router
        self._async_scheduling = async_scheduling
        self._trace_annotation = trace_annotation
        self._lockstep = lockstep
        self._stats = StatsCollector(runner, router.schedulers)
        self._output_processor = OutputProcessor(router.schedulers, self._stats, runner.limits.decode_query_len)
        self._unfinished: dict[Request, None] = {}  # oldest first
        self._aborted: list[Request] = []  # and not yet removed
        self._in_flight: _InFlight | None = None
        self._is_updating = False
        self._is_consistent = True

    def add(self, requests: Sequence[Request]) -> None:
        with self._locked_update(on_device=True):
            if self._lockstep is not None:
                self._lockstep.note(requests)
            for request in requests:
                self._unfinished[request] = None
                self._router.add(request)

    def abort(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.is_aborted = True
        with self.lock:
            self._aborted += requests
            # The garbage collector may close a stream in the middle of a step. Then the next update removes them.
            if not self._is_updating:
                with self._locked_update():
                    pass  # entering removes them

    def step(self) -> list[Request]:
        """Launches a step and reads one: with `async_scheduling`, the one before.

        Returns each new token's request, for progress bars.
        """
        with self._locked_update(on_device=True):
            token_owners: list[Request] = []
            launched = self._launch(token_owners)
            self._read_in_flight(token_owners)
            self._in_flight = launched
            if not self._async_scheduling:
                self._read_in_flight(token_owners)
            return token_owners

    def outputs(self, groups: Iterable[RequestGroup], deltas: bool = False) -> list[RequestOutput]:
        with self._locked_update():  # it brings their text up to date
            return [group.delta() if deltas else group.output() for group in groups]

    def reset_prefix_cache(self) -> bool:
        with self._locked_update():
            return self._router.reset_prefix_cache()

    def stats(self) -> Stats:
        with self._locked_update():
            return self._stats.stats()

    def warmup(self, progress: bool) -> None:
        with self._locked_update(on_device=True):
            self._runner.warmup(progress)

    @contextlib.contextmanager
    def invalidating_cache(self) -> Iterator[None]:
        """For a change after which the cache means nothing. Unfinished requests will be computed again."""
        with self._locked_update():
            self._requeue_all()
            yield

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

    def sleep(self) -> None:
        with self.invalidating_cache():
            self.is_asleep = True
            self._device_state.drop_buffers()

    def wake_up(self) -> None:
        with self._locked_update():
            self._restore()
            self.is_asleep = False

    def close(self) -> None:
        with self.lock:
            self._device_state.close()
            self.is_asleep = False
            self.abort(list(self._unfinished))
            self._in_flight = None

    def _launch(self, token_owners: list[Request]) -> _InFlight | None:
        with self._trace_annotation("jax_runner.schedule"):
            scheduled = self._router.schedule()
        if scheduled is None:
            return None
        batches = [one.batch for one in scheduled]
        if self._lockstep is not None:
            self._lockstep.agree(batches)
        masks = None
        if any(batch.has_grammar for batch in batches):
            masks = functools.partial(self._grammar_masks, scheduled, token_owners)
        with self._trace_annotation("jax_runner.launch"):
            future = self._runner.execute(batches, masks)
        self._stats.count_step(batches, future)
        return _InFlight(scheduled, future)

    def _read_in_flight(self, token_owners: list[Request]) -> None:
        if self._in_flight is None:
            return
        scheduled, future = self._in_flight
        self._in_flight = None
        with self._trace_annotation("jax_runner.wait"):
            results = future.result()
        with self._trace_annotation("jax_runner.read"):
            for one, sampled in zip(scheduled, results, strict=True):
                for request in self._output_processor.process(one.rows, sampled, token_owners):
                    self._finish(request)

    def _grammar_masks(
        self, scheduled: list[SchedulerOutput], token_owners: list[Request], drafts: Sequence[np.ndarray | None]
    ) -> list[dict[int, bytes]]:
        """A grammar needs the last step's token, so that step is read early, while the model is running this one."""
        self._read_in_flight(token_owners)
        with self._trace_annotation("jax_runner.grammar"):
            return list(map(self._replica_masks, scheduled, drafts))

    def _replica_masks(self, scheduled: SchedulerOutput, drafts: np.ndarray | None) -> dict[int, bytes]:
        masks: dict[int, bytes] = {}
        for index, row in enumerate(scheduled.rows[: scheduled.batch.num_sampled_rows]):
            completion = row.request.completion
            if completion.grammar is None or row.request.is_finished:
                continue
            own_drafts = [] if drafts is None or row.prefill_start is not None else drafts[index].tolist()
            own_masks = completion.grammar.masks([draft for draft in own_drafts if draft != ABSENT])
            masks.update(enumerate(own_masks, index * self._runner.limits.decode_query_len))
            if not own_masks:
                completion.check_grammar()
                self._finish(row.request)
        return masks

    def _finish(self, request: Request) -> None:
        request.notify()
        self._router.remove(request)
        self._unfinished.pop(request, None)

    @contextlib.contextmanager
    def _locked_update(self, on_device: bool = False) -> Iterator[None]:
        """Ctrl-C can land between any two lines. So nothing is undone: after an update that didn't complete, the
        next one rebuilds all state from the requests' tokens."""
        with self.lock:
            if on_device:
                if self.is_asleep:
                    raise RuntimeError("this LLM is asleep; call wake_up() first")
                self._device_state.check_weights()
            was_consistent = self._is_consistent
            self._is_consistent = False
            try:
                self._is_updating = True
                if not was_consistent:
                    self._device_state.drop_buffers()  # a step that failed has passed its error on to them
                    self._requeue_all()
                if on_device:
                    self._restore()
                while self._aborted:
                    self._finish(self._aborted.pop())
                yield
                self._is_consistent = True
            finally:
                self._is_updating = False

    def _restore(self) -> None:
        if not self._device_state.is_intact:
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
