"""Sizes the cache, and fits `max_model_len` and `max_num_seqs` to it."""

import bisect
import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..engine.records import Sampler
from . import drafter, programs
from .compile_cache import persistent_cache
from .compiling import jitted, lay_out
from .device import FRACTION_VARIABLES, gpu_memory, host_memory
from .options import DEFAULT_UTILIZATION, RunnerOptions
from .placement import Placement
from .plan import Plan, choose_limits
from .rule_tables import pack_masks
from .tenants import make_room

logger = logging.getLogger("jax_runner")

_CPU_POOL_BYTES = 1 << 30
_CPU_POOL_TOKENS = 1 << 16  # for small models, which would otherwise fill a gigabyte for nothing
_INTERPRETED_POOL_BYTES = 8 << 20  # the interpreter copies the pool on every call
_STATE_SHARE = 0.5  # of the cache's memory that recurrent state takes by default; the rest is for pages and work space
USABLE_SHARE = 0.95  # the rest is left for fragmentation and for autotuning


def fit_to_memory(sketch: Plan, options: RunnerOptions, placement: Placement) -> Plan:
    on_gpu = gpu_memory(placement.device) is not None
    if sketch.spec.groups.is_recurrent:
        sketch = fit_slots(
            sketch,
            options,
            _gpu_share(sketch, options, placement) - total_bytes(sketch.weights) if on_gpu else _CPU_POOL_BYTES,
        )
    _count_blocks(sketch, options, placement)  # so that nothing is compiled for a model that can never fit
    if on_gpu:
        sketch = dataclasses.replace(
            sketch, working_bytes=working_bytes(sketch, functools.partial(_compile_on, placement))
        )
    return fit_to_pool(sketch, options, *_count_blocks(sketch, options, placement))


def fit_slots(sketch: Plan, options: RunnerOptions, spare_bytes: int) -> Plan:
    """Lowers the default of `max_num_seqs` to what the recurrent state leaves room for."""
    if not (slot_bytes := state_bytes_of(sketch) // sketch.limits.max_num_seqs):
        return sketch
    share = _STATE_SHARE if sketch.limits.windows or options.kv_cache_memory_bytes is None else 1
    most_seqs = max(1, int((options.kv_cache_memory_bytes or spare_bytes) * share) // slot_bytes)
    limits, dispatcher = choose_limits(sketch.config, sketch.spec, options, most_seqs)
    return dataclasses.replace(sketch, limits=limits, dispatcher=dispatcher)


def fit_to_pool(sketch: Plan, options: RunnerOptions, num_blocks: int, source: str) -> Plan:
    """`source` says what decided the number of blocks."""
    if not sketch.limits.windows:
        return sketch
    limits, wanted_len = dataclasses.replace(sketch.limits, num_blocks=num_blocks), sketch.limits.max_model_len
    capacity = bisect.bisect_right(range(1, wanted_len + 1), limits.num_pages, key=limits.pages_needed)
    if capacity < (options.max_model_len or 1):
        needs = f"max_model_len={wanted_len}" if options.max_model_len else "a request"
        raise ValueError(
            f"{needs} can never fit the KV cache: {source} gives {num_blocks} blocks of {block_bytes_of(sketch):,} "
            f"bytes, which hold {capacity} tokens"
        )
    if capacity < wanted_len:
        logger.warning("max_model_len is lowered from %d to %d, which the KV cache can hold", wanted_len, capacity)
    limits = dataclasses.replace(limits, max_model_len=capacity)
    return dataclasses.replace(sketch, limits=limits, is_shortened=capacity < wanted_len)


def total_bytes(arrays: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def block_bytes_of(sketch: Plan) -> int:
    """0 for a model without attention."""
    return total_bytes((sketch.cache.pages, sketch.cache.draft_pages)) // max(1, sketch.limits.num_blocks)


def state_bytes_of(sketch: Plan) -> int:
    """The recurrent state of all slots."""
    return total_bytes(sketch.cache.states)


def fixed_bytes_of(sketch: Plan) -> int:
    """All but the pages."""
    arrays = sketch.weights, sketch.draft_weights, sketch.cache.states, sketch.cache.adapters, sketch.state
    return total_bytes(arrays) + sketch.working_bytes


def blocks_given(sketch: Plan, options: RunnerOptions) -> tuple[int | None, str]:
    """The pool's size, if the user gave one, and the option that did."""
    if (blocks := options.num_gpu_blocks_override) is not None:
        return blocks, f"num_gpu_blocks_override={blocks}"
    if (size := options.kv_cache_memory_bytes) is None:
        return None, ""
    if size < (state_bytes := state_bytes_of(sketch)):
        raise ValueError(
            f"kv_cache_memory_bytes={size} is less than the {state_bytes:,} bytes of recurrent state "
            f"for max_num_seqs={sketch.limits.max_num_seqs}"
        )
    return (size - state_bytes) // max(1, block_bytes_of(sketch)), f"kv_cache_memory_bytes={size}"


def _count_blocks(sketch: Plan, options: RunnerOptions, placement: Placement) -> tuple[int, str]:
    """How many blocks the pool gets, and what decided that."""
    block_bytes, on_gpu = block_bytes_of(sketch), gpu_memory(placement.device) is not None
    weights, fixed_bytes = (sketch.weights, sketch.draft_weights), fixed_bytes_of(sketch)

    given_blocks, source = blocks_given(sketch, options)
    utilization = options.gpu_memory_utilization or DEFAULT_UTILIZATION
    if given_blocks is not None:
        needed = fixed_bytes + given_blocks * block_bytes
        available = _make_room(sketch, placement, needed) if on_gpu else placement.least(host_memory())
    else:
        needed, source = fixed_bytes + block_bytes, f"gpu_memory_utilization={utilization}"
        available = (
            _gpu_share(sketch, options, placement) if on_gpu else int(utilization * placement.least(host_memory()))
        )
    if needed > available:
        raise ValueError(
            f"with {source}, the engine needs {_gib(needed)} and has {_gib(available)}: the weights take "
            f"{_gib(total_bytes(weights))}, and state and work space {_gib(fixed_bytes - total_bytes(weights))} "
            f"for max_num_seqs={sketch.limits.max_num_seqs} and max_model_len={sketch.limits.max_model_len}"
        )
    if given_blocks is not None or not block_bytes:
        return given_blocks or 0, source
    fitting_blocks = (available - fixed_bytes) // block_bytes
    return fitting_blocks if on_gpu else min(fitting_blocks, _modest_blocks(sketch, options)), source


def _modest_blocks(sketch: Plan, options: RunnerOptions) -> int:
    """On a CPU, other programs need the memory too. The pool grows past its default only for a length asked for."""
    limits, pool_bytes = (
        sketch.limits,
        _CPU_POOL_BYTES - min(state_bytes_of(sketch), int(_CPU_POOL_BYTES * _STATE_SHARE)),
    )
    if sketch.spec.groups.is_interpreted:
        pool_bytes = _INTERPRETED_POOL_BYTES
    blocks = min(
        pool_bytes // block_bytes_of(sketch), -(-max(_CPU_POOL_TOKENS, limits.max_model_len) // limits.page_size)
    )
    return max(blocks, -(-limits.pages_needed(options.max_model_len or 1) // len(limits.windows)))


def _gpu_share(sketch: Plan, options: RunnerOptions, placement: Placement) -> int:
    """The bytes that the whole engine may take."""
    memory = gpu_memory(placement.device)
    assert memory is not None
    share = int((options.gpu_memory_utilization or DEFAULT_UTILIZATION) * placement.least(memory.card))
    free = _make_room(sketch, placement, int(share * USABLE_SHARE))
    if options.gpu_memory_utilization is not None and free < int(share * USABLE_SHARE):
        raise ValueError(
            f"gpu_memory_utilization={options.gpu_memory_utilization} asks for {_gib(share)}, and JAX has {_gib(free)} "
            f"free; lower it, or raise {FRACTION_VARIABLES[0]} before JAX starts"
        )
    return int(min(share, free) * USABLE_SHARE)


def _make_room(sketch: Plan, placement: Placement, wanted: int) -> int:
    """As `make_room`, but weights that are there already count as room for themselves."""
    loaded = total_bytes(sketch.shapes) * sketch.is_loaded
    return loaded + placement.least(min(make_room(device, wanted - loaded) for device in placement.devices))


def _compile_on(placement: Placement, program: Any, *arguments: Any) -> Any:
    if placement.mesh is None:
        sharding = jax.device_put(np.int32(0), placement.device).sharding
        arguments = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
        )
    with persistent_cache():
        return program.lower(*arguments).compile()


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


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
