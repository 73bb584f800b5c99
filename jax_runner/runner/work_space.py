"""Counts the memory that an engine's programs need beside their arguments."""

import math
from collections.abc import Callable
from typing import Any

import jax

from ..engine.records import Sampler
from . import drafter, programs
from .compiling import jitted, lay_out
from .plan import Plan
from .rule_tables import pack_masks


def total_bytes(arrays: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def working_bytes(sketch: Plan, compile_program: Callable[..., Any]) -> int:
    """What the largest programs need beside their arguments, as the compiler reports it, for any size of pool."""
    spec, limits = sketch.spec, sketch.limits
    bucket = sketch.dispatcher.dispatch([limits.max_num_batched_tokens], has_prefill=True).bucket
    total = total_bytes(sketch.rules)  # they are made when they are first needed

    def measure(function: Callable[..., Any], static: tuple[Any, ...], *arguments: Any) -> Any:
        nonlocal total
        compiled = compile_program(jitted(function, spec, *static), *lay_out(function, spec, static, *arguments))
        sizes = compiled.memory_analysis()
        # With overlap, two steps' results are alive at once.
        total += sizes.temp_size_in_bytes + 2 * (sizes.output_size_in_bytes - sizes.alias_size_in_bytes)
        return compiled.out_info

    weights, rows = sketch.weights, limits.max_num_seqs
    _, state, last, states = measure(programs.run_model, (bucket,), *sketch.model_arguments(bucket))
    masks = pack_masks({}, rows * spec.decode_query_len, sketch.config.vocab_size)
    sampling = weights, state, last, sketch.rules, masks
    _, tokens, logits = measure(programs.sample_adjusted_tokens, (rows, Sampler.FILTERED), *sampling)
    measure(programs.score_tokens, (rows,), logits, tokens)
    measure(programs.score_prompts, (bucket,), weights, states)
    if limits.num_drafts:
        widest = [one for one in sketch.dispatcher.buckets if one.kind == "decode"][-1]
        measure(drafter.propose, (widest,), sketch.draft_weights, *sketch.model_arguments(widest)[1:])
    if spec.draft_model is not None:
        measure(drafter.follow_prefill, (bucket,), sketch.draft_weights, *sketch.model_arguments(bucket)[1:])
    return total
