"""Builds engines on random weights, and times their steps."""

import contextlib
import itertools
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ....compilation.threads import compiler_threads
from ....engine.llm_engine import LLMEngine
from ....engine.params import SamplingParams
from ....entrypoints.assembly import Engine, start_engine
from ...shapes import SHAPES
from .measuring import capability, seconds_of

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
    """Yields a folder with nothing but the model's `config.json`."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(SHAPES[model]))
        yield folder


def dummy_engine(model: str, **options: Any) -> Engine:
    with config_folder(model) as folder:
        engine = start_engine(folder, block_size=_PAGE_SIZE, **DUMMY_OPTIONS, **options)
    compiler_threads.stop()  # or programs that no part needs would compile beside the timings
    return engine


def batching_engine(model: str) -> Engine:
    """Builds an engine with the default `max_num_seqs`, to which mixed steps are padded, and few buckets to compile."""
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


def time_steps(
    loop: LLMEngine,
    num_decodes: int,
    context: int,
    prompt_len: int = 0,
    log: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    num_steps: int | None = None,
) -> tuple[float, Any]:
    """Returns the seconds of a step, with the host's work, and what `log` collected during the timed steps.

    Each step has `num_decodes` decodes, whose prompts of `context` tokens are computed first, beside a new prompt
    unless `prompt_len` is 0.
    """
    num_steps = num_steps or (sizes().mixed_steps if prompt_len else sizes().steps)
    counter = itertools.count()
    request_ids: list[str] = []

    def add(length: int, max_tokens: int | None) -> None:
        index = next(counter)
        request_ids.append(str(index))
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        loop.add_request(str(index), {"prompt_token_ids": [index] * length}, params)

    def run_steps(count: int) -> None:
        for _ in range(count):
            if prompt_len:
                add(prompt_len, max_tokens=1)
            loop.step()

    try:
        for _ in range(num_decodes):
            add(context, max_tokens=None)
        prefilling = set(request_ids)
        while prefilling:
            prefilling -= {output.request_id for output in loop.step()}
        run_steps(_SETTLING_STEPS)
        with log() as logged:
            seconds = seconds_of(run_steps, num_steps)  # one step is in flight at either end, so the two cancel
    finally:
        loop.abort_request(request_ids)
    loop.step()  # waits for the step in flight
    return seconds / num_steps, logged


def decode_timer(engine: Engine, batch: int, is_long: bool = False) -> Callable[[], float]:
    """Compiles the decode steps of a batch, and returns a function that measures the seconds of one."""
    context = sizes().long_context if is_long else sizes().prompt_len
    time_steps(engine_loop(engine), batch, context, num_steps=1)
    return lambda: time_steps(engine_loop(engine), batch, context)[0]


def num_pages(length: int) -> int:
    return math.ceil(length / _PAGE_SIZE)
