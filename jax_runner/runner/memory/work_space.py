"""Counts the memory that an engine's programs need beside their arguments.

Compiling every program would take minutes, so only `sizing_programs` are compiled. The sampler with logits processors
and filters stands for the other samplers, since it has every array that they have.

A program's temporaries are freed as it is launched, so a device holds one program's at a time. There is room for the
two largest, which leaves a margin for the programs that aren't compiled. tests/runner/test_work_space.py compiles all.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..plan import RunnerPlan
from ..programs import arguments_of, mask_shape, sizing_programs
from ..step.program import ProgramKey
from ..step.sampler import sample_tokens, sample_with_processors

_STEPS_IN_FLIGHT = 2  # with async_scheduling, two steps' results are alive at once


def total_bytes(arrays: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def working_bytes(plan: RunnerPlan, compile_all: Callable[[Sequence[ProgramKey]], Sequence[Any]]) -> int:
    """Returns the bytes that any step needs beside its arguments, by the compiler's count, for any size of pool."""
    # These are by the part of a step, which runs at most one program of each part.
    temp_bytes: dict[str, int] = collections.defaultdict(int)
    result_bytes: dict[str, int] = collections.defaultdict(int)
    upload_bytes = 0
    keys = sizing_programs(plan)
    for key, compiled in zip(keys, compile_all(keys), strict=True):
        part = (sample_with_processors if key.program is sample_tokens else key.program).name
        sizes = compiled.memory_analysis()
        temp_bytes[part] = max(temp_bytes[part], sizes.temp_size_in_bytes)
        result_bytes[part] = max(result_bytes[part], sizes.output_size_in_bytes - sizes.alias_size_in_bytes)
        if (upload := key.program.large_upload) is not None:
            upload_bytes += total_bytes(arguments_of(plan, key)[list(key.program.arrays).index(upload)])

    step_bytes = sum(result_bytes.values()) + _tapped_bytes(plan) + upload_bytes
    return _lazy_bytes(plan) + _STEPS_IN_FLIGHT * step_bytes + sum(sorted(temp_bytes.values())[-2:])


def _tapped_bytes(plan: RunnerPlan) -> int:
    """Returns the most bytes of inner layers' states that one step returns."""
    num_layers = range(1, len(plan.config.layers) + 1)
    num_states = max(count * plan.dispatcher.most_tapped_tokens(count) for count in num_layers)
    return total_bytes(jax.ShapeDtypeStruct((num_states, plan.config.hidden_size), plan.config.dtype))


def _lazy_bytes(plan: RunnerPlan) -> int:
    """Returns the bytes allocated at first use: the processors' tables, allow-all masks and an adapter's upload.

    Adapters' own embeddings and heads are counted apart, in sizing.py, since they get only what is spare.
    """
    allow_all_masks = [mask_shape(plan, rows) for rows in plan.dispatcher.sampler_rows]
    for_samplers = (plan.processor_tables, allow_all_masks) if plan.config.generates else ()
    small_tables = [plan.lora_layout.small_table_shapes()] * plan.limits.max_loras
    return total_bytes((for_samplers, plan.lora_layout.shapes(1), small_tables))
