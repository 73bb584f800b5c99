"""Engines on random weights for `jax-runner check`, and steady runs of their steps."""

import contextlib
import itertools
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...compilation.threads import compiler_threads
from ...engine.llm_engine import LLMEngine
from ...engine.params import SamplingParams
from ...entrypoints.assembly import Engine, start_engine
from ..shapes import SHAPES
from .measuring import capability

_PAGE_SIZE = 16
_SETTLING_STEPS = 8  # in which programs compile, and their graphs are first recorded
# A prefix that is found in the cache would be timed as if it had been computed.
DUMMY_OPTIONS: dict[str, Any] = {"load_format": "dummy", "enable_prefix_caching": False, "use_tqdm_on_load": False}


class Sizes(NamedTuple):
    batch: int
    prompt_len: int  # of a request that decodes
    steps: int
    mixed_tokens: int  # of a step with a prompt in it
    mixed_steps: int
    # The steps that have targets are decodes of these batches at a long context, and the prefill of a long prompt.
    target_batches: tuple[int, ...]
    long_context: int
    long_prompt: int

    @property
    def max_tokens(self) -> int:
        return self.steps + 2 * _SETTLING_STEPS


def sizes_for(capability: str | None) -> Sizes:
    if capability:
        return Sizes(32, 128, 128, 512, 16, target_batches=(1, 32, 256), long_context=1024, long_prompt=8192)
    return Sizes(2, 8, 4, 16, 2, target_batches=(1, 2), long_context=16, long_prompt=32)


def sizes() -> Sizes:
    return sizes_for(capability())


@contextlib.contextmanager
def config_folder(model: str) -> Iterator[str]:
    """Gives a folder with nothing but the model's `config.json`."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(SHAPES[model]))
        yield folder


def dummy_engine(model: str, **options: Any) -> Engine:
    with config_folder(model) as folder:
        engine = start_engine(folder, block_size=_PAGE_SIZE, **DUMMY_OPTIONS, **options)
    compiler_threads.stop()  # or programs that no part needs would compile beside the timings
    return engine


def batching_engine(model: str) -> Engine:
    """With the default `max_num_seqs`, to which mixed steps are padded. Buckets are few, since compiling is slow."""
    size = sizes()
    decode_len = size.prompt_len + size.max_tokens
    max_model_len = max(decode_len, size.mixed_tokens + 1)
    return dummy_engine(
        model,
        max_model_len=max_model_len,
        token_buckets=[8, size.batch, size.mixed_tokens, size.batch * (size.prompt_len + 8)],
        num_gpu_blocks_override=size.batch * num_pages(decode_len) + num_pages(max_model_len),
    )


def single_request_engine(model: str, **options: Any) -> Engine:
    size = sizes()
    length = size.long_context + size.max_tokens
    return dummy_engine(
        model,
        max_model_len=length,
        max_num_seqs=1,
        token_buckets=[8, size.long_context + 8],
        num_gpu_blocks_override=num_pages(length),
        **options,
    )


def engine_loop(engine: Engine) -> LLMEngine:
    return LLMEngine(engine.core, engine.input_processor, engine.model_config)


@contextlib.contextmanager
def steady_steps(loop: LLMEngine, num_decodes: int, context: int, prompt_len: int = 0) -> Iterator[Callable[[], None]]:
    """Gives a function that runs one more step of so many decodes, beside a new prompt unless its length is 0.

    The requests that decode have prompts of `context` tokens, which are computed first.
    """
    counter = itertools.count()
    request_ids: list[str] = []

    def add(length: int, max_tokens: int | None) -> None:
        index = next(counter)
        request_ids.append(str(index))
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        loop.add_request(str(index), {"prompt_token_ids": [index] * length}, params)

    def step() -> None:
        if prompt_len:
            add(prompt_len, max_tokens=1)
        loop.step()

    try:
        for _ in range(num_decodes):
            add(context, max_tokens=None)
        prefilling = set(request_ids)
        while prefilling:
            prefilling -= {output.request_id for output in loop.step()}
        for _ in range(_SETTLING_STEPS):
            step()
        yield step
    finally:
        loop.abort_request(request_ids)
    loop.step()  # waits for the one in flight


def seconds_per_step(step: Callable[[], None], num_steps: int) -> float:
    """Host work included. One step is in flight at either end, so that the two cancel."""
    start = time.perf_counter()
    for _ in range(num_steps):
        step()
    return (time.perf_counter() - start) / num_steps


def decode_timer(engine: Engine, batch: int, is_long: bool = False) -> Callable[[], float]:
    """Compiles the decode steps of a batch, and returns a function that measures the seconds of one."""
    size = sizes()

    def seconds(num_steps: int = size.steps) -> float:
        with steady_steps(engine_loop(engine), batch, size.long_context if is_long else size.prompt_len) as step:
            return seconds_per_step(step, num_steps)

    seconds(num_steps=1)
    return seconds


def num_pages(length: int) -> int:
    return math.ceil(length / _PAGE_SIZE)
