"""Launches an engine's steps. Each takes a batch for every replica, and runs the same programs on all."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from ..engine.records import IDLE, NO_RULES, Admission, Limits, MaskSource, SamplerKind, ScheduledBatch, StateCopy
from ..models.lora.reading import Adapter
from ..sampling.logprobs import LogprobsTensors
from ..utils import interrupts
from .compiled_programs import CompiledPrograms, programs_for
from .distributed.partitions import BY_SHARD
from .distributed.placement import Placement, engine_jax_config
from .launched_step import LaunchedStep, Rows
from .lora.heads import BASE_PASS, HeadPass, HeadPasses, join_passes, keep_rows
from .lora.stacks import load_adapter
from .lora.trained import TrainedAdapter
from .memory.device_state import Buffers, DeviceState
from .plan import RunnerPlan
from .programs import all_programs, covering_programs, pooler_rows
from .spec_decode.proposer import ProposerCall
from .step.adapters import head_arguments
from .step.admission import admit_requests, blank_admissions, pack_admissions
from .step.buckets import Bucket, Dispatch, Dispatcher
from .step.encoder import run_encoder
from .step.forward import AllHiddenStates, LastHiddenStates, run_model
from .step.input_batch import pack_step
from .step.pooling import pack_pooling, pool_rows
from .step.processor_tables import admit_rules, admit_token_counts, pack_masks, pack_rules
from .step.program import Program, ProgramKey
from .step.sampler import prompt_logprobs, sample_tokens, sample_with_processors, sampler_keys_for, token_logprobs
from .step.spec import ProgramSpec, Weights
from .step.state_snapshots import load_snapshot, pack_copy, save_snapshot

type Batches = Sequence[ScheduledBatch]
type Copies = Iterable[Sequence[StateCopy | None]]  # by launch and by replica


class ModelRunner:
    def __init__(
        self, plan: RunnerPlan, device_state: DeviceState, placement: Placement, programs: CompiledPrograms
    ) -> None:
        self.plan = plan
        self.device_state = device_state
        self.placement = placement
        self.programs = programs
        self._head_passes = HeadPasses(plan.limits, device_state.lora_tables)

    @property
    def limits(self) -> Limits:
        return self.plan.limits

    @property
    def dispatcher(self) -> Dispatcher:
        return self.plan.dispatcher

    @property
    def num_programs(self) -> int:
        return sum(key.program is run_model for key in self.programs.ready)

    @engine_jax_config()
    def execute(self, batches: Batches, masks: MaskSource | None = None) -> LaunchedStep:
        # All programs are chosen first, so that those which aren't ready compile side by side.
        waits = any(batch.waits_for_programs for batch in batches)
        own = self.dispatcher.dispatch_together(batches)
        dispatch = own._replace(bucket=self._choose_bucket(own, batches, waits))
        sampler = self._choose_sampler(batches, has_masks=masks is not None, waits=waits)
        proposals = [] if self.plan.proposer is None else self.plan.proposer.calls(batches, own.bucket)
        calls = [self.programs.choose(options, lambda call: [call.key], waits) for options in proposals]

        if any(batch.admissions for batch in batches):
            self._admit([batch.admissions for batch in batches], waits)
        if self.limits.num_snapshots:
            self._copy_states(
                saves=itertools.zip_longest(*(batch.snapshot_saves for batch in batches)),
                loads=itertools.zip_longest(*(batch.snapshot_loads for batch in batches)),
            )
        drafts = self._propose(calls, download=masks is not None)
        routed_experts, last, states = self._run_model(dispatch, batches)

        tokens = None
        logprobs = None
        if sampler is not None:
            grammar_masks = None
            if masks is not None:  # the only place where a step waits for the device
                by_replica = [None] * len(batches) if drafts is None else np.split(np.asarray(drafts), len(batches))
                grammar_masks = masks(by_replica)
            wants_logprobs = any(batch.wants_logprobs for batch in batches)
            tokens, logprobs = self._sample_by_head(last, sampler, wants_logprobs, grammar_masks, batches)

        pooled = None
        if num_rows := max(len(batch.pooling) for batch in batches):
            pooled = self._pool(last, self._choose_size(pool_rows, pooler_rows(self.plan), num_rows, waits), batches)

        hidden_states = {}
        logprobs_of_prompts = None
        if states is not None:
            for layer in _hidden_layers(batches):
                hidden_states[layer] = self.placement.download((states.tapped or {}).get(layer, states.hidden))
            if any(batch.wants_prompt_logprobs for batch in batches):
                logprobs_of_prompts = self._prompt_logprobs(dispatch.bucket, states, batches)
        wanted_experts = None
        if routed_experts is not None and any(batch.wants_routed_experts for batch in batches):
            wanted_experts = self.placement.download(routed_experts)
        return LaunchedStep(
            num_attn_tokens=dispatch.bucket.num_attn_tokens,
            num_input_tokens=dispatch.bucket.num_input_tokens,
            num_replicas=len(batches),
            tokens=tokens,
            logprobs=logprobs,
            prompt_logprobs=logprobs_of_prompts,
            hidden_states=hidden_states,
            routed_experts=wanted_experts,
            pooled=pooled,
        )

    def sample(
        self, last: LastHiddenStates, rows: int, sampler: SamplerKind, has_processors: bool, wants_logprobs: bool
    ) -> tuple[jax.Array, LogprobsTensors | None]:
        """Runs the sampler alone that such a step would run."""
        rows = self.dispatcher.sampler_rows_for(rows)
        return self._sample(last, sampler_keys_for(self.plan.spec, rows, sampler, has_processors)[0], wants_logprobs)

    def dummy_run(self, bucket: Bucket) -> LastHiddenStates:
        """Runs a bucket's programs on padding alone, which changes nothing, so requests may be under way."""
        if self.plan.proposer is not None:
            for call in self.plan.proposer.dummy_calls(bucket):
                self._propose([call], download=True)
        idle = [IDLE] * self.limits.num_replicas
        routed_experts, last, states = self._run_model(self.dispatcher.dispatch_dummy(bucket), idle)
        if routed_experts is not None:
            self.placement.download(routed_experts)  # on several hosts, that is a program
        if states is not None:
            if self.plan.config.generates:
                self._prompt_logprobs(bucket, states, idle)
            self.placement.download(states.hidden)
        return jax.block_until_ready(last)

    @engine_jax_config()
    def warmup(self, progress: bool) -> None:
        """Compiles every program, and runs each once on padding, so that its first real step is like any other."""
        keys = all_programs(self.plan)
        self.programs.get_all(keys, progress)
        no_admissions = [None] * self.limits.num_replicas
        self._admit_requests(no_admissions, has_processors=self.plan.config.generates)
        for bucket in self.dispatcher.buckets:
            last = self.dummy_run(bucket)
            interrupts.deliver()
        for key in keys:
            if key.program in (sample_tokens, sample_with_processors):
                self._sample(last, key, wants_logprobs=True)
            elif key.program is pool_rows:
                self._pool(last, key.static[0], [IDLE] * self.limits.num_replicas)
            elif key.program is run_encoder:
                self._encode([[]] * self.limits.num_replicas, key.static[0])
            elif key.program is admit_rules:
                self._admit_rules(no_admissions)
            elif key.program is load_adapter:
                self._load_adapter(None, replica=0, lora_index=self.limits.max_loras)
            elif key.program is keep_rows:
                self._keep_rows(last, np.zeros((self.limits.num_replicas, self.limits.max_num_seqs), bool))
            elif key.program is save_snapshot:
                self._copy_states(saves=[no_admissions], loads=[no_admissions])
            jax.block_until_ready(self.device_state.buffers)
            interrupts.deliver()

    def prepare_to_serve(self, progress: bool) -> None:
        """Returns once any batch can run without compiling. The other programs follow in the background."""
        device_state = self.device_state
        with device_state.lock, interrupts.held(), engine_jax_config():
            device_state.check_open()
            if device_state.is_intact and self.plan.config.generates:  # the covering sampler takes them
                device_state.processor_tables = device_state.take_processor_tables()
        self.programs.get_all(covering_programs(self.plan), progress)
        self.programs.start(all_programs(self.plan))

    def stop_compiling(self) -> None:
        self.programs.stop()

    def close(self) -> None:
        self.programs.stop()
        self.device_state.close()

    def use_spec(self, spec: ProgramSpec) -> None:
        """Compiles later steps another way, on the same weights and cache."""
        self.plan = dataclasses.replace(self.plan, spec=spec)
        self.programs.stop()
        self.programs = programs_for(self.plan, self.placement)

    def _choose_bucket(self, own: Dispatch, batches: Batches, waits: bool) -> Bucket:
        scores_prompts = own.bucket.kind == "mixed" and any(batch.wants_prompt_logprobs for batch in batches)

        def programs_of(bucket: Bucket) -> list[ProgramKey]:
            scorer = [ProgramKey(prompt_logprobs, (bucket.num_scored_tokens,))] if scores_prompts else []
            return [self._model_key(bucket, batches), *scorer]

        return self.programs.choose(self.dispatcher.buckets_from(own.bucket), programs_of, waits)

    def _choose_sampler(self, batches: Batches, has_masks: bool, waits: bool) -> ProgramKey | None:
        """None if no row gets a token."""
        if not (num_rows := max(batch.num_sampled_rows for batch in batches)):
            return None
        kind = max(batch.sampler for batch in batches)
        # Grammars share the samplers that have logits processors, so that they add no programs.
        has_processors = has_masks or any(batch.has_processors for batch in batches)
        wants_logprobs = any(batch.wants_logprobs for batch in batches)
        sizes = (rows for rows in self.dispatcher.sampler_rows if rows >= num_rows)
        options = (key for rows in sizes for key in sampler_keys_for(self.plan.spec, rows, kind, has_processors))

        def programs_of(key: ProgramKey) -> list[ProgramKey]:
            return [key, ProgramKey(token_logprobs, key.static[:1])] if wants_logprobs else [key]

        return self.programs.choose(options, programs_of, waits)

    def _choose_size(self, program: Program, sizes: Sequence[int], least: int, waits: bool) -> int:
        options = (size for size in sizes if size >= least)
        return self.programs.choose(options, lambda size: [ProgramKey(program, (size,))], waits)

    def _model_key(self, bucket: Bucket, batches: Batches) -> ProgramKey:
        # The final hidden states need no tap: every mixed program hands them over.
        taps = tuple(layer for layer in _hidden_layers(batches) if layer < len(self.plan.config.layers))
        return ProgramKey(run_model, (bucket, taps) if taps else (bucket,))

    def _sample_by_head(
        self,
        last: LastHiddenStates,
        key: ProgramKey,
        wants_logprobs: bool,
        masks: Sequence[Mapping[int, bytes]] | None,
        batches: Batches,
    ) -> tuple[Rows, LogprobsTensors | None]:
        passes = self._head_passes.of([batch.slots[: batch.num_sampled_rows] for batch in batches])
        if len(passes) == 1:
            return self._sample(last, key, wants_logprobs, masks, passes[0])
        by_row = self._head_passes.lora_indices(batches)
        results = [
            self._sample(self._keep_rows(last, one.takes(by_row)), key, wants_logprobs, masks, one) for one in passes
        ]
        rows, _ = key.static
        return join_passes(passes, results, by_row[:, :rows].repeat(self.limits.decode_query_len))

    def _keep_rows(self, last: LastHiddenStates, is_kept: np.ndarray) -> LastHiddenStates:
        upload = self.placement.upload(list(is_kept.astype(np.int32)))
        return last._replace(slots=self._program(keep_rows)(last.slots, upload))

    def _head_weights(self, head: HeadPass) -> Weights:
        return self.device_state.lora_tables.with_head(self.device_state.weights.leaves, head.lora_index)

    def _sample(
        self,
        last: LastHiddenStates,
        key: ProgramKey,
        wants_logprobs: bool,
        masks: Sequence[Mapping[int, bytes]] | None = None,  # by replica; None: no row has a grammar
        head: HeadPass = BASE_PASS,
    ) -> tuple[jax.Array, LogprobsTensors | None]:
        rows, _ = key.static
        program = self._program(key.program, *key.static)
        device_state = self.device_state
        weights = self._head_weights(head)
        lora = head_arguments(device_state.lora)
        cache, state = device_state.take_buffers()
        if key.program is sample_with_processors:
            tables = device_state.take_processor_tables()
            state, tables, tokens, logits = program(
                weights, state, last, tables, self._upload_masks(rows, masks), *lora
            )
            device_state.processor_tables = tables
        else:
            state, tokens, logits = program(weights, state, last, *lora)
        device_state.buffers = Buffers(cache, state)
        logprobs = self._download(self._program(token_logprobs, rows)(logits, tokens)) if wants_logprobs else None
        return self.placement.download(tokens), logprobs

    def _admit(self, by_replica: Sequence[Sequence[Admission]], waits: bool) -> None:
        has_processors = any(one.processors is not None for own in by_replica for one in own)
        for uploads in itertools.zip_longest(*(pack_admissions(own, self.limits) for own in by_replica)):
            self._admit_requests(uploads, has_processors)
        with_rules = ([one for one in own if one.rules is not NO_RULES] for own in by_replica)
        for admissions in itertools.zip_longest(*with_rules):
            self._admit_rules(admissions)
        for replica, own in enumerate(by_replica):
            for admission in own:
                self._head_passes.admit(replica, admission)
                if admission.adapter_to_load is not None:
                    self._load_adapter(cast(Adapter, admission.adapter_to_load), replica, admission.lora_index)
        with_clips = [[one for one in own if one.audio_to_encode is not None] for own in by_replica]
        if num_clips := max(map(len, with_clips)):
            self._encode(with_clips, self._choose_size(run_encoder, self.dispatcher.encoder_clips, num_clips, waits))

    def _encode(self, by_replica: Sequence[Sequence[Admission]], num_clips: int) -> None:
        clips = self.placement.upload([self.plan.pack_clips(own, num_clips) for own in by_replica])
        cache, state = self.device_state.take_buffers()
        cache = self._program(run_encoder, num_clips)(self.device_state.weights.leaves, cache, clips)
        self.device_state.buffers = Buffers(cache, state)

    def _pool(self, last: LastHiddenStates, rows: int, batches: Batches) -> Rows:
        upload = self.placement.upload([pack_pooling(batch.pooling, rows) for batch in batches])
        program = self._program(pool_rows, rows)
        lora = head_arguments(self.device_state.lora)
        passes = self._head_passes.of([batch.slots[: len(batch.pooling)] for batch in batches])
        results = [self.placement.download(program(self._head_weights(one), last, upload, *lora)) for one in passes]
        if len(passes) == 1:
            return results[0]
        return join_passes(passes, results, self._head_passes.lora_indices(batches)[:, :rows].ravel())

    def _admit_requests(self, uploads: Sequence[np.ndarray | None], has_processors: bool) -> None:
        upload = self.placement.upload([blank_admissions(self.limits) if one is None else one for one in uploads])
        cache, state = self.device_state.take_buffers()
        self.device_state.buffers = Buffers(cache, self._program(admit_requests)(state, upload))
        if has_processors:
            tables = self.device_state.take_processor_tables()
            self.device_state.processor_tables = self._program(admit_token_counts)(tables, upload)

    def _admit_rules(self, admissions: Sequence[Admission | None]) -> None:
        def pack(admission: Admission | None) -> Any:
            slot = self.limits.max_num_seqs if admission is None else admission.slot
            rules = NO_RULES if admission is None else admission.rules
            return np.array([slot], np.int32), pack_rules(rules, self.plan.config.vocab_size)

        slot, rows = self.placement.upload(list(map(pack, admissions)))
        tables = self.device_state.take_processor_tables()
        self.device_state.processor_tables = self._program(admit_rules)(tables, slot, rows)

    def _load_adapter(self, adapter: Adapter | TrainedAdapter | None, replica: int, lora_index: int) -> None:
        indices = np.full((self.limits.num_replicas, 1), self.limits.max_loras, np.int32)
        indices[replica] = lora_index
        index = self.placement.upload(list(indices))
        if isinstance(adapter, TrainedAdapter):
            shards = adapter.stacks
        else:
            shards = self.placement.upload(self.plan.lora_layout.pack(adapter), BY_SHARD)
        self.device_state.lora = self._program(load_adapter)(self.device_state.lora, index, shards)
        tables = adapter.tables if isinstance(adapter, Adapter) else {}
        self.device_state.lora_tables.load(tables, replica, lora_index, self.device_state.weights.leaves)

    def _copy_states(self, saves: Copies, loads: Copies) -> None:
        device_state = self.device_state
        cache, state = device_state.take_buffers()
        states = cache.states
        for copies in saves:
            upload = self.placement.upload(list(map(pack_copy, copies)))
            device_state.snapshots = self._program(save_snapshot)(states, device_state.snapshots, upload)
        for copies in loads:
            upload = self.placement.upload(list(map(pack_copy, copies)))
            states = self._program(load_snapshot)(states, device_state.snapshots, upload)
        device_state.buffers = Buffers(cache._replace(states=states), state)

    def _propose(self, calls: Sequence[ProposerCall], download: bool) -> jax.Array | None:
        """The drafts on their way to the host, if they are wanted there and any were made."""
        downloaded = None
        for call in calls:
            upload = self.placement.upload(call.uploads)
            program = self._program(call.key.program, *call.key.static)
            cache, state, drafts = program(self.device_state.draft_weights, *self.device_state.take_buffers(), upload)
            self.device_state.buffers = Buffers(cache, state)
            if download and drafts is not None:
                downloaded = self.placement.download(drafts)
        return downloaded

    def _run_model(
        self, dispatch: Dispatch, batches: Batches
    ) -> tuple[jax.Array | None, LastHiddenStates, AllHiddenStates | None]:
        bucket = dispatch.bucket
        upload = self.placement.upload([pack_step(batch, bucket, self.limits) for batch in batches])
        program = self._program(run_model, *self._model_key(bucket, batches).static)
        device_state = self.device_state
        cache, state = device_state.take_buffers()
        weights = device_state.weights.leaves
        tables = [device_state.lora_tables.for_look_ups(weights)] if self.limits.max_loras else []
        cache, state, routed_experts, last, states = program(weights, cache, state, upload, device_state.lora, *tables)
        device_state.buffers = Buffers(cache, state)
        return routed_experts, last, states

    def _upload_masks(self, rows: int, masks: Sequence[Mapping[int, bytes]] | None) -> jax.Array:
        """A step without grammars uploads nothing, but for the first time."""
        if masks is None:
            allow_all_masks = self.device_state.allow_all_masks
            if rows not in allow_all_masks:
                allow_all_masks[rows] = self._upload_masks(rows, [{}] * self.limits.num_replicas)
            return allow_all_masks[rows]
        num_samples = rows * self.limits.decode_query_len
        upload = self.placement.upload([pack_masks(own, num_samples, self.plan.config.vocab_size) for own in masks])
        return upload if isinstance(upload, jax.Array) else jax.device_put(upload, self.placement.device)

    def _prompt_logprobs(self, bucket: Bucket, states: AllHiddenStates, batches: Batches) -> LogprobsTensors:
        program = self._program(prompt_logprobs, bucket.num_scored_tokens)
        arguments = states._replace(tapped=None), *head_arguments(self.device_state.lora)
        passes = self._head_passes.of([batch.slots[batch.num_decode_rows :] for batch in batches])
        results = [self._download(program(self._head_weights(one), *arguments)) for one in passes]
        if len(passes) == 1 or states.lora_indices is None:
            return results[0]
        # With drafts, only the device knows where a row's tokens lie.
        return join_passes(passes, results, self.placement.download(states.lora_indices))

    def _download(self, logprobs: LogprobsTensors) -> LogprobsTensors:
        return LogprobsTensors(*map(self.placement.download, logprobs))

    def _program(self, program: Program, *static: Any) -> Callable[..., Any]:
        return self.programs.get(ProgramKey(program, static))


def _hidden_layers(batches: Batches) -> list[int]:
    return sorted({layer for batch in batches for layer in batch.hidden_layers})
