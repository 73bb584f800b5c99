"""Owns an engine's device memory, and launches its steps."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from ..engine.records import HostScores, SampledBatch, Sampler, ScheduledBatch
from ..sampling.logprobs import Scores
from . import programs
from .buckets import Bucket, Dispatch, Mode
from .cache_groups import Cache
from .compile_cache import persistent_cache
from .input_batch import pack_step
from .memory import total_bytes
from .plan import Plan
from .programs import AllStates, LastStates
from .request_state import RequestState, blank_admissions, pack_admissions
from .tenants import make_room, tenants


@dataclasses.dataclass(frozen=True)
class LaunchedStep:
    """Results on their way to the host. Each is None where the step wasn't asked for it."""

    num_input_tokens: int
    tokens: jax.Array | None
    scores: Scores | None
    prompt_scores: Scores | None

    def result(self) -> SampledBatch:
        def to_host(scores: Scores | None) -> HostScores | None:
            return None if scores is None else HostScores(*map(np.asarray, scores))

        token_ids = [] if self.tokens is None else np.asarray(self.tokens).tolist()
        return SampledBatch(token_ids, to_host(self.scores), to_host(self.prompt_scores))


class ModelRunner:
    def __init__(self, plan: Plan, model: Any, device: jax.Device) -> None:
        self.limits, self.dispatcher, self.device = plan.limits, plan.dispatcher, device
        self.lock = threading.RLock()
        self.plan = plan
        self._weights: list[Any] = jax.tree.leaves(model)  # NumPy arrays while moved out
        self._programs: dict[tuple[Any, ...], Callable[..., Any]] = {}
        # None while a launch has taken them: if it never returns, they count as lost.
        self._buffers: tuple[Cache, RequestState] | None = None
        self._is_closed = False
        self.restore()
        tenants.add(self)

    @property
    def num_programs(self) -> int:
        return sum(key[0] is programs.run_model for key in self._programs)

    @property
    def is_intact(self) -> bool:
        return self._buffers is not None

    def execute(self, batch: ScheduledBatch) -> LaunchedStep:
        for upload in pack_admissions(batch.admissions, self.limits):
            self._admit(upload)
        dispatch = self.dispatcher.dispatch(batch.query_lens, batch.has_prefill)
        last, states = self._run_model(dispatch, batch)
        tokens = scores = prompt_scores = None
        if batch.num_sampled_rows:
            rows = self.dispatcher.sampler_rows_for(batch.num_sampled_rows)
            tokens, scores = self._sample(last, rows, batch.sampler, batch.wants_logprobs)
        if batch.wants_prompt_logprobs:
            prompt_scores = self._program(programs.score_prompts, dispatch.bucket)(self._weights, states)
        for result in (tokens, *(scores or ()), *(prompt_scores or ())):
            if result is not None:
                result.copy_to_host_async()
        return LaunchedStep(dispatch.bucket.num_input_tokens, tokens, scores, prompt_scores)

    def dummy_run(self, bucket: Bucket) -> LastStates:
        """Runs a bucket's programs on padding alone, which changes nothing, so requests may be under way."""
        last, states = self._run_model(self.dispatcher.dispatch_dummy(bucket), None)
        if states is not None:
            self._program(programs.score_prompts, bucket)(self._weights, states)
        return jax.block_until_ready(last)

    def warmup(self, progress: bool) -> None:
        samplers = [(rows, sampler) for rows in self.dispatcher.sampler_rows for sampler in Sampler]
        total = len(self.dispatcher.buckets) + len(samplers)
        with tqdm(desc="Compiling", total=total, unit=" programs", disable=not progress) as bar:
            self._admit(blank_admissions(self.limits))
            for bucket in self.dispatcher.buckets:
                last = self.dummy_run(bucket)
                bar.update()
            for rows, sampler in samplers:
                jax.block_until_ready(self._sample(last, rows, sampler, wants_logprobs=True))
                bar.update()

    def use_spec(self, spec: programs.ProgramSpec) -> None:
        """Compiles later steps another way, on the same weights and cache."""
        self.plan, self._programs = dataclasses.replace(self.plan, spec=spec), {}

    def drop_buffers(self) -> None:
        buffers, self._buffers = self._buffers, None
        with contextlib.suppress(RuntimeError):
            jax.block_until_ready(buffers)  # or the memory would be freed only later

    def restore(self) -> None:
        if self._is_closed:
            raise RuntimeError("this LLM is closed")
        self._buffers = None
        weights, *buffers = self.plan.model_arguments(self.dispatcher.buckets[0])
        is_away = isinstance(self._weights[0], np.ndarray)
        make_room(self.device, self.plan.working_bytes + total_bytes(buffers) + is_away * total_bytes(weights), self)
        self._weights = jax.device_put(self._weights, self.device)
        with persistent_cache():
            self._buffers = self.plan.new_cache(self.device), RequestState.zeros(self.limits, self.device)

    def move_out(self, weights_too: bool) -> None:
        if self.lock.acquire(blocking=False):
            try:
                self.drop_buffers()
                if weights_too:
                    self._weights = [np.array(weight) for weight in self._weights]
            finally:
                self.lock.release()

    def close(self) -> None:
        tenants.discard(self)
        self._is_closed, self._buffers, self._weights = True, None, []

    def _admit(self, upload: np.ndarray) -> None:
        cache, state = self._take_buffers()
        self._buffers = cache, self._program(programs.admit_requests)(state, jax.device_put(upload, self.device))

    def _run_model(self, dispatch: Dispatch, batch: ScheduledBatch | None) -> tuple[LastStates, AllStates | None]:
        upload = pack_step(batch, dispatch.bucket, self.limits)
        if dispatch.mode is Mode.EAGER:
            run: Callable[..., Any] = functools.partial(programs.run_model, self.plan.spec, dispatch.bucket)
        else:
            run = self._program(programs.run_model, dispatch.bucket)
        # The launch uploads it, in a fraction of the time that `device_put` takes.
        with jax.transfer_guard_host_to_device("allow"):
            cache, state, last, states = run(self._weights, *self._take_buffers(), upload)
        self._buffers = cache, state
        return last, states

    def _sample(
        self, last: LastStates, rows: int, sampler: Sampler, wants_logprobs: bool
    ) -> tuple[jax.Array, Scores | None]:
        cache, state = self._take_buffers()
        state, tokens, logits = self._program(programs.sample_tokens, rows, sampler)(self._weights, state, last)
        self._buffers = cache, state
        return tokens, self._program(programs.score_tokens, rows)(logits, tokens) if wants_logprobs else None

    def _take_buffers(self) -> tuple[Cache, RequestState]:
        buffers, self._buffers = self._buffers, None
        assert buffers is not None, "restore() must follow a failed launch"
        return buffers

    def _program(self, function: Callable[..., Any], *static: Any) -> Callable[..., Any]:
        """A program, which compiles at its first call."""
        key = (function, *static)
        if (program := self._programs.get(key)) is not None:
            return program

        def first_call(*arguments: Any) -> Any:
            program = programs.jitted(function, self.plan.spec, *static)
            with persistent_cache():
                results = program(*arguments)
            self._programs[key] = program
            return results

        return first_call
