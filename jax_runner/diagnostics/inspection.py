"""Compiles an engine's programs for an absent GPU, and says how it would fit."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from ..attention import AttentionConfig
from ..attention.selection import candidates, configure
from ..attention.tiles import GPUS
from ..models.checkpoint import Checkpoint
from ..models.overrides import apply_overrides
from ..models.registry import resolve_model
from ..models.weights import abstract_model
from ..runner import programs
from ..runner.buckets import Bucket
from ..runner.cache_groups import CacheGroups
from ..runner.device import has_cuda_plugin
from ..runner.memory import (
    USABLE_SHARE,
    block_bytes_of,
    blocks_given,
    fit_slots,
    fit_to_pool,
    state_bytes_of,
    total_bytes,
    working_bytes,
)
from ..runner.options import DEFAULT_UTILIZATION, RunnerOptions
from ..runner.plan import Plan, draft_plan
from .cards import CARDS
from .compiler_report import compile_noting_kernels, report_on


def inspect(gpu: str, arguments: dict[str, Any], wanted: Sequence[tuple[str, int]] | None) -> Iterator[dict[str, Any]]:
    """Yields a summary, and then a report for each bucket. `arguments` are `LLM`'s; with no `wanted`, all buckets."""
    if not has_cuda_plugin():
        raise ValueError("inspect needs JAX's CUDA plugin, but no GPU; install jax-runner[cuda12] or [cuda13]")
    model, revision = arguments.pop("model"), arguments.pop("revision", None)
    dtype, overrides = arguments.pop("dtype", "auto"), arguments.pop("hf_overrides", {})
    options = RunnerOptions(**arguments)
    raw_config = apply_overrides(Checkpoint(model, revision).config(), overrides)
    family, config = resolve_model(raw_config, dtype, on_gpu=True)
    draft = plan_for(gpu, abstract_model(config, family), options)
    buckets = draft.dispatcher.buckets if wanted is None else [_find_bucket(draft, *one) for one in wanted]
    work_space = working_bytes(draft, functools.partial(compile_noting_kernels, gpu))
    plan, fit = _fit(gpu, dataclasses.replace(draft, working_bytes=work_space), options)
    step_bytes, bandwidth = decode_step_bytes(plan.shapes), CARDS[gpu].bytes_per_second
    yield {
        "model": model,
        "gpu": gpu,
        "card": CARDS[gpu].name,
        "jax": jax.__version__,
        "dtype": config.dtype,
        "backend": plan.spec.groups.backend,
        **fit,
        "decode_floor_ms": 1e3 * step_bytes / bandwidth,
        "decode_floor_ms_per_1000_cached_tokens": 1e6 * block_bytes_of(plan) / plan.limits.page_size / bandwidth,
        "decode_floor_ms_per_request": 2e3 * state_bytes_of(plan) / plan.limits.max_num_seqs / bandwidth,
        "num_buckets": len(buckets),
    }
    for bucket in buckets:
        program, shapes = programs.jitted(programs.run_model, plan.spec, bucket), plan.model_arguments(bucket)
        yield {
            "kind": bucket.kind,
            "num_input_tokens": bucket.num_input_tokens,
            "num_attn_tokens": bucket.num_attn_tokens,
            "num_reqs": bucket.num_reqs,
            "backend": plan.spec.groups.backend,
            "cache_bytes": total_bytes(shapes[1]),
            **report_on(gpu, program, *shapes, layers=config.layers).as_json(),
        }


def plan_for(gpu: str, shapes: Any, options: RunnerOptions) -> Plan:
    """A draft, with the backend that would be tried first."""
    name, capability = options.attention_backend, GPUS[gpu].capability

    def first_choice(layer: AttentionConfig) -> AttentionConfig:
        return candidates(layer, capability)[0] if name == "auto" else configure(layer, name, capability)

    draft = draft_plan(shapes, options, CacheGroups.of(shapes.config, options.block_size, first_choice), "gpu")
    share = CARDS[gpu].memory_bytes * (options.gpu_memory_utilization or DEFAULT_UTILIZATION) * USABLE_SHARE
    return fit_slots(draft, options, int(share) - total_bytes(shapes))


def decode_step_bytes(model: Any) -> int:
    """The weights that a step must read: all but the tables in which it only looks up rows."""
    return total_bytes(model) - total_bytes((model.positions, None if model.head is None else model.embedding))


def _find_bucket(plan: Plan, kind: str, num_tokens: int) -> Bucket:
    """The one that a step of this size would be padded to."""
    buckets = [bucket for bucket in plan.dispatcher.buckets if bucket.kind == kind]
    if num_tokens > buckets[-1].num_input_tokens:
        raise ValueError(f"no bucket takes {kind}:{num_tokens}; the largest is {kind}:{buckets[-1].num_input_tokens}")
    return next(bucket for bucket in buckets if bucket.num_input_tokens >= num_tokens)


def _fit(gpu: str, draft: Plan, options: RunnerOptions) -> tuple[Plan, dict[str, Any]]:
    """As the engine would on an empty card. A model that doesn't fit keeps the draft's pool, and still compiles."""
    weights, cache, state, _ = draft.model_arguments(draft.dispatcher.buckets[0])
    utilization, (given, source) = options.gpu_memory_utilization or DEFAULT_UTILIZATION, blocks_given(draft, options)
    budget = int(CARDS[gpu].memory_bytes * utilization * (USABLE_SHARE if given is None else 1))
    spare, block_bytes = (
        budget - total_bytes((weights, cache.states, state)) - draft.working_bytes,
        block_bytes_of(draft),
    )
    num_blocks, plan, objection = max(0, spare // max(1, block_bytes)) if given is None else given, draft, None
    if (shortfall := max(num_blocks, 1) * block_bytes - spare) > 0:
        objection = f"it needs {shortfall / 2**30:,.2f} GiB more than gpu_memory_utilization={utilization} gives"
    else:
        try:
            plan = fit_to_pool(draft, options, num_blocks, source or f"gpu_memory_utilization={utilization}")
        except ValueError as error:
            objection = str(error)
    return plan, {
        "fits": objection is None,
        "objection": objection,
        "memory_bytes": CARDS[gpu].memory_bytes,
        "weight_bytes": total_bytes(weights),
        "working_bytes": total_bytes(state) + draft.working_bytes,
        "cache_bytes": 0 if objection else total_bytes(jax.eval_shape(plan.new_cache)),
        "cache_tokens": 0 if objection else plan.limits.num_blocks * plan.limits.page_size,
        "recurrent_state_bytes": total_bytes(cache.states),
        "max_num_seqs": plan.limits.max_num_seqs,
        "max_model_len": plan.limits.max_model_len,
    }
