"""Launches an engine's steps. Each takes a batch for every replica, and runs the same programs on all."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from ..engine.records import IDLE, Admission, HostScores, Limits, MaskSource, SampledBatch, Sampler, ScheduledBatch
from ..sampling.logprobs import Scores
from . import drafter, programs
from .adapter_stacks import load_adapter, pack_adapter
from .buckets import Bucket, Dispatch, Dispatcher, Mode
from .compiling import BY_SHARD
from .input_batch import pack_step
from .placement import own_settings
from .programs import AllStates, LastStates
from .request_state import blank_admissions, pack_admissions
from .residency import Residency
from .rule_tables import NO_RULES, pack_masks, pack_rules
from .spec import ProgramSpec

type Batches = Sequence[ScheduledBatch]


@dataclasses.dataclass(frozen=True)
class LaunchedStep:
    """Results on their way to the host. Each is None where the step wasn't asked for it."""

    num_attn_tokens: int
    num_input_tokens: int
    num_replicas: int
    tokens: jax.Array | None
    scores: Scores | None
    prompt_scores: Scores | None
    hidden_states: dict[int, jax.Array]

    def result(self) -> list[SampledBatch]:
        return list(map(self._result_of, range(self.num_replicas)))

    def _result_of(self, replica: int) -> SampledBatch:
        def own(array: jax.Array) -> np.ndarray:
            whole = np.asarray(array)
            length = len(whole) // self.num_replicas
            return whole[replica * length : (replica + 1) * length]

        scores, prompt_scores = (one and HostScores(*map(own, one)) for one in (self.scores, self.prompt_scores))
        token_ids = [] if self.tokens is None else own(self.tokens).tolist()
        return SampledBatch(token_ids, scores, prompt_scores, {at: own(one) for at, one in self.hidden_states.items()})


class ModelRunner(Residency):
    @property
    def limits(self) -> Limits:
        return self.plan.limits

    @property
    def dispatcher(self) -> Dispatcher:
        return self.plan.dispatcher

    @property
    def num_programs(self) -> int:
        return sum(key[0] in (programs.run_model, programs.run_tapped_model) for key in self._programs)

    @own_settings()
    def execute(self, batches: Batches, masks: MaskSource | None = None) -> LaunchedStep:
        if any(batch.admissions for batch in batches):
            self._admit([batch.admissions for batch in batches])
        drafts, download = None, self.placement.download
        if self.limits.num_drafts and any(batch.num_decode_rows for batch in batches):
            decoding = list(map(drafter.decode_rows, batches))
            drafts = self._propose(self.dispatcher.dispatch_together(decoding).bucket, decoding)
            drafts = None if masks is None else download(drafts)
        dispatch = self.dispatcher.dispatch_together(batches)
        last, states = self._run_model(dispatch, batches)
        tokens = scores = prompt_scores = None
        if num_rows := max(batch.num_sampled_rows for batch in batches):
            allowed = None
            if masks is not None:
                allowed = masks([None] * len(batches) if drafts is None else np.split(np.asarray(drafts), len(batches)))
            tokens, scores = self._sample(
                last,
                self.dispatcher.sampler_rows_for(num_rows),
                max(batch.sampler for batch in batches),
                any(batch.is_adjusted for batch in batches),
                any(batch.wants_logprobs for batch in batches),
                allowed,
            )
        hidden_states = {}
        if states is not None:
            hidden_states = {
                at: download((states.tapped or {}).get(at, states.hidden)) for at in _hidden_layers(batches)
            }
            if any(batch.wants_prompt_logprobs for batch in batches):
                prompt_scores = self._score_prompts(dispatch.bucket, states)
        counts = dispatch.bucket.num_attn_tokens, dispatch.bucket.num_input_tokens, len(batches)
        return LaunchedStep(*counts, tokens, scores, prompt_scores, hidden_states)

    def dummy_run(self, bucket: Bucket) -> LastStates:
        """Runs a bucket's programs on padding alone, which changes nothing, so requests may be under way."""
        batches = [IDLE] * self.limits.num_replicas
        if self.limits.num_drafts and bucket.kind == "decode":
            self.placement.download(self._propose(bucket, batches))
        last, states = self._run_model(self.dispatcher.dispatch_dummy(bucket), batches)
        if states is not None:
            self._score_prompts(bucket, states)
            self.placement.download(states.hidden)
        return jax.block_until_ready(last)

    @own_settings()
    def warmup(self, progress: bool) -> None:
        samplers = list(itertools.product(self.dispatcher.sampler_rows, Sampler, (False, True)))
        total, replicas = len(self.dispatcher.buckets) + len(samplers), self.limits.num_replicas
        with tqdm(desc="Compiling", total=total, unit=" programs", disable=not progress) as bar:
            self._admit_tokens([None] * replicas)
            self._admit_rules([None] * replicas)
            if self.limits.num_adapter_slots:
                blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.plan.adapter_shapes)
                self._load_adapter([blank] * self.plan.shards.local.config.num_shards, {})
            for bucket in self.dispatcher.buckets:
                last = self.dummy_run(bucket)
                bar.update()
            for rows, sampler, is_adjusted in samplers:
                jax.block_until_ready(self._sample(last, rows, sampler, is_adjusted, wants_logprobs=True))
                bar.update()

    def use_spec(self, spec: ProgramSpec) -> None:
        """Compiles later steps another way, on the same weights and cache."""
        self.plan, self._programs = dataclasses.replace(self.plan, spec=spec), {}

    def _admit(self, by_replica: Sequence[Sequence[Admission]]) -> None:
        for uploads in itertools.zip_longest(*(pack_admissions(own, self.limits) for own in by_replica)):
            self._admit_tokens(uploads)
        for ruled in itertools.zip_longest(*([one for one in own if one.rules is not None] for own in by_replica)):
            self._admit_rules(ruled)
        for replica, own in enumerate(by_replica):
            for one in own:
                if (adapter := one.new_adapter) is not None:
                    shards = pack_adapter(adapter, self.plan.shards, self.plan.adapted_pieces)  # type: ignore[arg-type]
                    self._load_adapter(shards, {replica: one.adapter_slot})

    def _admit_tokens(self, uploads: Sequence[np.ndarray | None]) -> None:
        upload = self.placement.upload([blank_admissions(self.limits) if one is None else one for one in uploads])
        cache, state = self._take_buffers()
        self._buffers = cache, self._program(programs.admit_requests)(state, upload)

    def _admit_rules(self, admissions: Sequence[Admission | None]) -> None:
        def pack(one: Admission | None) -> Any:
            slot, rules = (self.limits.max_num_seqs, None) if one is None else (one.slot, one.rules)
            return np.array([slot], np.int32), pack_rules(rules or NO_RULES, self.plan.config.vocab_size)

        upload = self.placement.upload(list(map(pack, admissions)))
        self._rules = self._program(programs.admit_rules)(self._rule_tables(), *upload)

    def _load_adapter(self, shards: Sequence[Any], slots: Mapping[int, int]) -> None:
        """`slots` is by replica."""
        chosen = [slots.get(replica, self.limits.num_adapter_slots) for replica in range(self.limits.num_replicas)]
        uploads = (
            self.placement.upload(list(np.array(chosen, np.int32)[:, None])),
            self.placement.upload(shards, BY_SHARD),
        )
        cache, state = self._take_buffers()
        self._buffers = self._program(load_adapter)(cache, *uploads)[0], state

    def _propose(self, bucket: Bucket, batches: Batches) -> jax.Array:
        upload = self.placement.upload([pack_step(batch, bucket, self.limits) for batch in batches])
        cache, state, drafts = self._program(drafter.propose, bucket)(
            self._draft_weights, *self._take_buffers(), upload
        )
        self._buffers = cache, state
        return drafts

    def _run_model(self, dispatch: Dispatch, batches: Batches) -> tuple[LastStates, AllStates | None]:
        bucket = dispatch.bucket
        taps: tuple[int, ...] = ()
        upload = self.placement.upload([pack_step(batch, bucket, self.limits) for batch in batches])
        if bucket.kind == "mixed":
            # Every mixed program hands over the final states.
            taps = tuple(layer for layer in _hidden_layers(batches) if layer < len(self.plan.config.layers))
            if self.plan.spec.draft_model is not None:
                follow = self._program(drafter.follow_prefill, bucket)
                self._buffers = follow(self._draft_weights, *self._take_buffers(), upload)
        if dispatch.mode is Mode.EAGER:
            run: Callable[..., Any] = functools.partial(programs.run_tapped_model, self.plan.spec, bucket, taps)
        elif taps:
            run = self._program(programs.run_tapped_model, bucket, taps)
        else:
            run = self._program(programs.run_model, bucket)
        cache, state, last, states = run(self.weights.leaves, *self._take_buffers(), upload)
        self._buffers = cache, state
        return last, states

    def _sample(
        self,
        last: LastStates,
        rows: int,
        sampler: Sampler,
        is_adjusted: bool,
        wants_logprobs: bool,
        masks: Sequence[Mapping[int, bytes]] | None = None,  # by replica; None: no row has a grammar
    ) -> tuple[jax.Array, Scores | None]:
        function: Callable[..., Any] = programs.sample_tokens
        adjusting: tuple[Any, ...] = ()
        if is_adjusted or masks is not None:
            function, adjusting = programs.sample_adjusted_tokens, (self._rule_tables(), self._masks(rows, masks))
        cache, state = self._take_buffers()
        state, tokens, logits = self._program(function, rows, sampler)(self.weights.leaves, state, last, *adjusting)
        self._buffers, download = (cache, state), self.placement.download
        scores = self._program(programs.score_tokens, rows)(logits, tokens) if wants_logprobs else None
        return download(tokens), scores and Scores(*map(download, scores))

    def _masks(self, rows: int, masks: Sequence[Mapping[int, bytes]] | None) -> jax.Array:
        """Grammars share the adjusting samplers, so that they add no programs. Other steps upload no mask."""
        if masks is None:
            if rows not in self._free_masks:
                self._free_masks[rows] = self._masks(rows, [{}] * self.limits.num_replicas)
            return self._free_masks[rows]
        size = rows * self.limits.decode_query_len, self.plan.config.vocab_size
        upload = self.placement.upload([pack_masks(own, *size) for own in masks])
        return upload if isinstance(upload, jax.Array) else jax.device_put(upload, self.device)

    def _score_prompts(self, bucket: Bucket, states: AllStates) -> Scores:
        scores = self._program(programs.score_prompts, bucket)(self.weights.leaves, states._replace(tapped=None))
        return Scores(*map(self.placement.download, scores))


def _hidden_layers(batches: Batches) -> list[int]:
    return sorted({layer for batch in batches for layer in batch.hidden_layers})
