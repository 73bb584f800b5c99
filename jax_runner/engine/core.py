"""The loop that joins scheduler and runner."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .outputs import RequestOutput, Stats, StepRecord
from .records import LaunchedStep, Runner
from .request import Request, RequestGroup
from .scheduler import Row, Scheduler, Step


class EngineCore:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        overlap: bool,
        name_phase: Callable[[str], Any] = contextlib.nullcontext,
    ) -> None:
        self._runner, self._scheduler, self._overlap = runner, scheduler, overlap
        self.lock = runner.lock
        self.step_logs: list[list[StepRecord]] = []
        self.is_asleep = False
        self._name_phase = name_phase  # for a profiler
        self._aborted: list[Request] = []  # and not yet retired
        self._is_changing = False
        self._unfinished: dict[Request, None] = {}  # oldest first
        self._in_flight: tuple[list[Row], LaunchedStep] | None = None
        self._is_consistent = True
        self._num_steps = self._num_actual_tokens = self._num_input_tokens = self._num_logged_preemptions = 0

    def add(self, requests: Iterable[Request]) -> None:
        with self._changing(on_device=True):
            for request in requests:
                self._unfinished[request] = None
                self._scheduler.add(request)

    def abort(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.is_aborted = True
        with self.lock:
            self._aborted += requests
            # The garbage collector may close a stream in the middle of a step. Then the next change retires them.
            if not self._is_changing:
                with self._changing():
                    pass

    def advance(self) -> list[Request]:
        """Launches a step and reads one: with overlap, the one before. Returns the requests that got a token."""
        with self._changing(on_device=True):
            ready = self._launch()
            if self._overlap:
                ready, self._in_flight = self._in_flight, ready
            with self._name_phase("jax_runner.read"):
                return self._read(*ready) if ready else []

    def outputs(self, groups: Iterable[RequestGroup], deltas: bool = False) -> list[RequestOutput]:
        with self._changing():  # it brings their text up to date
            return [group.delta() if deltas else group.output() for group in groups]

    def reset_prefix_cache(self) -> bool:
        with self._changing():
            if self._scheduler.running:
                return False
            self._scheduler.reset_prefix_cache()
            return True

    def stats(self) -> Stats:
        with self._changing():
            return Stats(
                num_steps=self._num_steps,
                num_programs=self._runner.num_programs,
                num_preemptions=self._scheduler.num_preemptions,
                num_actual_tokens=self._num_actual_tokens,
                num_input_tokens=self._num_input_tokens,
                num_cached_tokens=self._scheduler.num_cached_tokens,
                num_blocks=self._runner.limits.num_blocks,
                num_free_blocks=self._scheduler.tables.pool.num_free // max(1, len(self._runner.limits.windows)),
            )

    def warmup(self, progress: bool) -> None:
        with self._changing(on_device=True):
            self._runner.warmup(progress)

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        """For a change after which the cache means nothing. Unfinished requests will be computed again."""
        with self._changing():
            self._start_over()
            yield

    @contextlib.contextmanager
    def logging_steps(self) -> Iterator[list[StepRecord]]:
        log: list[StepRecord] = []
        with self.lock:
            self.step_logs.append(log)
        try:
            yield log
        finally:
            with self.lock:
                self.step_logs = [other for other in self.step_logs if other is not log]

    def sleep(self) -> None:
        with self.forgetting():
            self.is_asleep = True
            self._runner.drop_buffers()

    def wake_up(self) -> None:
        with self._changing():
            self._restore()
            self.is_asleep = False

    def close(self) -> None:
        with self.lock:
            self._runner.close()
            self.is_asleep = False
            self.abort(list(self._unfinished))
            self._in_flight = None

    def _launch(self) -> tuple[list[Row], LaunchedStep] | None:
        with self._name_phase("jax_runner.schedule"):
            step = self._scheduler.schedule()
        if step is None:
            return None
        with self._name_phase("jax_runner.launch"):
            launched = self._runner.execute(step.batch)
        self._num_steps += 1
        self._num_actual_tokens += sum(step.batch.query_lens)
        self._num_input_tokens += launched.num_input_tokens
        for log in self.step_logs:
            log.append(self._describe(step, launched))
        self._num_logged_preemptions = self._scheduler.num_preemptions
        return step.rows, launched

    def _describe(self, step: Step, launched: LaunchedStep) -> StepRecord:
        num_prefills = sum(row.prefill_start is not None for row in step.rows)
        return StepRecord(
            time=time.perf_counter(),
            kind="mixed" if num_prefills else "decode",
            num_actual_tokens=sum(step.batch.query_lens),
            num_attn_tokens=launched.num_attn_tokens,
            num_input_tokens=launched.num_input_tokens,
            num_prefill_rows=num_prefills,
            num_decode_rows=len(step.rows) - num_prefills,
            num_preemptions=self._scheduler.num_preemptions - self._num_logged_preemptions,
        )

    def _read(self, rows: list[Row], launched: LaunchedStep) -> list[Request]:
        with self._name_phase("jax_runner.wait"):
            sampled = launched.result()
        token_ids, scores, extended, first_token = sampled.token_ids, sampled.scores, [], 0
        for index, (request, _, num_tokens, start, sampler) in enumerate(rows):
            completion = request.completion
            if completion.finish_reason is None and not request.is_aborted:
                if start is not None and request.readout is not None:
                    request.readout.take(sampled, first_token, range(start, start + num_tokens))
                if sampler is not None:
                    request.num_in_flight -= 1
                    if request.inbox is not None:  # first, so that an interrupt can't hide a token
                        request.inbox[request.id] = None
                    completion.add(token_ids[index], scores, index)
                    extended.append(request)
                    if completion.finish_reason is not None:
                        self._retire(request)
            first_token += num_tokens
        return extended

    def _retire(self, request: Request) -> None:
        self._scheduler.remove(request)
        self._unfinished.pop(request, None)

    @contextlib.contextmanager
    def _changing(self, on_device: bool = False) -> Iterator[None]:
        """Ctrl-C can land between any two lines. So nothing is undone: after a change that didn't complete, the
        next one rebuilds all state from the requests' tokens."""
        with self.lock:
            if on_device:
                if self.is_asleep:
                    raise RuntimeError("this LLM is asleep; call wake_up() first")
                self._runner.check_weights()
            was_consistent, self._is_consistent = self._is_consistent, False
            try:
                self._is_changing = True
                if not was_consistent:
                    self._runner.drop_buffers()  # a step that failed on the device has passed its error on to them
                    self._start_over()
                if on_device:
                    self._restore()
                while self._aborted:
                    self._retire(self._aborted.pop())
                yield
                self._is_consistent = True
            finally:
                self._is_changing = False

    def _restore(self) -> None:
        if not self._runner.is_intact:
            self._runner.restore()
            self._start_over()

    def _start_over(self) -> None:
        self._in_flight = None
        for request in self._unfinished:
            if not request.is_aborted:
                request.completion.repair()
        self._unfinished = {request: None for request in self._unfinished if not request.is_over}
        self._scheduler.restart(self._unfinished)
