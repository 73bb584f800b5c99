"""Puts a model, a runner and an engine together."""

import dataclasses
import hashlib
import logging

import jax

from .adapter_library import AdapterLibrary
from .attention import AttentionConfig, select_backend
from .engine.core import EngineCore
from .engine.intake import Intake
from .engine.lockstep import Lockstep
from .engine.replicas import Replicas
from .engine.scheduler import Scheduler
from .models.shards import Shards
from .runner import peers
from .runner.compile_cache import persistent_cache
from .runner.device import open_device
from .runner.memory import claim_share, fit_to_memory
from .runner.model_runner import ModelRunner
from .runner.options import DEFAULT_UTILIZATION, RunnerOptions
from .runner.placement import Placement, own_settings
from .runner.plan import Plan, sketch_plan
from .runner.weight_store import WeightStore
from .sources import ModelSource

logger = logging.getLogger("jax_runner")


def start_device(options: RunnerOptions) -> jax.Device:
    share = options.gpu_memory_utilization or DEFAULT_UTILIZATION
    if options.has_cache_size:  # what the engine needs is known only once JAX runs, so the share is just a limit
        return open_device(max(share, DEFAULT_UTILIZATION), preallocate=False)
    return open_device(share)


@own_settings()
def start_runner(
    source: ModelSource, draft: ModelSource | None, options: RunnerOptions, placement: Placement
) -> ModelRunner:
    def load(source: ModelSource, shards: Shards) -> WeightStore:
        layout = placement.layout(shards)
        return WeightStore(source.load(layout), layout, is_shared=source.is_in_memory)

    def choose_backend(layer: AttentionConfig) -> AttentionConfig:
        query_lens = {1 + options.speculation.num_drafts}
        if draft is not None:
            query_lens.add(2)  # a draft model's turns
        return select_backend(layer, options.attention_backend, placement.device, decode_query_lens=query_lens)

    claim_share(options, placement)
    with persistent_cache():
        sketch = sketch_plan(
            source.shapes,
            options,
            choose_backend,
            placement.device.platform,
            family=source.family,
            draft_shapes=None if draft is None else draft.shapes,
            mesh=placement.mesh,
        )
    sketch = dataclasses.replace(sketch, is_loaded=source.is_loaded(placement.layout(sketch.shards)))
    plan = fit_to_memory(sketch, options, placement)
    with persistent_cache():
        draft_weights = None if draft is None or plan.draft_shards is None else load(draft, plan.draft_shards)
        return ModelRunner(plan, load(source, plan.shards), draft_weights, placement)


def start_core(runner: ModelRunner, prefix_caching: bool, overlap: bool) -> EngineCore:
    limits, threshold = runner.limits, runner.plan.config.long_threshold
    if prefix_caching and limits.is_recurrent:
        logger.warning("prefix caching is off, because this model's recurrent state is not kept by prefix")
    schedulers = [
        Scheduler(limits, prefix_caching, threshold, runner.dispatcher.tokens_to_take)
        for _ in range(limits.num_replicas)
    ]
    lockstep = Lockstep(peers.exchange) if runner.placement.has_peers else None
    return EngineCore(
        runner, Replicas(schedulers, limits, prefix_caching), overlap, jax.profiler.TraceAnnotation, lockstep
    )


def start_intake(source: ModelSource, plan: Plan, options: RunnerOptions, seed: int) -> Intake:
    family = source.family if options.enable_lora else None
    return Intake(
        tokenizer=source.tokenizer,
        vocab_size=plan.config.vocab_size,
        eos_ids=source.eos_ids,
        max_model_len=plan.limits.max_model_len,
        max_logprobs=plan.limits.max_logprobs,
        seed=seed,
        length_note=", which is all that the KV cache can hold" if plan.is_shortened else "",
        read_adapter=None if family is None else AdapterLibrary(plan, family, options.max_lora_rank),
    )


def check_peers(source: ModelSource, draft: ModelSource | None, options: RunnerOptions, *others: object) -> None:
    models = [(one.shapes.config, one.fingerprint(), sorted(one.eos_ids)) for one in (source, draft) if one is not None]
    # A draft model's path may differ by host.
    text = repr((models, options.speculation[:2], dataclasses.replace(options, speculative_config=None), others))
    if len(set(peers.exchange(hashlib.sha256(text.encode()).hexdigest()))) > 1:
        raise ValueError("the processes were given different models or arguments; every one must build the same LLM")
