"""The loop that joins scheduler and runner."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .outputs import RequestOutput, Stats
from .records import LaunchedStep, Runner
from .request import Request
from .scheduler import Row, Scheduler


class StepRecord(NamedTuple):
    has_prefill: bool
    num_actual_tokens: int
    num_input_tokens: int


class EngineCore:
    def __init__(self, runner: Runner, scheduler: Scheduler, overlap: bool) -> None:
        self._runner, self._scheduler, self._overlap = runner, scheduler, overlap
        self.lock = runner.lock
        self.step_log: list[StepRecord] | None = None  # None: none is kept
        self._unfinished: dict[Request, None] = {}  # oldest first
        self._in_flight: tuple[list[Row], LaunchedStep] | None = None
        self._is_consistent = True
        self._num_steps = self._num_actual_tokens = self._num_input_tokens = 0

    def add(self, requests: Iterable[Request]) -> None:
        with self._changing(on_device=True):
            for request in requests:
                self._unfinished[request] = None
                self._scheduler.add(request)

    def abort(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.is_aborted = True
        with self._changing():
            for request in requests:
                self._retire(request)

    def advance(self) -> list[Request]:
        """Launches a step and reads one: with overlap, the one before. Returns the requests that got a token."""
        with self._changing(on_device=True):
            ready = self._launch()
            if self._overlap:
                ready, self._in_flight = self._in_flight, ready
            return self._read(*ready) if ready else []

    def outputs(self, requests: Iterable[Request]) -> list[RequestOutput]:
        with self._changing():  # it brings their text up to date
            return [request.output() for request in requests]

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

    def close(self) -> None:
        with self.lock:
            self._runner.close()
            self.abort(list(self._unfinished))
            self._in_flight = None

    def _launch(self) -> tuple[list[Row], LaunchedStep] | None:
        step = self._scheduler.schedule()
        if step is None:
            return None
        launched = self._runner.execute(step.batch)
        record = StepRecord(step.batch.has_prefill, sum(step.batch.query_lens), launched.num_input_tokens)
        self._num_steps += 1
        self._num_actual_tokens += record.num_actual_tokens
        self._num_input_tokens += record.num_input_tokens
        if self.step_log is not None:
            self.step_log.append(record)
        return step.rows, launched

    def _read(self, rows: list[Row], launched: LaunchedStep) -> list[Request]:
        (token_ids, scores, prompt_scores), extended, first_token = launched.result(), [], 0
        for index, (request, _, num_tokens, start, sampler) in enumerate(rows):
            completion = request.completion
            if completion.finish_reason is None and not request.is_aborted:
                if prompt_scores is not None and start is not None and completion.needs_prompt_scores:
                    completion.add_prompt_scores(prompt_scores, first_token, range(start, start + num_tokens))
                if sampler is not None:
                    request.num_in_flight -= 1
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
            was_consistent, self._is_consistent = self._is_consistent, False
            if not was_consistent:
                self._runner.drop_buffers()  # a step that failed on the device has passed its error on to them
            if on_device and not self._runner.is_intact:
                self._runner.restore()
                was_consistent = False
            if not was_consistent:
                self._start_over()
            yield
            self._is_consistent = True

    def _start_over(self) -> None:
        self._in_flight = None
        for request in self._unfinished:
            if not request.is_aborted:
                request.completion.repair()
        self._unfinished = {request: None for request in self._unfinished if not request.is_over}
        self._scheduler.restart(self._unfinished)
