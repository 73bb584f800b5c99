"""Runs an `LLM` with default memory and default buckets, as a user would: its start, its steps, and its sleep."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from ....engine.params import SamplingParams
from ....entrypoints.llm import LLM
from ..worker import CheckTask, Result, task
from .comparisons import judge_logprob_gap
from .dummy_engine import DUMMY_OPTIONS, config_folder, num_pages, sizes, time_steps
from .measuring import random_prompts, seconds_of

_TINY_OPTIONS = {"max_num_seqs": 2, "token_buckets": [2, 32]}  # the default programs take minutes on a small CPU


def start_cold(model: str) -> Iterator[CheckTask]:
    """Times a start, steps and sleep. It must come first in its process, with an empty JAX_COMPILATION_CACHE_DIR."""
    started: list[LLM] = []
    yield task(start_case(model, "cold"), _start, model, "cold", started)
    for llm in started:
        size = sizes()
        for batch in size.target_batches:
            case = step_case(model, "decode", batch, size.long_context)
            yield task(case, _time_step, llm, case, batch, 0)
        case = step_case(model, "prefill", 1, size.long_prompt)
        yield task(case, _time_step, llm, case, 0, size.long_prompt)
        yield task(f"{model}, sleep and wake", _sleep_and_wake, llm)
        llm.close()


def start_warm(model: str) -> Iterator[CheckTask]:
    """Times a start from the cache that `start_cold` filled. It must come first in its process."""
    name = start_case(model, "warm")
    if _filled_cache_marker().exists():
        yield task(name, _start, model, "warm", [])
    else:
        yield CheckTask(name, lambda: {"skipped": "no cold start has filled the cache"})


def start_case(model: str, kind: str) -> str:
    return f"{model}, {kind} start"


def step_case(model: str, kind: str, batch: int, length: int) -> str:
    return f"{model}, {kind} of {batch} x {length}"


def default_options(model: str) -> Result:
    return _TINY_OPTIONS if model == "tiny" else {}


def _filled_cache_marker() -> Path:
    return Path(os.environ["JAX_COMPILATION_CACHE_DIR"], "filled")


def _start(model: str, kind: str, started: list[LLM]) -> Result:
    """Times a start, through a first token, until every program has run. Adds the engine to `started`."""
    with config_folder(model) as folder:
        start = time.perf_counter()
        llm = LLM(folder, **DUMMY_OPTIONS, **default_options(model))
        built = time.perf_counter()
        llm.generate([[1]], SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        answered = time.perf_counter()
        llm.warmup(use_tqdm=False)
        end = time.perf_counter()
    started.append(llm)
    _filled_cache_marker().mkdir(parents=True, exist_ok=True)
    return {
        "ms": 1e3 * (end - start),
        "constructor_seconds": built - start,
        "first_token_seconds": answered - start,
        "warmup_seconds": end - answered,
        "num_blocks": llm.stats().num_blocks,
        "max_model_len": llm.model_config.max_model_len,
        "case": start_case(model, kind),
    }


def _time_step(llm: LLM, case: str, num_decodes: int, prompt_len: int) -> Result:
    size = sizes()
    # The first requests decode while the prompts of the others are computed.
    needed = num_decodes * num_pages(size.long_context + size.max_tokens + num_decodes // 4) + 2 * num_pages(prompt_len)
    if needed > (num_blocks := llm.stats().num_blocks):
        return {"skipped": f"it needs {needed} blocks, and the cache has {num_blocks}"}
    seconds, records = time_steps(llm.llm_engine, num_decodes, size.long_context, prompt_len, llm.log_steps)
    if (counts := {record.num_actual_tokens for record in records}) != {num_decodes + prompt_len}:
        return {"error": f"its steps had {sorted(counts)} tokens, and not {num_decodes + prompt_len}"}
    return {"ms": 1e3 * seconds, "case": case}


def _sleep_and_wake(llm: LLM) -> Result:
    """Checks that sleep frees memory, and that the engine scores a prompt afterwards as it did before."""
    prompts = random_prompts(1, sizes().prompt_len)
    [before] = llm.logprobs(prompts)
    awake_bytes = _array_bytes()
    sleep_seconds = seconds_of(llm.sleep)
    freed_bytes = awake_bytes - _array_bytes()
    wake_seconds = seconds_of(llm.wake_up) + seconds_of(jax.block_until_ready, jax.live_arrays())
    [after] = llm.logprobs(prompts)
    if freed_bytes <= 0:
        return {"error": "sleep freed no memory"}
    figures = {"sleep_ms": 1e3 * sleep_seconds, "wake_ms": 1e3 * wake_seconds, "freed_gib": freed_bytes / 2**30}
    return figures | judge_logprob_gap(float(np.abs(after - before).max()))


def _array_bytes() -> int:
    return sum(array.nbytes for array in jax.live_arrays())
