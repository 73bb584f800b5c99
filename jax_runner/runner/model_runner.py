"""Launches an engine's steps. A step takes a batch for every replica, and runs the same programs on all of them."""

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
from .forward import run_model
from .launched_step import LaunchedStep, Rows
from .lora.heads import BASE_PASS, HeadPass, HeadPasses, join_passes, keep_rows
from .lora.stacks import load_adapter
from .lora.trained import TrainedAdapter
from .memory.device_state import Buffers, DeviceState
from .model_states.interface import EncoderBucket
from .plan import RunnerPlan
from .programs import all_programs, covering_programs, model_program, pooler_programs, prompt_logprobs_program
from .spec_decode.proposer import ProposerCall
from .step.adapters import head_arguments
from .step.admission import admit_requests, blank_admissions, pack_admissions
from .step.buckets import Bucket, Dispatch, Dispatcher
from .step.input_batch import pack_step
from .step.model_outputs import AllHiddenStates, LastHiddenStates
from .step.pooling import pack_pooling, pool_rows
from .step.processor_tables import admit_rules, admit_token_counts, pack_masks, pack_rules
from .step.program import Program, ProgramKey
from .step.sampler import prompt_logprobs, sample_tokens, sample_with_processors, sampler_keys_for, token_logprobs
from .step.spec import ProgramSpec, Weights
from .step.state_snapshots import load_snapshot, pack_copy, save_snapshot

type Batches = Sequence[ScheduledBatch]  # by replica
type Copies = Iterable[Sequence[StateCopy | None]]  # by launch and by replica
type GrammarMasks = Sequence[Mapping[int, bytes]]  # by replica and by sample


class ModelRunner:
    """The device side of an engine. `execute` is one step, and the private methods follow in the order it uses them."""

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
        """Launches one step. It doesn't wait for the device, unless a grammar's mask depends on a token."""
        # The programs are chosen first, so that those which aren't ready compile side by side. Unless the step `waits`
        # for its own, as an offline call does, a larger program that is ready stands in meanwhile.
        waits = any(batch.waits_for_programs for batch in batches)
        smallest = self.dispatcher.dispatch_together(batches)
        bucket = self._choose_bucket(smallest.bucket, batches, waits)
        sampler = self._choose_sampler(batches, has_masks=masks is not None, waits=waits)
        proposals = [] if self.plan.proposer is None else self.plan.proposer.calls(batches, smallest.bucket)
        proposer_calls = [self.programs.choose(options, lambda call: [call.key], waits) for options in proposals]

        # New requests enter their slots, and drafts are appended to the histories.
        if any(batch.admissions for batch in batches):
            self._admit([batch.admissions for batch in batches], waits)
        if self.limits.num_snapshots:
            self._copy_states(
                saves=itertools.zip_longest(*(batch.snapshot_saves for batch in batches)),
                loads=itertools.zip_longest(*(batch.snapshot_loads for batch in batches)),
            )
        drafts = self._propose(proposer_calls, download=masks is not None)

        # `last` has the hidden states to sample from, and `states` those of every token, if the step has a prompt.
        routed_experts, last, states = self._run_model(smallest._replace(bucket=bucket), batches)

        # While the model runs, the host makes the grammars' masks and queues the programs that read its states.
        tokens = None
        logprobs = None
        if sampler is not None:
            grammar_masks = None
            if masks is not None:
                by_replica = [None] * len(batches) if drafts is None else np.split(np.asarray(drafts), len(batches))
                grammar_masks = masks(by_replica)
            tokens, logprobs = self._sample_by_head(last, sampler, grammar_masks, batches)

        pooled = None
        if num_rows := max(len(batch.pooling) for batch in batches):
            poolers = (key for key in pooler_programs(self.plan) if key.static[0] >= num_rows)
            pooled = self._pool(last, self.programs.choose(poolers, lambda key: [key], waits), batches)

        hidden_states = {}
        logprobs_of_prompts = None
        if states is not None:
            for layer in _hidden_layers(batches):
                hidden_states[layer] = self.placement.download((states.tapped or {}).get(layer, states.hidden))
            if any(batch.wants_prompt_logprobs for batch in batches):
                logprobs_of_prompts = self._prompt_logprobs(bucket, states, batches)
        wanted_experts = None
        if routed_experts is not None and any(batch.wants_routed_experts for batch in batches):
            wanted_experts = self.placement.download(routed_experts)
        return LaunchedStep(
            num_attn_tokens=bucket.num_attn_tokens,
            num_input_tokens=bucket.num_input_tokens,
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
        """Runs only the sampler of a step with these rows and settings, so that it can be timed."""
        rows = self.dispatcher.sampler_rows_for(rows)
        return self._sample(last, sampler_keys_for(self.plan.spec, rows, sampler, has_processors)[0], wants_logprobs)

    def dummy_run(self, bucket: Bucket) -> LastHiddenStates:
        """Runs a bucket's programs on padding alone, which changes nothing, so requests may be under way."""
        if self.plan.proposer is not None:
            self._propose(self.plan.proposer.dummy_calls(bucket), download=True)
        idle = [IDLE] * self.limits.num_replicas
        routed_experts, last, states = self._run_model(self.dispatcher.dispatch_dummy(bucket), idle)
        if routed_experts is not None:
            self.placement.download(routed_experts)  # on several hosts, a download is a program too
        if states is not None:
            if self.plan.config.generates:
                self._prompt_logprobs(bucket, states, idle)
            self.placement.download(states.hidden)
        return jax.block_until_ready(last)

    @engine_jax_config()
    def warmup(self, progress: bool) -> None:
        """Compiles every program, and runs each on padding as a step would, so that its first real use is no slower."""
        keys = all_programs(self.plan)
        self.programs.get_all(keys, progress)
        num_replicas = self.limits.num_replicas
        nobody = [None] * num_replicas
        # The first key is a model's, which sets `last`. A program that isn't named here runs along with one that is.
        for key in keys:
            if key.program is run_model:
                last = self.dummy_run(*key.static)
            elif key.program in (sample_tokens, sample_with_processors):
                self._sample(last, key, wants_logprobs=True)
            elif key.program is pool_rows:
                self._pool(last, key, [IDLE] * num_replicas)
            elif key.program is keep_rows:
                self._keep_rows(last, np.zeros((num_replicas, self.limits.max_num_seqs), bool))
            elif key.program is admit_requests:
                self._admit_requests(nobody, has_processors=self.plan.config.generates)
            elif key.program is admit_rules:
                self._admit_rules(nobody)
            elif key.program is load_adapter:
                self._load_adapter(None, replica=0, lora_index=self.limits.max_loras)
            elif key.program is save_snapshot:
                self._copy_states(saves=[nobody], loads=[nobody])
            elif key in self.plan.encoder_buckets:
                self._encode([[]] * num_replicas, self.plan.encoder_buckets[key])
            jax.block_until_ready(self.device_state.buffers)
            interrupts.deliver()

    def prepare_to_serve(self, progress: bool) -> None:
        """Returns once any batch can run without compiling. The other programs follow in the background."""
        device_state = self.device_state
        with device_state.lock, interrupts.held(), engine_jax_config():
            device_state.check_open()
            if device_state.is_intact and self.plan.config.generates:  # the covering sampler takes these tables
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

    def _choose_bucket(self, smallest: Bucket, batches: Batches, waits: bool) -> Bucket:
        """Returns the smallest bucket that fits, or a larger one that is ready while that one compiles."""
        scores_prompts = smallest.kind == "mixed" and any(batch.wants_prompt_logprobs for batch in batches)

        def programs_of(bucket: Bucket) -> list[ProgramKey]:
            model = model_program(bucket, self._taps(batches))
            return [model, prompt_logprobs_program(bucket)] if scores_prompts else [model]

        return self.programs.choose(self.dispatcher.buckets_from(smallest), programs_of, waits)

    def _taps(self, batches: Batches) -> tuple[int, ...]:
        """Returns the inner layers whose inputs are wanted. Every mixed step returns the final states anyway."""
        return tuple(layer for layer in _hidden_layers(batches) if layer < len(self.plan.config.layers))

    def _choose_sampler(self, batches: Batches, has_masks: bool, waits: bool) -> ProgramKey | None:
        """Returns the cheapest sampler that can take the step, or None if no row gets a token."""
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

    def _admit(self, by_replica: Sequence[Sequence[Admission]], waits: bool) -> None:
        """Sends the device the new requests' tokens and settings, token rules, adapters and inputs to encode."""
        has_processors = any(one.processors is not None for own in by_replica for one in own)
        packed = (pack_admissions(own, self.limits, self.plan.slot_fields) for own in by_replica)
        for uploads in itertools.zip_longest(*packed):
            self._admit_requests(uploads, has_processors)
        with_rules = ([one for one in own if one.rules is not NO_RULES] for own in by_replica)
        for admissions in itertools.zip_longest(*with_rules):
            self._admit_rules(admissions)
        for replica, own in enumerate(by_replica):
            for admission in own:
                self._head_passes.admit(replica, admission)
                if admission.adapter_to_load is not None:
                    self._load_adapter(cast(Adapter, admission.adapter_to_load), replica, admission.lora_index)
        to_encode = [list(filter(self.plan.model_state.needs_encoding, own)) for own in by_replica]
        if num_reqs := max(map(len, to_encode)):
            buckets = (bucket for bucket in self.plan.encoder_buckets.values() if bucket.num_reqs >= num_reqs)
            self._encode(to_encode, self.programs.choose(buckets, lambda bucket: [bucket.key], waits))

    def _admit_requests(self, uploads: Sequence[np.ndarray | None], has_processors: bool) -> None:
        upload = self.placement.upload(
            [blank_admissions(self.limits, self.plan.slot_fields) if one is None else one for one in uploads]
        )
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

    def _encode(self, by_replica: Sequence[Sequence[Admission]], bucket: EncoderBucket) -> None:
        upload = self.placement.upload(list(map(bucket.pack, by_replica)))
        program = self._program(bucket.key.program, *bucket.key.static)
        cache, state = self.device_state.take_buffers()
        self.device_state.buffers = Buffers(program(self.device_state.weights.leaves, cache, upload), state)

    def _copy_states(self, saves: Copies, loads: Copies) -> None:
        """Saves slots' recurrent state to snapshots, and then loads snapshots into the slots of new requests."""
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
        """Runs the proposer. With `download`, it returns the drafts on their way to the host, if any were made."""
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
        """Uploads the requests' slots, token counts and new pages, and launches `run_model` of forward.py."""
        bucket = dispatch.bucket
        upload = self.placement.upload([pack_step(batch, bucket, self.limits) for batch in batches])
        key = model_program(bucket, self._taps(batches))
        program = self._program(run_model, *key.static)
        device_state = self.device_state
        cache, state = device_state.take_buffers()
        weights = device_state.weights.leaves
        tables = [device_state.lora_tables.for_look_ups(weights)] if self.limits.max_loras else []
        cache, state, routed_experts, last, states = program(weights, cache, state, upload, device_state.lora, *tables)
        device_state.buffers = Buffers(cache, state)
        return routed_experts, last, states

    def _sample_by_head(
        self, last: LastHiddenStates, key: ProgramKey, masks: GrammarMasks | None, batches: Batches
    ) -> tuple[Rows, LogprobsTensors | None]:
        """Runs the sampler once for each output head among the rows. Only an adapter can bring a second head."""
        wants_logprobs = any(batch.wants_logprobs for batch in batches)
        passes = self._head_passes.of([batch.slots[: batch.num_sampled_rows] for batch in batches])
        if len(passes) == 1:
            return self._sample(last, key, wants_logprobs, masks, passes[0])
        by_row = self._head_passes.lora_indices(batches)
        results = [
            self._sample(self._keep_rows(last, one.takes(by_row)), key, wants_logprobs, masks, one) for one in passes
        ]
        rows, _ = key.static
        return join_passes(passes, results, by_row[:, :rows].repeat(self.limits.decode_query_len))

    def _sample(
        self,
        last: LastHiddenStates,
        key: ProgramKey,
        wants_logprobs: bool,
        masks: GrammarMasks | None = None,  # None: no row has a grammar
        head: HeadPass = BASE_PASS,
    ) -> tuple[jax.Array, LogprobsTensors | None]:
        """Launches a sampler, and starts to download its tokens and any logprobs."""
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

    def _head_weights(self, head: HeadPass) -> Weights:
        return self.device_state.lora_tables.with_head(self.device_state.weights.leaves, head.lora_index)

    def _keep_rows(self, last: LastHiddenStates, is_kept: np.ndarray) -> LastHiddenStates:
        upload = self.placement.upload(list(is_kept.astype(np.int32)))
        return last._replace(slots=self._program(keep_rows)(last.slots, upload))

    def _upload_masks(self, rows: int, masks: GrammarMasks | None) -> jax.Array:
        """Returns the masks on the device. Those of steps without grammars allow all tokens, and are uploaded once."""
        if masks is None:
            allow_all_masks = self.device_state.allow_all_masks
            if rows not in allow_all_masks:
                allow_all_masks[rows] = self._upload_masks(rows, [{}] * self.limits.num_replicas)
            return allow_all_masks[rows]
        num_samples = rows * self.limits.decode_query_len
        upload = self.placement.upload([pack_masks(own, num_samples, self.plan.config.vocab_size) for own in masks])
        return upload if isinstance(upload, jax.Array) else jax.device_put(upload, self.placement.device)

    def _pool(self, last: LastHiddenStates, key: ProgramKey, batches: Batches) -> Rows:
        [rows] = key.static
        upload = self.placement.upload([pack_pooling(batch.pooling, rows) for batch in batches])
        program = self._program(pool_rows, rows)
        lora = head_arguments(self.device_state.lora)
        passes = self._head_passes.of([batch.slots[: len(batch.pooling)] for batch in batches])
        results = [self.placement.download(program(self._head_weights(one), last, upload, *lora)) for one in passes]
        if len(passes) == 1:
            return results[0]
        return join_passes(passes, results, self._head_passes.lora_indices(batches)[:, :rows].ravel())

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
        """Returns a compiled program, and waits for it if need be. Every launch gets its program here."""
        return self.programs.get(ProgramKey(program, static))


def _hidden_layers(batches: Batches) -> list[int]:
    return sorted({layer for batch in batches for layer in batch.hidden_layers})
