"""Counts the memory that an engine's programs need beside their arguments.

Compiling them all would take minutes, so each function is compiled at the top of its ladder: its arrays grow with its
rows, and the sampler with logits processors and filters has every array of the others. One row is the exception, since
XLA has other products for a vector, which may copy a weight to float32. So a rung of one row is compiled too.

A program's temporaries are freed as it is launched, so a device holds one program's at a time. There is room for the
two largest, which leaves a margin for the programs that aren't compiled. tests/runner/test_work_space.py compiles all.
"""

import collections
import math
from collections.abc import Callable
from typing import Any

import jax

from ...engine.records import SamplerKind
from ..plan import RunnerPlan
from ..step.encoder import run_encoder
from ..step.forward import run_model
from ..step.pooling import pack_pooling, pool_rows
from ..step.processor_tables import pack_masks
from ..step.program import Program, jitted, lay_out
from ..step.sampler import prompt_logprobs, sample_tokens, sample_with_processors, token_logprobs

_STEPS_IN_FLIGHT = 2  # with async_scheduling, two steps' results are alive at once


def total_bytes(arrays: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def mask_shape(sketch: RunnerPlan, rows: int) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: pack_masks({}, rows * sketch.spec.decode_query_len, sketch.config.vocab_size))


def working_bytes(sketch: RunnerPlan, compile_program: Callable[..., Any]) -> int:
    """What any step needs beside the programs' arguments, as the compiler reports it, for any size of pool."""
    # By the part of a step: it runs one program of each part at most.
    temp_bytes: dict[str, int] = collections.defaultdict(int)
    result_bytes: dict[str, int] = collections.defaultdict(int)

    def measure(part: str, program: Program, static: tuple[Any, ...], *arrays: Any) -> Any:
        compiled = compile_program(jitted(program, sketch.spec, *static), *lay_out(program, sketch.spec, *arrays))
        sizes = compiled.memory_analysis()
        temp_bytes[part] = max(temp_bytes[part], sizes.temp_size_in_bytes)
        result_bytes[part] = max(result_bytes[part], sizes.output_size_in_bytes - sizes.alias_size_in_bytes)
        return compiled.out_info

    weights = sketch.weights
    largest = {bucket.kind: bucket for bucket in sketch.dispatcher.buckets}
    one_token = [bucket for bucket in sketch.dispatcher.buckets if bucket.num_input_tokens == 1]
    for bucket in dict.fromkeys([largest["mixed"], *one_token]):
        _, state, _, last, states = measure("model", run_model, (bucket,), *sketch.model_arguments(bucket))
        if states is not None and sketch.config.generates:
            measure("prompt logprobs", prompt_logprobs, (bucket,), weights, states)
    if sketch.proposer is not None:
        for bucket in dict.fromkeys([*largest.values(), *one_token]):
            for call in sketch.proposer.dummy_calls(bucket)[-1:]:
                measure(call.program.name, call.program, call.static, *sketch.proposer_arguments(call))
    upload_bytes = 0
    for num_clips in sketch.dispatcher.encoder_clips[-1:]:
        arrays = sketch.encoder_arguments(num_clips)
        measure("encoder", run_encoder, (num_clips,), *arrays)
        upload_bytes += total_bytes(arrays[-1])

    rows = sketch.limits.max_num_seqs
    if sketch.config.pooler is not None:
        measure("pooler", pool_rows, (rows,), weights, last, jax.eval_shape(lambda: pack_pooling([], rows)))
    if sketch.config.generates:
        arrays = weights, state, last, sketch.processor_tables, mask_shape(sketch, rows)
        _, _, tokens, logits = measure("sampler", sample_with_processors, (rows, SamplerKind.FILTERED), *arrays)
        measure("token logprobs", token_logprobs, (rows,), logits, tokens)
        if rows > 1 and sketch.spec.decode_query_len == 1:
            measure("sampler", sample_tokens, (1, SamplerKind.GREEDY), weights, state, last)
        upload_bytes += total_bytes(mask_shape(sketch, rows))

    step_bytes = sum(result_bytes.values()) + _tapped_bytes(sketch) + upload_bytes
    return _lazy_bytes(sketch) + _STEPS_IN_FLIGHT * step_bytes + sum(sorted(temp_bytes.values())[-2:])


def _tapped_bytes(sketch: RunnerPlan) -> int:
    """A tapped program is its bucket's own, but for the states that it returns."""
    num_layers = range(1, len(sketch.config.layers) + 1)
    num_states = max(count * sketch.dispatcher.most_tapped_tokens(count) for count in num_layers)
    return total_bytes(jax.ShapeDtypeStruct((num_states, sketch.config.hidden_size), sketch.config.dtype))


def _lazy_bytes(sketch: RunnerPlan) -> int:
    """What is made when it is first needed: the processors' tables, the open masks, and an adapter's upload."""
    allow_all_masks = [mask_shape(sketch, rows) for rows in sketch.dispatcher.sampler_rows]
    for_samplers = (sketch.processor_tables, allow_all_masks) if sketch.config.generates else ()
    return total_bytes((for_samplers, sketch.lora_layout.shapes(1)))
