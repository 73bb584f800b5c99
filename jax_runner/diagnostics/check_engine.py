"""Runs the whole engine on random weights."""

import dataclasses
import time
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ..assembly import Engine
from ..attention.paged.selection import configure
from ..engine.client import generate
from ..engine.outputs.results import RequestOutput
from ..engine.params import SamplingParams
from ..isolation import describe
from ..runner.step.cache_groups import CacheGroups
from .check import Result
from .dummy_engine import batching_engine, decode_seconds, seconds_per_step, single_request_engine, sizes, steady_steps
from .graph_log import graph_figures, native_log
from .inspection import decode_step_bytes
from .measuring import attempt, capability, share
from .shapes import SHAPES

# Of a log-probability, between two ways of rounding in bfloat16. Random weights spread them about 0.6 either way.
_TOLERANCE = 0.15


def time_models(card: Result, seconds: float | None = None) -> Iterator[Result]:
    size = sizes()
    start = time.monotonic()
    for model in size.models:
        # Compiling takes most of the time, so a smaller model needs nearly as long as the one before it.
        if seconds and time.monotonic() - start > seconds / 2:
            yield {"name": model, "skipped": f"over half of the {seconds:.0f} s are up; --parts engine gives it more"}
            continue
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                engine = batching_engine(model)
        except Exception as error:  # a card may be too small for one model only
            yield {"name": model, "error": describe(error)}
            continue
        with engine:
            for warning in caught:
                if "attention backend" in str(warning.message):
                    yield {"name": f"{model}, choice of backend", "error": str(warning.message)}
            yield attempt(model, _time_model, engine, card)
            for num_decodes in (0, size.batch):
                prompt_len = size.mixed_tokens - num_decodes
                name = f"{model}, a prompt of {prompt_len} beside {num_decodes} decodes"
                yield attempt(name, _time_mixed_step, engine, num_decodes, prompt_len)
            yield attempt(f"{model}, against plain XLA", _verify, engine)


def count_graph_updates(_: Result) -> Iterator[Result]:
    """It needs a process that logs them, which slows steps down. Its programs are those that `time_models` compiled."""
    size = sizes()
    model = size.models[0]
    with batching_engine(model) as engine:
        for batch in (1, size.batch):
            yield attempt(f"{model}, decode at batch {batch}", _count_graph_updates, engine, batch)


def try_layers(_: Result) -> Iterator[Result]:
    """Times the ways to compile a stack of layers."""
    variants: dict[str, dict[str, Any]] = {
        "unrolled": {"unroll": True},
        "scanned": {"unroll": False},
        "scanned, with XLA's products": {"unroll": False, "uses_cublas": False},
    }
    with single_request_engine(sizes().models[-1]) as engine:
        default = engine.runner.plan.spec
        for name, changes in variants.items():
            spec = dataclasses.replace(default, **changes)
            engine.runner.use_spec(spec)
            yield attempt(name, _time_and_verify, engine) | {"is_default": spec == default}


def try_collectives(_: Result) -> Iterator[Result]:
    """Times a tensor-parallel step. The default comes first, so that its figure stands if the other way hangs."""
    model = sizes().models[0]
    num_heads = SHAPES[model]["num_attention_heads"]
    num_devices = max(count for count in range(1, jax.local_device_count() + 1) if num_heads % count == 0)
    with single_request_engine(model, tensor_parallel_size=num_devices) as engine:
        default = engine.runner.plan.spec
        for place, captures in (("outside", False), ("inside", True)):
            spec = dataclasses.replace(default, captures_collectives=captures)
            engine.runner.use_spec(spec)
            name = f"{model} on {num_devices} devices, collectives {place} graphs"
            yield attempt(name, _time_and_verify, engine) | {"is_default": spec == default}


def _time_model(engine: Engine, card: Result) -> Result:
    size = sizes()
    plan = engine.runner.plan
    alone = decode_seconds(engine, 1)
    batched = decode_seconds(engine, size.batch)
    start = time.perf_counter()
    _generate(engine, size.batch, 1)
    return {
        "prefill_tokens_per_s": size.batch * size.prompt_len / (time.perf_counter() - start),
        "backend": plan.spec.groups.backend,
        "step_ms_at_batch_1": 1e3 * alone,
        "share_of_floor": share(decode_step_bytes(plan.shapes) / alone / 1e9, card, "copy_gb_per_s"),
        f"step_ms_at_batch_{size.batch}": 1e3 * batched,
    }


def _time_mixed_step(engine: Engine, num_decodes: int, prompt_len: int) -> Result:
    """With the counts of the steps that the scheduler really made."""
    with steady_steps(engine, num_decodes, prompt_len) as step, engine.core.logging_steps() as records:
        seconds = seconds_per_step(step, sizes().mixed_steps)
    last = records[-1]
    bucket = engine.runner.dispatcher.dispatch([last.num_actual_tokens], has_prefill=True).bucket
    return {
        "step_ms": 1e3 * seconds,
        "num_prefill_rows": last.num_prefill_rows,
        "num_decode_rows": last.num_decode_rows,
        "num_actual_tokens": last.num_actual_tokens,
        "num_input_tokens": last.num_input_tokens,
        "num_padded_reqs": bucket.num_reqs,
    }


def _count_graph_updates(engine: Engine, batch: int) -> Result:
    num_steps = sizes().steps
    with steady_steps(engine, batch) as step, native_log() as lines:
        for _ in range(num_steps):
            step()
    return graph_figures("\n".join(lines), num_steps)


def _time_and_verify(engine: Engine) -> Result:
    return {"step_ms": 1e3 * decode_seconds(engine, 1)} | _verify(engine)


def _verify(engine: Engine) -> Result:
    """Scores what the engine generates again, without its kernels, its unrolling or cuBLAS's reads from the stack."""
    [result] = _generate(engine, 1, 4, logprobs=0)
    [output] = result.outputs
    prompt = result.prompt_token_ids
    plan = engine.runner.plan
    local_config = plan.shards.local.config
    groups = CacheGroups.of(local_config, plan.spec.page_size, lambda one: configure(one, "xla", capability()))
    plain = dataclasses.replace(plan.spec, groups=groups, unroll=False, uses_cublas=False, captures_collectives=False)
    engine.runner.use_spec(plain)
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
    requests = engine.input_processor.process(prompt + output.token_ids, params)
    [scored] = generate(engine.core, requests, label=None)
    rescored = (scored.prompt_logprobs or [])[len(prompt) :]
    steps = zip(output.token_ids, output.logprobs or (), rescored, strict=True)
    gap = float(np.max([abs(ours[token].logprob - (theirs or {})[token].logprob) for token, ours, theirs in steps]))
    return {"logprob_gap": gap} if gap < _TOLERANCE else {"error": f"log-probabilities differ by {gap:.3g}"}


def _generate(engine: Engine, batch: int, tokens: int, logprobs: int | None = None) -> list[RequestOutput]:
    ids = np.random.default_rng(0).integers(256, size=(batch, sizes().prompt_len))
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=logprobs)
    return generate(engine.core, engine.input_processor.process(ids, params), label=None)
