"""Times the programs that follow the model's: the head with each sampler, and the logprobs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ....engine.params import SamplingParams
from ....engine.records import SamplerKind
from ....entrypoints.assembly import Engine
from ....runner.step.model_outputs import LastHiddenStates
from ...shapes import SHAPES
from ..worker import CheckTask, Result, Timer, task
from .dummy_engine import dummy_engine, engine_loop, num_pages
from .measuring import capability, seconds_per_call

_SETTINGS: dict[SamplerKind, dict[str, Any]] = {
    SamplerKind.GREEDY: {"temperature": 0},
    SamplerKind.RANDOM: {"temperature": 0.8, "min_p": 0.05},
    SamplerKind.FILTERED: {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
}
_PENALTIES: dict[str, Any] = {"repetition_penalty": 1.1, "frequency_penalty": 0.1}


def time_samplers(model: str, has_processors: bool) -> Iterator[CheckTask]:
    row_counts = (1, 32, 256) if capability() else (2,)
    most_rows = max(row_counts)
    max_model_len = SHAPES[model]["max_position_embeddings"]  # the default
    engine = dummy_engine(
        model,
        hf_overrides={"num_hidden_layers": 1},  # only its head is timed
        attention_backend="xla",
        max_model_len=max_model_len,
        max_num_seqs=most_rows,
        token_buckets=[most_rows],
        num_gpu_blocks_override=max(most_rows, num_pages(max_model_len)),
    )
    for sampler in SamplerKind:
        name = sampler.name.lower() + (" with penalties" if has_processors else "")
        for rows in row_counts:
            yield task(f"{name}, {rows} rows", _time_sampler, engine, rows, sampler, has_processors)
            if sampler is SamplerKind.GREEDY and not has_processors:
                yield task(f"logprobs, {rows} rows", _time_logprobs, engine, rows)


@contextlib.contextmanager
def _requests_in_every_slot(engine: Engine, sampler: SamplerKind, has_processors: bool) -> Iterator[LastHiddenStates]:
    """Puts real settings on the device, and yields random hidden states to sample from."""
    runner = engine.runner
    loop = engine_loop(engine)
    num_slots = runner.limits.max_num_seqs
    params = SamplingParams(ignore_eos=True, **_SETTINGS[sampler], **(_PENALTIES if has_processors else {}))
    request_ids = [str(index) for index in range(num_slots)]
    for index, request_id in enumerate(request_ids):
        loop.add_request(request_id, {"prompt_token_ids": [index]}, params)
    loop.step()
    last = runner.dummy_run(runner.dispatcher.buckets[-1])
    hidden = jax.random.normal(jax.random.key(0), last.hidden.shape, last.hidden.dtype)
    slots = jnp.arange(num_slots, dtype=last.slots.dtype)
    # Placed like the model's own results, so that these are the programs that a step runs.
    try:
        yield jax.device_put(last._replace(hidden=hidden, slots=slots), runner.placement.device)
    finally:
        loop.abort_request(request_ids)
    loop.step()  # waits for the step in flight


def _time_sampler(
    engine: Engine, rows: int, sampler: SamplerKind, has_processors: bool, wants_logprobs: bool = False
) -> Timer:
    arguments = rows, sampler, has_processors, wants_logprobs
    with _requests_in_every_slot(engine, sampler, has_processors) as last:
        jax.block_until_ready(engine.runner.sample(last, *arguments))  # compiles

    def timer() -> Result:
        with _requests_in_every_slot(engine, sampler, has_processors) as last:
            return {"ms": 1e3 * seconds_per_call(engine.runner.sample, last, *arguments)}

    return timer


def _time_logprobs(engine: Engine, rows: int) -> Timer:
    """Times what the logprobs add to the greedy sampler, since their program reads a sampler's logits."""
    alone = _time_sampler(engine, rows, SamplerKind.GREEDY, has_processors=False)
    together = _time_sampler(engine, rows, SamplerKind.GREEDY, has_processors=False, wants_logprobs=True)

    def timer() -> Result:
        with_greedy = together()["ms"]
        return {"ms": with_greedy - alone()["ms"], "ms_with_greedy": with_greedy}

    return timer
