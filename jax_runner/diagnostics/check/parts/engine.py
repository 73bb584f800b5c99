"""Checks a whole engine on random weights against plain XLA, and times its steps."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ....attention.paged.config import configure
from ....engine.client import generate
from ....engine.outputs.results import RequestOutput
from ....engine.params import SamplingParams
from ....entrypoints.assembly import Engine
from ....runner.step.cache_groups import CacheGroups
from ....runner.step.spec import ProgramSpec
from ...inspect.inspection import decode_step_bytes
from ...shapes import SHAPES
from ..worker import CheckTask, Result, Timer, task
from . import LAYER_VARIANTS
from .comparisons import judge_logprob_gap
from .dummy_engine import batching_engine, decode_timer, engine_loop, single_request_engine, sizes, time_steps
from .measuring import capability, random_prompts, seconds_of


def compare(model: str) -> Iterator[CheckTask]:
    yield CheckTask(f"{model}, against plain XLA", lambda: _verify(single_request_engine(model)))


def time_model(model: str) -> Iterator[CheckTask]:
    size = sizes()
    engine = batching_engine(model)
    yield task(model, _time_model, engine)
    for num_decodes in (0, size.batch):
        prompt_len = size.mixed_tokens - num_decodes
        name = f"{model}, a prompt of {prompt_len} beside {num_decodes} decodes"
        yield task(name, _time_mixed_step, engine, num_decodes, prompt_len)


def try_layers(model: str, variant: str) -> Iterator[CheckTask]:
    """Times one of the ways to compile a stack of layers."""
    engine = single_request_engine(model)
    yield task(variant, _try_spec, engine, engine.runner.plan.spec, LAYER_VARIANTS[variant])


def try_collectives(model: str) -> Iterator[CheckTask]:
    """Times a tensor-parallel step. The default comes first, so that its figure stands if the other way hangs."""
    capability()  # starts JAX as an engine would
    if (num_found := jax.local_device_count()) < 2:
        yield CheckTask("collectives", lambda: {"skipped": f"it needs 2 devices, and JAX has {num_found}"})
        return
    num_heads = SHAPES[model]["num_attention_heads"]
    num_devices = max(count for count in range(1, num_found + 1) if num_heads % count == 0)
    engine = single_request_engine(model, tensor_parallel_size=num_devices)
    default = engine.runner.plan.spec

    def time_at_once(captures: bool) -> Result:
        return _try_spec(engine, default, {"captures_collectives": captures})()

    for place, captures in (("outside", False), ("inside", True)):
        yield task(f"{model} on {num_devices} devices, collectives {place} graphs", time_at_once, captures)


def _time_model(engine: Engine) -> Timer:
    size = sizes()
    plan = engine.runner.plan
    time_alone, time_batch = decode_timer(engine, 1), decode_timer(engine, size.batch)
    _generate(engine, size.batch, 1)  # compiles

    def timer() -> Result:
        alone, batched = time_alone(), time_batch()
        return {
            "prefill_tokens_per_s": size.batch * size.prompt_len / seconds_of(_generate, engine, size.batch, 1),
            "backend": plan.spec.groups.backend,
            "step_ms_at_batch_1": 1e3 * alone,
            "gb_per_s_at_batch_1": decode_step_bytes(plan.shapes) / alone / 1e9,
            f"step_ms_at_batch_{size.batch}": 1e3 * batched,
        }

    return timer


def _time_mixed_step(engine: Engine, num_decodes: int, prompt_len: int) -> Timer:
    """Times a step with a prompt in it. The counts in the result are those that the scheduler really made."""

    def timer() -> Result:
        loop = engine_loop(engine)
        seconds, records = time_steps(loop, num_decodes, sizes().prompt_len, prompt_len, engine.core.logging_steps)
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

    timer()  # compiles
    return timer


def _try_spec(engine: Engine, default: ProgramSpec, changes: dict[str, Any]) -> Timer:
    """Checks the engine with its programs compiled another way, and leaves it so for the timer."""
    spec = dataclasses.replace(default, **changes)
    engine.runner.use_spec(spec)
    verdict = _verify(engine)
    engine.runner.use_spec(spec)
    seconds = decode_timer(engine, 1)
    return lambda: {"step_ms": 1e3 * seconds(), "is_default": spec == default} | verdict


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
    return judge_logprob_gap(gap)


def _generate(engine: Engine, batch: int, tokens: int, logprobs: int | None = None) -> list[RequestOutput]:
    ids = random_prompts(batch, sizes().prompt_len)
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=logprobs)
    return generate(engine.core, engine.input_processor.process(ids, params), label=None)
