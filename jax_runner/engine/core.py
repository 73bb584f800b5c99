"""The loop that joins scheduler and runner."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .lockstep import Lockstep
from .outputs import RequestOutput, Stats, StepRecord
from .records import ABSENT, LaunchedStep, Runner, SampledBatch
from .replicas import Replicas
from .request import Request, RequestGroup
from .scheduler import Row, Step
from .tally import Tally


class EngineCore:
    def __init__(
        self,
        runner: Runner,
        replicas: Replicas,
        overlap: bool,
        name_phase: Callable[[str], Any] = contextlib.nullcontext,  # for a profiler
        lockstep: Lockstep | None = None,  # None: there is one process
    ) -> None:
        self._runner, self._replicas, self._overlap = runner, replicas, overlap
        self._name_phase, self._lockstep = name_phase, lockstep
        self.lock = runner.lock
        self.is_asleep = False
        self._tally = Tally(runner, replicas.schedulers)
        self._aborted: list[Request] = []  # and not yet retired
        self._is_changing = False
        self._unfinished: dict[Request, None] = {}  # oldest first
        self._in_flight: tuple[list[Step], LaunchedStep] | None = None
        self._is_consistent = True

    def add(self, requests: Sequence[Request]) -> None:
        with self._changing(on_device=True):
            if self._lockstep is not None:
                self._lockstep.note(requests)
            for request in requests:
                self._unfinished[request] = None
                self._replicas.add(request)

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
        """Launches a step and reads one: with overlap, the one before. Returns a request for each token that it got."""
        with self._changing(on_device=True):
            extended: list[Request] = []
            launched = self._launch(extended)
            self._read_in_flight(extended)
            self._in_flight = launched
            if not self._overlap:
                self._read_in_flight(extended)
            return extended

    def outputs(self, groups: Iterable[RequestGroup], deltas: bool = False) -> list[RequestOutput]:
        with self._changing():  # it brings their text up to date
            return [group.delta() if deltas else group.output() for group in groups]

    def reset_prefix_cache(self) -> bool:
        with self._changing():
            return self._replicas.reset_prefix_cache()

    def stats(self) -> Stats:
        with self._changing():
            return self._tally.stats()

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
            self._tally.logs.append(log)
        try:
            yield log
        finally:
            with self.lock:
                self._tally.logs = [other for other in self._tally.logs if other is not log]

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

    def _launch(self, extended: list[Request]) -> tuple[list[Step], LaunchedStep] | None:
        with self._name_phase("jax_runner.schedule"):
            steps = self._replicas.schedule()
        if steps is None:
            return None
        batches = [step.batch for step in steps]
        if self._lockstep is not None:
            self._lockstep.agree(batches)
        masks = functools.partial(self._masks, steps, extended) if any(one.is_constrained for one in batches) else None
        with self._name_phase("jax_runner.launch"):
            launched = self._runner.execute(batches, masks)
        self._tally.count_step(batches, launched)
        return steps, launched

    def _masks(
        self, steps: list[Step], extended: list[Request], drafts: Sequence[np.ndarray | None]
    ) -> list[dict[int, bytes]]:
        """A grammar needs the last step's token, so that step is read early, while the model is running this one."""
        self._read_in_flight(extended)
        masks: list[dict[int, bytes]] = [{} for _ in steps]
        with self._name_phase("jax_runner.grammar"):
            for (batch, rows), proposed, found in zip(steps, drafts, masks, strict=True):
                for index, (request, *_) in enumerate(rows[: batch.num_sampled_rows]):
                    if (constraint := request.completion.constraint) is None or request.is_over:
                        continue
                    own = [] if proposed is None or index >= batch.num_decode_rows else proposed[index].tolist()
                    allowed = constraint.masks([draft for draft in own if draft != ABSENT])
                    found.update(enumerate(allowed, index * self._runner.limits.decode_query_len))
                    if not allowed:
                        if request.inbox is not None:
                            request.inbox[request.id] = None
                        request.completion.check_constraint()
                        self._retire(request)
        return masks

    def _read_in_flight(self, extended: list[Request]) -> None:
        if self._in_flight is not None:
            (steps, launched), self._in_flight = self._in_flight, None
            with self._name_phase("jax_runner.wait"):
                results = launched.result()
            with self._name_phase("jax_runner.read"):
                for step, sampled in zip(steps, results, strict=True):
                    self._read(step.rows, sampled, extended)

    def _read(self, rows: list[Row], sampled: SampledBatch, extended: list[Request]) -> None:
        token_ids, scores, span, first_token = (
            sampled.token_ids,
            sampled.scores,
            self._runner.limits.decode_query_len,
            0,
        )
        for index, row in enumerate(rows):
            (request, _, num_tokens, start, sampler), place, num_kept = row, index * span, 1
            completion = request.completion
            if span > 1 and start is None:
                num_tokens, num_kept = self._settle(row, token_ids[place : place + span])
            if completion.finish_reason is None and not request.is_aborted:
                if start is not None and request.readout is not None:
                    request.readout.take(sampled, first_token, range(start, start + num_tokens))
                if sampler is not None:
                    request.num_in_flight -= 1
                    while num_kept:
                        if request.inbox is not None:  # first, so that an interrupt can't hide a token
                            request.inbox[request.id] = None
                        completion.add(token_ids[place], scores, place)
                        extended.append(request)
                        if completion.finish_reason is not None:
                            self._retire(request)
                            break
                        place, num_kept = place + 1, num_kept - 1
            first_token += num_tokens

    def _settle(self, row: Row, outcome: list[int]) -> tuple[int, int]:
        """How many tokens a row with drafts computed, and how many it keeps. Both are 0 if it had no room left."""
        num_computed, num_kept = len(outcome) - outcome.count(ABSENT), sum(token >= 0 for token in outcome)
        self._replicas.schedulers[row.request.replica].settle(row, max(num_kept - 1, 0))
        if not row.request.is_over and num_kept:
            self._tally.num_draft_tokens += num_computed - 1
            self._tally.num_accepted_tokens += num_kept - 1
        return num_computed, num_kept

    def _retire(self, request: Request) -> None:
        self._replicas.remove(request)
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
        self._replicas.restart(self._unfinished)
