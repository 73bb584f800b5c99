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

import jax

from ..assembly import Engine, start_engine
from ..engine.llm_engine import LLMEngine
from ..engine.params import SamplingParams
from ..runner.device.allocator import gpu_memory
from .measuring import capability
from .shapes import SHAPES

_PAGE_SIZE = 16
_LEAST_CARD_FOR_8B = 20 << 30  # its weights take 15 GiB
_SETTLING_STEPS = 8  # in which programs compile, and their graphs are first recorded


class Sizes(NamedTuple):
    models: tuple[str, ...]  # the one that matters most comes first, and the quickest to compile last
    batch: int
    prompt_len: int  # of a request that decodes
    steps: int
    mixed_tokens: int  # of a step with a prompt in it
    mixed_steps: int

    @property
    def max_tokens(self) -> int:
        return self.steps + 2 * _SETTLING_STEPS


def sizes() -> Sizes:
    if capability():
        models = ("Llama-3.1-8B", "Llama-3.2-1B") if _has_room_for_8b() else ("Llama-3.2-1B",)
        return Sizes(models, batch=32, prompt_len=128, steps=128, mixed_tokens=512, mixed_steps=16)
    return Sizes(("tiny",), batch=2, prompt_len=8, steps=4, mixed_tokens=16, mixed_steps=2)


def _has_room_for_8b() -> bool:
    memory = gpu_memory(jax.local_devices()[0])
    return memory is None or memory.card >= _LEAST_CARD_FOR_8B


def dummy_engine(model: str, **options: Any) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(SHAPES[model]))
        return start_engine(
            folder,
            load_format="dummy",
            block_size=_PAGE_SIZE,
            enable_prefix_caching=False,
            use_tqdm_on_load=False,
            **options,
        )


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
    length = size.prompt_len + size.max_tokens
    return dummy_engine(
        model,
        max_model_len=length,
        max_num_seqs=1,
        token_buckets=[8, size.prompt_len + 8],
        num_gpu_blocks_override=num_pages(length),
        **options,
    )


@contextlib.contextmanager
def steady_steps(engine: Engine, num_decodes: int, prompt_len: int = 0) -> Iterator[Callable[[], None]]:
    """Gives a function that runs one more step of so many decodes, beside a new prompt unless its length is 0."""
    loop = LLMEngine(engine.core, engine.input_processor, engine.model_config)
    counter = itertools.count()
    request_ids: list[str] = []

    def add(length: int, max_tokens: int) -> None:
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
            add(sizes().prompt_len, sizes().max_tokens)
        loop.step()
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


def decode_seconds(engine: Engine, batch: int) -> float:
    with steady_steps(engine, batch) as step:
        return seconds_per_step(step, sizes().steps)


def num_pages(length: int) -> int:
    return math.ceil(length / _PAGE_SIZE)
