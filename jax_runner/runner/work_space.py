"""Counts the memory that an engine's programs need beside their arguments.

Compiling them all would take minutes, so each function is compiled at the top of its ladder: its arrays grow with its
rows, and the sampler that adjusts and filters has every array of the others. One row is the exception, since XLA
has other products for a vector, which may copy a weight to float32. So a rung of one row is compiled too.

A program's temporaries are freed as it is launched, so a device holds one program's at a time. There is room for the
two largest, which leaves a margin for the programs that aren't compiled. tests/runner/test_work_space.py compiles all.
"""

import collections
import math
from collections.abc import Callable
from typing import Any

import jax

from ..engine.records import Sampler
from . import drafter, programs
from .compiling import jitted, lay_out
from .plan import Plan
from .rule_tables import pack_masks

_STEPS_IN_FLIGHT = 2  # with overlap, two steps' results are alive at once


def total_bytes(arrays: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def mask_shape(sketch: Plan, rows: int) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: pack_masks({}, rows * sketch.spec.decode_query_len, sketch.config.vocab_size))


def working_bytes(sketch: Plan, compile_program: Callable[..., Any]) -> int:
    """What any step needs beside the programs' arguments, as the compiler reports it, for any size of pool."""
    # By the part of a step: it runs one program of each part at most.
    temp_bytes: dict[str, int] = collections.defaultdict(int)
    result_bytes: dict[str, int] = collections.defaultdict(int)

    def measure(part: str, function: Callable[..., Any], static: tuple[Any, ...], *arguments: Any) -> Any:
        program = jitted(function, sketch.spec, *static)
        compiled = compile_program(program, *lay_out(function, sketch.spec, static, *arguments))
        sizes = compiled.memory_analysis()
        temp_bytes[part] = max(temp_bytes[part], sizes.temp_size_in_bytes)
        result_bytes[part] = max(result_bytes[part], sizes.output_size_in_bytes - sizes.alias_size_in_bytes)
        return compiled.out_info

    weights = sketch.weights
    decode = [bucket for bucket in sketch.dispatcher.buckets if bucket.kind == "decode"]
    mixed = [bucket for bucket in sketch.dispatcher.buckets if bucket.kind == "mixed"]
    one_token = [bucket for bucket in sketch.dispatcher.buckets if bucket.num_input_tokens == 1]
    for bucket in dict.fromkeys([mixed[-1], *one_token]):
        _, state, last, states = measure("model", programs.run_model, (bucket,), *sketch.model_arguments(bucket))
        if states is not None:
            measure("prompt logprobs", programs.score_prompts, (bucket,), weights, states)
    if sketch.limits.num_drafts:
        _, *arguments = sketch.model_arguments(decode[-1])
        measure("proposer", drafter.propose, (decode[-1],), sketch.draft_weights, *arguments)
    if sketch.spec.draft_model is not None:
        for bucket in dict.fromkeys([mixed[-1], *one_token]):
            _, *arguments = sketch.model_arguments(bucket)
            measure("draft prefill", drafter.follow_prefill, (bucket,), sketch.draft_weights, *arguments)

    rows = sketch.limits.max_num_seqs
    sampling = weights, state, last, sketch.rules, mask_shape(sketch, rows)
    _, tokens, logits = measure("sampler", programs.sample_adjusted_tokens, (rows, Sampler.FILTERED), *sampling)
    measure("token logprobs", programs.score_tokens, (rows,), logits, tokens)
    if rows > 1 and sketch.spec.decode_query_len == 1:
        measure("sampler", programs.sample_tokens, (1, Sampler.GREEDY), weights, state, last)

    step_bytes = sum(result_bytes.values()) + _tapped_bytes(sketch) + total_bytes(mask_shape(sketch, rows))
    return _lazy_bytes(sketch) + _STEPS_IN_FLIGHT * step_bytes + sum(sorted(temp_bytes.values())[-2:])


def _tapped_bytes(sketch: Plan) -> int:
    """A tapped program is its bucket's own, but for the states that it returns."""
    num_layers = range(1, len(sketch.config.layers) + 1)
    num_states = max(count * sketch.dispatcher.most_tapped_tokens(count) for count in num_layers)
    return total_bytes(jax.ShapeDtypeStruct((num_states, sketch.config.hidden_size), sketch.config.dtype))


def _lazy_bytes(sketch: Plan) -> int:
    """What is made when it is first needed: the rules, the masks that allow everything, and an adapter's upload."""
    free_masks = [mask_shape(sketch, rows) for rows in sketch.dispatcher.sampler_rows]
    return total_bytes((sketch.rules, free_masks, sketch.adapter_shapes))
