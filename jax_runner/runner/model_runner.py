"""Owns an engine's device memory, and launches its steps."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from ..engine.records import HostScores, SampledBatch, Sampler, ScheduledBatch, TokenRules
from ..sampling.adjust import RuleTables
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
from .rule_tables import NO_RULES, pack_rules
from .tenants import make_room, tenants
from .weight_store import WeightStore


@dataclasses.dataclass(frozen=True)
class LaunchedStep:
    """Results on their way to the host. Each is None where the step wasn't asked for it."""

    num_attn_tokens: int
    num_input_tokens: int
    tokens: jax.Array | None
    scores: Scores | None
    prompt_scores: Scores | None
    hidden_states: dict[int, jax.Array]

    def result(self) -> SampledBatch:
        def to_host(scores: Scores | None) -> HostScores | None:
            return None if scores is None else HostScores(*map(np.asarray, scores))

        token_ids = [] if self.tokens is None else np.asarray(self.tokens).tolist()
        hidden_states = {layer: np.asarray(states) for layer, states in self.hidden_states.items()}
        return SampledBatch(token_ids, to_host(self.scores), to_host(self.prompt_scores), hidden_states)


class ModelRunner:
    def __init__(self, plan: Plan, weights: WeightStore, device: jax.Device) -> None:
        self.limits, self.dispatcher, self.device = plan.limits, plan.dispatcher, device
        self.lock = threading.RLock()
        self.plan = plan
        self.weights = weights
        self._rules: RuleTables | None = None  # None until a step needs them
        self._programs: dict[tuple[Any, ...], Callable[..., Any]] = {}
        # None while a launch has taken them: if it never returns, they count as lost.
        self._buffers: tuple[Cache, RequestState] | None = None
        self._is_closed = False
        self.restore()
        tenants.add(self)

    @property
    def num_programs(self) -> int:
        return sum(key[0] in (programs.run_model, programs.run_tapped_model) for key in self._programs)

    @property
    def is_intact(self) -> bool:
        return self._buffers is not None

    def check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("this LLM is closed")

    def check_weights(self) -> None:
        self.weights.check()

    def execute(self, batch: ScheduledBatch) -> LaunchedStep:
        for upload in pack_admissions(batch.admissions, self.limits):
            self._admit(upload)
        for admission in batch.admissions:
            if admission.rules is not None:
                self._admit_rules(admission.slot, admission.rules)
        dispatch = self.dispatcher.dispatch(batch.query_lens, batch.has_prefill)
        last, states = self._run_model(dispatch, batch)
        tokens = scores = prompt_scores = None
        if batch.num_sampled_rows:
            rows = self.dispatcher.sampler_rows_for(batch.num_sampled_rows)
            tokens, scores = self._sample(last, rows, batch.sampler, batch.is_adjusted, batch.wants_logprobs)
        hidden_states = {}
        if states is not None:
            hidden_states = {layer: (states.tapped or {}).get(layer, states.hidden) for layer in batch.hidden_layers}
            if batch.wants_prompt_logprobs:
                score = self._program(programs.score_prompts, dispatch.bucket)
                prompt_scores = score(self.weights.leaves, states._replace(tapped=None))
        for result in (tokens, *(scores or ()), *(prompt_scores or ()), *hidden_states.values()):
            if result is not None:
                result.copy_to_host_async()
        counts = dispatch.bucket.num_attn_tokens, dispatch.bucket.num_input_tokens
        return LaunchedStep(*counts, tokens, scores, prompt_scores, hidden_states)

    def dummy_run(self, bucket: Bucket) -> LastStates:
        """Runs a bucket's programs on padding alone, which changes nothing, so requests may be under way."""
        last, states = self._run_model(self.dispatcher.dispatch_dummy(bucket), None)
        if states is not None:
            self._program(programs.score_prompts, bucket)(self.weights.leaves, states)
        return jax.block_until_ready(last)

    def warmup(self, progress: bool) -> None:
        samplers = list(itertools.product(self.dispatcher.sampler_rows, Sampler, (False, True)))
        total = len(self.dispatcher.buckets) + len(samplers)
        with tqdm(desc="Compiling", total=total, unit=" programs", disable=not progress) as bar:
            self._admit(blank_admissions(self.limits))
            self._admit_rules(self.limits.max_num_seqs, NO_RULES)
            for bucket in self.dispatcher.buckets:
                last = self.dummy_run(bucket)
                bar.update()
            for rows, sampler, is_adjusted in samplers:
                jax.block_until_ready(self._sample(last, rows, sampler, is_adjusted, wants_logprobs=True))
                bar.update()

    def use_spec(self, spec: programs.ProgramSpec) -> None:
        """Compiles later steps another way, on the same weights and cache."""
        self.plan, self._programs = dataclasses.replace(self.plan, spec=spec), {}

    def drop_buffers(self) -> None:
        buffers, self._buffers, self._rules = self._buffers, None, None
        with contextlib.suppress(RuntimeError):
            jax.block_until_ready(buffers)  # or the memory would be freed only later

    def restore(self) -> None:
        self.check_open()
        self._buffers = None
        _, *buffers = self.plan.model_arguments(self.dispatcher.buckets[0])
        make_room(self.device, self.plan.working_bytes + total_bytes(buffers) + self.weights.bytes_away, self)
        self.weights.move_in()
        with persistent_cache():
            self._buffers = self.plan.new_cache(self.device), RequestState.zeros(self.limits, self.device)

    def move_out(self, weights_too: bool) -> None:
        if self.lock.acquire(blocking=False):
            try:
                self.drop_buffers()
                if weights_too:
                    self.weights.move_out()
            finally:
                self.lock.release()

    def close(self) -> None:
        tenants.discard(self)
        self._is_closed, self._buffers, self._rules = True, None, None
        self.weights.close()

    def _admit(self, upload: np.ndarray) -> None:
        cache, state = self._take_buffers()
        self._buffers = cache, self._program(programs.admit_requests)(state, jax.device_put(upload, self.device))

    def _admit_rules(self, slot: int, rules: TokenRules) -> None:
        upload = jax.device_put((np.int32(slot), pack_rules(rules, self.plan.config.vocab_size)), self.device)
        self._rules = self._program(programs.admit_rules)(self._rule_tables(), *upload)

    def _rule_tables(self) -> RuleTables:
        if self._rules is None:
            with persistent_cache():
                self._rules = self.plan.new_rules(self.device)
        return self._rules

    def _run_model(self, dispatch: Dispatch, batch: ScheduledBatch | None) -> tuple[LastStates, AllStates | None]:
        upload = pack_step(batch, dispatch.bucket, self.limits)
        # Every mixed program hands over the final states.
        taps = tuple(layer for layer in batch.hidden_layers if layer < len(self.plan.config.layers)) if batch else ()
        if dispatch.mode is Mode.EAGER:
            run: Callable[..., Any] = functools.partial(
                programs.run_tapped_model, self.plan.spec, dispatch.bucket, taps
            )
        elif taps:
            run = self._program(programs.run_tapped_model, dispatch.bucket, taps)
        else:
            run = self._program(programs.run_model, dispatch.bucket)
        # The launch uploads it, in a fraction of the time that `device_put` takes.
        with jax.transfer_guard_host_to_device("allow"):
            cache, state, last, states = run(self.weights.leaves, *self._take_buffers(), upload)
        self._buffers = cache, state
        return last, states

    def _sample(
        self, last: LastStates, rows: int, sampler: Sampler, is_adjusted: bool, wants_logprobs: bool
    ) -> tuple[jax.Array, Scores | None]:
        cache, state = self._take_buffers()
        if is_adjusted:
            program = self._program(programs.sample_adjusted_tokens, rows, sampler)
            state, tokens, logits = program(self.weights.leaves, state, last, self._rule_tables())
        else:
            state, tokens, logits = self._program(programs.sample_tokens, rows, sampler)(
                self.weights.leaves, state, last
            )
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
