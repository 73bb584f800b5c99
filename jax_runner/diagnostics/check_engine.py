"""Runs the whole engine on random weights."""

import dataclasses
import json
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..attention.selection import configure
from ..engine.outputs import RequestOutput
from ..engine.params import SamplingParams
from ..llm import LLM
from ..runner.cache_groups import CacheGroups
from .check import Result
from .inspection import decode_step_bytes
from .isolated import describe
from .measuring import attempt, capability, share
from .shapes import SHAPES

# Of a log-probability, between two ways of rounding in bfloat16. Random weights spread them about 0.6 either way.
_TOLERANCE = 0.15


class Sizes(NamedTuple):
    models: tuple[str, ...]
    batch: int
    prompt_len: int
    steps: int


def _sizes() -> Sizes:
    return Sizes(("Llama-3.2-1B", "Llama-3.1-8B"), 32, 128, 128) if capability() else Sizes(("tiny",), 2, 8, 4)


def time_models(card: Result) -> Iterator[Result]:
    for model in _sizes().models:
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                llm = _engine(model, _sizes().batch)
        except Exception as error:  # a card may be too small for one model only
            yield {"name": model, "error": describe(error)}
            continue
        with llm:
            for warning in caught:
                if "attention backend" in str(warning.message):
                    yield {"name": f"{model}, choice of backend", "error": str(warning.message)}
            yield attempt(model, _time_model, llm, card)
            yield attempt(f"{model}, against plain XLA", _verify, llm)


def try_layers(_: Result) -> Iterator[Result]:
    """Times the ways to compile a stack of layers."""
    variants: dict[str, dict[str, Any]] = {
        "unrolled": {"unroll": True},
        "scanned": {"unroll": False},
        "scanned, with XLA's products": {"unroll": False, "uses_cublas": False},
    }
    with _engine(_sizes().models[0], batch=1) as llm:
        default = llm._runner.plan.spec
        for name, changes in variants.items():
            spec = dataclasses.replace(default, **changes)
            llm._runner.use_spec(spec)
            result = attempt(name, lambda: {"step_ms": 1e3 * _step_seconds(llm, 1)} | _verify(llm))
            yield result | {"is_default": spec == default}


def _time_model(llm: LLM, card: Result) -> Result:
    sizes, plan = _sizes(), llm._runner.plan
    alone, batched = _step_seconds(llm, 1), _step_seconds(llm, sizes.batch)
    start = time.perf_counter()
    _generate(llm, sizes.batch, 1)
    return {
        "prefill_tokens_per_s": sizes.batch * sizes.prompt_len / (time.perf_counter() - start),
        "backend": plan.spec.groups.backend,
        "step_ms_at_batch_1": 1e3 * alone,
        "share_of_floor": share(decode_step_bytes(plan.shapes) / alone / 1e9, card, "copy_gb_per_s"),
        f"step_ms_at_batch_{sizes.batch}": 1e3 * batched,
    }


def _verify(llm: LLM) -> Result:
    """Scores what the engine generates again, without its kernels, its unrolling or cuBLAS's reads from the stack."""
    [result], spec = _generate(llm, 1, 4, logprobs=0), llm._runner.plan.spec
    [output], prompt = result.outputs, result.prompt_token_ids
    groups = CacheGroups.of(llm._runner.plan.config, spec.page_size, lambda one: configure(one, "xla", capability()))
    llm._runner.use_spec(dataclasses.replace(spec, groups=groups, unroll=False, uses_cublas=False))
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
    [scored] = llm.generate({"prompt_token_ids": prompt + output.token_ids}, params, use_tqdm=False)
    steps = zip(output.token_ids, output.logprobs or (), (scored.prompt_logprobs or [])[len(prompt) :], strict=True)
    gap = float(np.max([abs(ours[token].logprob - (theirs or {})[token].logprob) for token, ours, theirs in steps]))
    return {"logprob_gap": gap} if gap < _TOLERANCE else {"error": f"log-probabilities differ by {gap:.3g}"}


def _engine(model: str, batch: int) -> LLM:
    """With few buckets, since compiling takes most of the time."""
    sizes = _sizes()
    length = sizes.prompt_len + sizes.steps + 16
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(SHAPES[model]))
        return LLM(
            folder,
            load_format="dummy",
            max_model_len=length,
            max_num_seqs=batch,
            token_buckets=[8, max(batch, 8), batch * (sizes.prompt_len + 8)],
            num_gpu_blocks_override=batch * -(-length // 16),
            enable_prefix_caching=False,
            use_tqdm_on_load=False,
        )


def _generate(llm: LLM, batch: int, tokens: int, logprobs: int | None = None) -> list[RequestOutput]:
    ids = np.random.default_rng(0).integers(256, size=(batch, _sizes().prompt_len))
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=logprobs)
    return llm.generate([{"prompt_token_ids": row} for row in ids], params, use_tqdm=False)


def _step_seconds(llm: LLM, batch: int) -> float:
    """Of a decode step, host work included."""
    steps, engine = _sizes().steps, llm.llm_engine
    _generate(llm, batch, 4)  # compiles
    params = SamplingParams(temperature=0, max_tokens=steps + 8, ignore_eos=True)
    for index in range(batch):
        engine.add_request(str(index), {"prompt_token_ids": [index] * _sizes().prompt_len}, params)
    ends = []
    while engine.has_unfinished_requests():
        engine.step()
        ends.append(time.perf_counter())
    return (ends[4 + steps] - ends[4]) / steps
