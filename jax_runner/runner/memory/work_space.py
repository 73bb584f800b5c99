"""Counts the memory that an engine's programs need beside their arguments.

Compiling them all would take minutes, so only the largest of each part of a step is compiled: its arrays grow with its
rows, and the sampler with logits processors and filters has every array of the others. One row is the exception, since
XLA has other products for a vector, which may copy a weight to float32. So programs of one row are compiled too.

A program's temporaries are freed as it is launched, so a device holds one program's at a time. There is room for the
two largest, which leaves a margin for the programs that aren't compiled. tests/runner/test_work_space.py compiles all.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..plan import RunnerPlan
from ..programs import arguments_of, largest_programs, mask_shape, programs_of_bucket
from ..step.encoder import run_encoder
from ..step.program import ProgramKey
from ..step.sampler import sample_tokens, sample_with_processors, sampler_keys

_STEPS_IN_FLIGHT = 2  # with async_scheduling, two steps' results are alive at once


def total_bytes(arrays: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def sizing_programs(sketch: RunnerPlan) -> list[ProgramKey]:
    keys = largest_programs(sketch)
    for bucket in sketch.dispatcher.buckets:
        if bucket.num_input_tokens == 1:
            keys += programs_of_bucket(sketch, bucket)
    if sketch.config.generates and sketch.dispatcher.sampler_rows[0] * sketch.spec.decode_query_len == 1:
        keys.append(sampler_keys(sketch.spec, 1)[0])
    return list(dict.fromkeys(keys))


def working_bytes(sketch: RunnerPlan, compile_all: Callable[[Sequence[ProgramKey]], Sequence[Any]]) -> int:
    """What any step needs beside the programs' arguments, as the compiler reports it, for any size of pool."""
    # By the part of a step: it runs one program of each part at most.
    temp_bytes: dict[str, int] = collections.defaultdict(int)
    result_bytes: dict[str, int] = collections.defaultdict(int)
    upload_bytes = 0
    keys = sizing_programs(sketch)
    for key, compiled in zip(keys, compile_all(keys), strict=True):
        part = (sample_with_processors if key.program is sample_tokens else key.program).name
        sizes = compiled.memory_analysis()
        temp_bytes[part] = max(temp_bytes[part], sizes.temp_size_in_bytes)
        result_bytes[part] = max(result_bytes[part], sizes.output_size_in_bytes - sizes.alias_size_in_bytes)
        if key.program in (run_encoder, sample_with_processors):  # they take clips and masks
            upload_bytes += total_bytes(arguments_of(sketch, key)[-1])

    step_bytes = sum(result_bytes.values()) + _tapped_bytes(sketch) + upload_bytes
    return _lazy_bytes(sketch) + _STEPS_IN_FLIGHT * step_bytes + sum(sorted(temp_bytes.values())[-2:])


def _tapped_bytes(sketch: RunnerPlan) -> int:
    """A tapped program is its bucket's own, but for the states that it returns."""
    num_layers = range(1, len(sketch.config.layers) + 1)
    num_states = max(count * sketch.dispatcher.most_tapped_tokens(count) for count in num_layers)
    return total_bytes(jax.ShapeDtypeStruct((num_states, sketch.config.hidden_size), sketch.config.dtype))


def _lazy_bytes(sketch: RunnerPlan) -> int:
    """What is made when it is first needed: the processors' tables, the open masks, and an adapter's upload.

    Adapters' own embeddings and heads are counted apart, in sizing.py, since they get only what is spare.
    """
    allow_all_masks = [mask_shape(sketch, rows) for rows in sketch.dispatcher.sampler_rows]
    for_samplers = (sketch.processor_tables, allow_all_masks) if sketch.config.generates else ()
    small_tables = [sketch.lora_layout.small_table_shapes()] * sketch.limits.max_loras
    return total_bytes((for_samplers, sketch.lora_layout.shapes(1), small_tables))
