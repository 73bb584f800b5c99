"""Whole steps of transformers and of vLLM on random weights, on the batches of `check`'s part "engine"."""

import functools
import importlib.metadata
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import engines

from . import Result, Task, Timer

_ROUNDS = 2
_STEP_TOKENS = 8192  # the prompt tokens that a step computes, at least
_SETTLING_STEPS = 8


def time_transformers(folder: str, decode: dict[str, Any]) -> Iterator[Task]:
    def prepare() -> Timer:
        generate = engines.transformers_static({"model": folder, "dtype": "bfloat16"})
        return _decode_timer("transformers", generate, **decode)

    yield f"transformers, {decode['case']}", prepare


def time_vllm(
    folder: str, start_case: str, decodes: list[dict[str, Any]], prefills: list[dict[str, Any]], is_warm: bool
) -> Iterator[Task]:
    """Times vLLM alone on the card, with its default memory. A cold start fills VLLM_CACHE_ROOT for a warm one."""
    filled_cache_marker = Path(os.environ["VLLM_CACHE_ROOT"], "filled")
    if is_warm and not filled_cache_marker.exists():
        yield f"vllm, {start_case}", lambda: {"skipped": "no cold start has filled the cache"}
        return
    import vllm

    vllm.LLM  # noqa: B018 (it is imported at its first use, and imports aren't timed)
    started = []

    def start() -> Result:
        begin = time.perf_counter()
        arguments = {"load_format": "dummy", "skip_tokenizer_init": True}
        started.append(engines.vllm({"model": folder, "dtype": "bfloat16", "arguments": arguments}))
        started[0]([([1], 1)])
        seconds = time.perf_counter() - begin
        filled_cache_marker.mkdir(parents=True, exist_ok=True)
        return _result("vllm", start_case, seconds)

    def time_decode(decode: dict[str, Any]) -> Result:
        return _decode_timer("vllm", started[0], **decode)()

    def time_prefill(case: str, length: int) -> Result:
        return _result("vllm", case, _least_seconds(started[0], 1, length, 1, rounds=1 + _ROUNDS))

    yield f"vllm, {start_case}", start
    if started:
        for decode in decodes:
            yield f"vllm, {decode['case']}", functools.partial(time_decode, decode)
        for prefill in prefills:
            yield f"vllm, {prefill['case']}", functools.partial(time_prefill, **prefill)


def _decode_timer(peer: str, generate: engines.Generate, case: str, batch: int, context: int, steps: int) -> Timer:
    """Times decode steps as the difference between two runs, of which even the shorter outlasts the prompts' steps."""
    fewer = batch * context // _STEP_TOKENS + _SETTLING_STEPS
    _least_seconds(generate, batch, context, fewer + steps, rounds=1)  # compiles, and sizes a static cache

    def timer() -> Result:
        longer, shorter = (_least_seconds(generate, batch, context, count, _ROUNDS) for count in (fewer + steps, fewer))
        if longer <= shorter:
            return {"skipped": f"its {steps} steps took less time than its runs vary by"}
        return _result(peer, case, (longer - shorter) / steps)

    return timer


def _least_seconds(generate: engines.Generate, batch: int, context: int, count: int, rounds: int) -> float:
    jobs = [([index] * context, count) for index in range(batch)]
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        counts = generate(jobs)
        times.append(time.perf_counter() - start)
        if counts != [count] * batch:
            raise RuntimeError(f"it generated {counts} tokens, and not {count} for each prompt")
    return min(times)


def _result(peer: str, case: str, seconds: float) -> Result:
    return {"ms": 1e3 * seconds, "peer": peer, "case": case, "version": importlib.metadata.version(peer)}
