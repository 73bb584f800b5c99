"""Compiles an engine's programs for an absent GPU, and says how it would fit."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from ...attention.kernels.backends import GPUS
from ...config.engine import DEFAULT_UTILIZATION, EngineConfig
from ...entrypoints.sources import check_vocabularies, checkpoint_shapes, draft_options, with_task
from ...models import Family, ModelConfig
from ...models.checkpoint.checkpoint import Checkpoint
from ...models.family import RawConfig
from ...models.layers.moe import MoESpec
from ...models.loading.planning import has_fp8_cache
from ...models.matmul import MatmulBackend
from ...models.quantization.config import read_quantization_config
from ...models.registry import apply_overrides, resolve_model
from ...runner.device.startup import has_bfloat16, has_cuda_plugin
from ...runner.distributed.placement import make_mesh
from ...runner.forward import run_model
from ...runner.kernel_backends import untried_attention, untried_backend
from ...runner.memory.sizing import (
    TooLittleMemory,
    block_bytes_of,
    bytes_on_empty_card,
    fit_slots,
    fit_to_bytes,
    state_bytes_of,
)
from ...runner.memory.work_space import total_bytes, working_bytes
from ...runner.model_states import model_state_for
from ...runner.plan import RunnerPlan, unsized_plan
from ...runner.programs import all_programs, jitted_with_shapes, model_program
from ...runner.step.program import ProgramKey
from .absent_gpu import absent_devices
from .cards import CARDS
from .compiler_report import compile_noting_kernels, report_on
from .sampler_report import report_on_samplers, sampler_programs

_WHY_NO_BUCKETS = {"decode": ", since this model only pools", "encoder": "; this model has no encoder"}


class _BucketFields(NamedTuple):
    """The first fields of a bucket's report."""

    kind: str
    num_input_tokens: int
    num_attn_tokens: int
    num_reqs: int
    backend: str


def inspect(
    gpu: str, arguments: dict[str, Any], wanted: Sequence[tuple[str, int]] | None, with_samplers: bool = True
) -> Iterator[dict[str, Any]]:
    """Yields a summary, a report for each bucket, and then one for each sampler.

    `arguments` are `LLM`'s. With no `wanted`, it takes all buckets.
    """
    if not has_cuda_plugin():
        raise ValueError('inspect needs the CUDA plugin of JAX, but no GPU; run pip install ".[cuda12]" in a clone')
    model = arguments.pop("model")
    options = EngineConfig(**arguments)
    checkpoint = Checkpoint(model, options.revision)
    raw_config = apply_overrides(checkpoint.config(), options.hf_overrides or {})
    family, config = resolve_model(
        raw_config, options.dtype, on_gpu=True, has_bfloat16=has_bfloat16(GPUS[gpu].capability)
    )
    config = with_task(config, family, raw_config, checkpoint, options, reads_tensors=False)
    unsized = plan_for(gpu, _shapes(checkpoint, raw_config, family, config, options), options, family)
    bucket_programs = _choose_bucket_programs(unsized, wanted)
    others = []

    def compile_program(key: ProgramKey) -> Any:
        compiled = compile_noting_kernels(gpu, *jitted_with_shapes(unsized, key))
        sizes = compiled.memory_analysis()
        others.append(
            {
                "name": key.program.name,
                "temp_bytes": sizes.temp_size_in_bytes,
                "aliased_bytes": sizes.alias_size_in_bytes,
            }
        )
        return compiled

    work_space = working_bytes(unsized, lambda keys: list(map(compile_program, keys)))
    plan, fit = _fit(gpu, dataclasses.replace(unsized, working_bytes=work_space), options)
    samplers = sampler_programs(plan) if with_samplers else []
    step_bytes = decode_step_bytes(plan.shards.local)
    matmul_backends = [backend.name for _, backend in plan.spec.backends if isinstance(backend, MatmulBackend)]
    bandwidth = CARDS[gpu].bytes_per_second
    yield {
        "model": model,
        "gpu": gpu,
        "card": CARDS[gpu].name,
        "jax": jax.__version__,
        "dtype": config.dtype,
        "quantization": sorted({str(spec.scheme) for layer in plan.config.quantized or () for spec in layer}),
        "kv_cache_dtype": "fp8" if has_fp8_cache(plan.config, options.kv_cache_dtype) else config.dtype,
        "backend": plan.spec.groups.backend,
        "matmul_backend": "+".join(dict.fromkeys(matmul_backends)) or "none",
        "generates": config.generates,
        "num_gpus": options.num_devices,
        **fit,
        "programs": list(map(str, all_programs(plan))),
        "largest_programs": others,
        "decode_floor_ms": 1e3 * step_bytes / bandwidth,
        "decode_floor_ms_per_1000_cached_tokens": 1e6 * block_bytes_of(plan) / plan.limits.page_size / bandwidth,
        "decode_floor_ms_per_request": 2e3 * state_bytes_of(plan) / plan.limits.max_num_seqs / bandwidth,
        "num_buckets": len(bucket_programs),
        "num_samplers": len(samplers),
    }
    for key in bucket_programs:
        yield _report_on_bucket(gpu, plan, key)
    yield from report_on_samplers(gpu, plan, samplers)


def _shapes(
    checkpoint: Checkpoint, raw_config: RawConfig, family: Family, config: ModelConfig, options: EngineConfig
) -> Any:
    """Returns the model's shapes. Local weights, if any, say which are quantized and whether the head is tied."""
    quantization = read_quantization_config(raw_config)
    if options.load_format != "dummy" and checkpoint.has_weights():
        with contextlib.suppress(ValueError):
            return checkpoint_shapes(config, family, quantization, checkpoint, options)
    return checkpoint_shapes(config, family, quantization, None, options)


def _describe_buckets(plan: RunnerPlan) -> dict[ProgramKey, _BucketFields]:
    """Returns the programs that have buckets, each with the description of its bucket."""
    buckets = {}
    for bucket in plan.dispatcher.buckets:
        sizes = bucket.num_input_tokens, bucket.num_attn_tokens, bucket.num_reqs
        buckets[model_program(bucket)] = _BucketFields(bucket.kind, *sizes, plan.spec.groups.backend)
    for key, encoder in plan.encoder_buckets.items():
        sizes = encoder.num_input_tokens, encoder.num_input_tokens, encoder.num_reqs
        buckets[key] = _BucketFields("encoder", *sizes, encoder.backend)
    return buckets


def _choose_bucket_programs(plan: RunnerPlan, wanted: Sequence[tuple[str, int]] | None) -> list[ProgramKey]:
    """Returns the programs of the buckets that these kinds and sizes are padded to, with the encoder's last."""
    buckets = _describe_buckets(plan)
    if wanted is None:
        return list(buckets)
    keys = []
    for kind, size in sorted(wanted, key=lambda pair: pair[0] == "encoder"):
        sizes = {key: bucket.num_input_tokens for key, bucket in buckets.items() if bucket.kind == kind}
        if not sizes:
            raise ValueError(f"no bucket takes {kind}:{size}{_WHY_NO_BUCKETS[kind]}")
        if size > (largest := max(sizes.values())):
            raise ValueError(f"no bucket takes {kind}:{size}; the largest is {kind}:{largest}")
        keys.append(next(key for key in sizes if sizes[key] >= size))
    return keys


def _report_on_bucket(gpu: str, plan: RunnerPlan, key: ProgramKey) -> dict[str, Any]:
    bucket = _describe_buckets(plan)[key]
    layers = plan.config.layers if key.program is run_model else plan.encoder_buckets[key].layers
    proposal = None
    if plan.proposer is not None and bucket.kind == "decode":
        proposal = _report(gpu, plan, plan.proposer.dummy_calls(*key.static)[-1].key)
    report = _report(gpu, plan, key, layers)
    return {**bucket._asdict(), "cache_bytes": total_bytes(plan.cache), **report, "proposer": proposal}


def _report(gpu: str, plan: RunnerPlan, key: ProgramKey, layers: Sequence[Any] = ()) -> Any:
    uploads = [index for index, name in enumerate(key.program.arrays) if name in ("upload", key.program.large_upload)]
    is_scanned = key.program is run_model and not plan.spec.for_bucket(key.static[0]).unroll
    return report_on(
        gpu, *jitted_with_shapes(plan, key), layers=layers, uploads=uploads, is_scanned=is_scanned
    ).as_json()


def plan_for(gpu: str, shapes: Any, options: EngineConfig, family: Family | None = None) -> RunnerPlan:
    """Returns an unsized plan for an absent GPU, with the backends that an engine would try first."""
    name = options.attention_backend
    capability = GPUS[gpu].capability

    draft_shapes = None
    if (speculation := options.speculation).model is not None:
        checkpoint = Checkpoint(speculation.model, speculation.revision)
        raw_config = apply_overrides(checkpoint.config(), {})
        draft_family, config = resolve_model(raw_config, shapes.config.dtype, on_gpu=True)
        check_vocabularies(config, shapes.config)
        draft_shapes = _shapes(checkpoint, raw_config, draft_family, config, draft_options(options, shapes.config))
    mesh = make_mesh(absent_devices(gpu, options.num_devices), options) if options.num_devices > 1 else None
    unsized = unsized_plan(
        shapes,
        options,
        lambda layer: untried_attention(layer, name, capability),
        "gpu",
        choose_kernels=lambda shape: untried_backend(shape, name, capability),
        family=family,
        draft_shapes=draft_shapes,
        mesh=mesh,
    )
    available = bytes_on_empty_card(options, CARDS[gpu].memory_bytes)
    return fit_slots(unsized, options, available - total_bytes(unsized.weights))


def decode_step_bytes(model: Any) -> int:
    """Returns the bytes of weights that one request's step reads: no embedding table, idle expert or encoder."""
    tables = [model.positions, None if model.head is None else model.embedding]
    if model.per_layer_embedding is not None:
        tables.append(model.per_layer_embedding.table)
    unread = total_bytes((tables, model_state_for(model.config).encoder_weights(model)))
    for stack in model.blocks:
        if isinstance(spec := stack.spec.feed_forward, MoESpec):
            router = spec.router
            unread += total_bytes(stack.moe.experts) * (router.num_experts - router.top_k) // router.num_experts
    return total_bytes(model) - unread


def _fit(gpu: str, unsized: RunnerPlan, options: EngineConfig) -> tuple[RunnerPlan, dict[str, Any]]:
    """Sizes the plan for an empty card, and describes the fit. If it doesn't fit, it keeps its pool of one block."""
    plan = unsized
    failure = None
    try:
        plan = fit_to_bytes(unsized, options, bytes_on_empty_card(options, CARDS[gpu].memory_bytes))
    except TooLittleMemory as error:
        utilization = options.gpu_memory_utilization or DEFAULT_UTILIZATION
        missing_gib = error.missing_bytes / 2**30
        failure = f"it needs {missing_gib:,.2f} GiB more than gpu_memory_utilization={utilization} gives"
    except ValueError as error:
        failure = str(error)
    return plan, {
        "fits": failure is None,
        "objection": failure,
        "memory_bytes": CARDS[gpu].memory_bytes,
        "weight_bytes": total_bytes((unsized.weights, unsized.draft_weights)),
        "working_bytes": total_bytes(unsized.state) + plan.working_bytes,
        "cache_bytes": 0 if failure else total_bytes(plan.cache),
        "cache_tokens": 0 if failure else plan.limits.num_blocks * plan.limits.page_size,
        "recurrent_state_bytes": total_bytes(unsized.cache.states),
        "num_snapshots": plan.limits.num_snapshots,
        "snapshot_bytes": total_bytes(plan.snapshots),
        "max_num_seqs": plan.limits.max_num_seqs,
        "max_model_len": plan.limits.max_model_len,
    }
