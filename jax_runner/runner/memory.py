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
from . import programs
from .compile_cache import persistent_cache
from .device import FRACTION_VARIABLES, gpu_memory, host_memory
from .options import DEFAULT_UTILIZATION, RunnerOptions
from .plan import Plan, draft_plan
from .tenants import make_room

logger = logging.getLogger("jax_runner")

_CPU_POOL_BYTES = 1 << 30
_CPU_POOL_TOKENS = 1 << 16  # for small models, which would otherwise fill a gigabyte for nothing
_INTERPRETED_POOL_BYTES = 8 << 20  # the interpreter copies the pool on every call
_STATE_SHARE = 0.5  # of the cache's memory that recurrent state takes by default; the rest is for pages and work space
USABLE_SHARE = 0.95  # the rest is left for fragmentation and for autotuning


def fit_to_memory(draft: Plan, options: RunnerOptions, device: jax.Device) -> Plan:
    on_gpu = gpu_memory(device) is not None
    if draft.spec.groups.is_recurrent:
        draft = fit_slots(
            draft,
            options,
            _gpu_share(draft, options, device) - total_bytes(draft.shapes) if on_gpu else _CPU_POOL_BYTES,
        )
    _count_blocks(draft, options, device)  # so that nothing is compiled for a model that can never fit
    if on_gpu:
        draft = dataclasses.replace(draft, working_bytes=working_bytes(draft, functools.partial(_compile_on, device)))
    return fit_to_pool(draft, options, *_count_blocks(draft, options, device))


def fit_slots(draft: Plan, options: RunnerOptions, spare_bytes: int) -> Plan:
    """Lowers the default of `max_num_seqs` to what the recurrent state leaves room for."""
    if not (slot_bytes := state_bytes_of(draft) // draft.limits.max_num_seqs):
        return draft
    share = _STATE_SHARE if draft.limits.windows or options.kv_cache_memory_bytes is None else 1
    most_seqs = max(1, int((options.kv_cache_memory_bytes or spare_bytes) * share) // slot_bytes)
    fitted = draft_plan(draft.shapes, options, draft.spec.groups, draft.spec.platform, most_seqs)
    return dataclasses.replace(draft, limits=fitted.limits, dispatcher=fitted.dispatcher)


def fit_to_pool(draft: Plan, options: RunnerOptions, num_blocks: int, source: str) -> Plan:
    """`source` says what decided the number of blocks."""
    if not draft.limits.windows:
        return draft
    limits, wanted_len = dataclasses.replace(draft.limits, num_blocks=num_blocks), draft.limits.max_model_len
    capacity = bisect.bisect_right(range(1, wanted_len + 1), limits.num_pages, key=limits.pages_needed)
    if capacity < (options.max_model_len or 1):
        needs = f"max_model_len={wanted_len}" if options.max_model_len else "a request"
        raise ValueError(
            f"{needs} can never fit the KV cache: {source} gives {num_blocks} blocks of {block_bytes_of(draft):,} "
            f"bytes, which hold {capacity} tokens"
        )
    if capacity < wanted_len:
        logger.warning("max_model_len is lowered from %d to %d, which the KV cache can hold", wanted_len, capacity)
    limits = dataclasses.replace(limits, max_model_len=capacity)
    return dataclasses.replace(draft, limits=limits, is_shortened=capacity < wanted_len)


def total_bytes(arrays: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def block_bytes_of(draft: Plan) -> int:
    """0 for a model without attention."""
    return total_bytes(jax.eval_shape(draft.new_cache).pages) // max(1, draft.limits.num_blocks)


def state_bytes_of(draft: Plan) -> int:
    """The recurrent state of all slots."""
    return total_bytes(jax.eval_shape(draft.new_cache).states)


def blocks_given(draft: Plan, options: RunnerOptions) -> tuple[int | None, str]:
    """The pool's size, if the user gave one, and the option that did."""
    if (blocks := options.num_gpu_blocks_override) is not None:
        return blocks, f"num_gpu_blocks_override={blocks}"
    if (size := options.kv_cache_memory_bytes) is None:
        return None, ""
    if size < (state_bytes := state_bytes_of(draft)):
        raise ValueError(
            f"kv_cache_memory_bytes={size} is less than the {state_bytes:,} bytes of recurrent state "
            f"for max_num_seqs={draft.limits.max_num_seqs}"
        )
    return (size - state_bytes) // max(1, block_bytes_of(draft)), f"kv_cache_memory_bytes={size}"


def _count_blocks(draft: Plan, options: RunnerOptions, device: jax.Device) -> tuple[int, str]:
    """How many blocks the pool gets, and what decided that."""
    block_bytes, on_gpu = block_bytes_of(draft), gpu_memory(device) is not None
    weights, cache, state, _ = draft.model_arguments(draft.dispatcher.buckets[-1])
    fixed_bytes = total_bytes((weights, cache.states, state)) + draft.working_bytes

    given_blocks, source = blocks_given(draft, options)
    utilization = options.gpu_memory_utilization or DEFAULT_UTILIZATION
    if given_blocks is not None:
        needed = fixed_bytes + given_blocks * block_bytes
        available = _make_room(draft, device, needed) if on_gpu else host_memory()
    else:
        needed, source = fixed_bytes + block_bytes, f"gpu_memory_utilization={utilization}"
        available = _gpu_share(draft, options, device) if on_gpu else int(utilization * host_memory())
    if needed > available:
        raise ValueError(
            f"with {source}, the engine needs {_gib(needed)} and has {_gib(available)}: the weights take "
            f"{_gib(total_bytes(weights))}, and state and work space {_gib(fixed_bytes - total_bytes(weights))} "
            f"for max_num_seqs={draft.limits.max_num_seqs} and max_model_len={draft.limits.max_model_len}"
        )
    if given_blocks is not None or not block_bytes:
        return given_blocks or 0, source
    fitting_blocks = (available - fixed_bytes) // block_bytes
    return fitting_blocks if on_gpu else min(fitting_blocks, _modest_blocks(draft, options)), source


def _modest_blocks(draft: Plan, options: RunnerOptions) -> int:
    """On a CPU, other programs need the memory too. The pool grows past its default only for a length asked for."""
    limits, pool_bytes = draft.limits, _CPU_POOL_BYTES - min(state_bytes_of(draft), int(_CPU_POOL_BYTES * _STATE_SHARE))
    if draft.spec.groups.is_interpreted:
        pool_bytes = _INTERPRETED_POOL_BYTES
    blocks = min(
        pool_bytes // block_bytes_of(draft), -(-max(_CPU_POOL_TOKENS, limits.max_model_len) // limits.page_size)
    )
    return max(blocks, -(-limits.pages_needed(options.max_model_len or 1) // len(limits.windows)))


def _gpu_share(draft: Plan, options: RunnerOptions, device: jax.Device) -> int:
    """The bytes that the whole engine may take."""
    memory = gpu_memory(device)
    assert memory is not None
    share = int((options.gpu_memory_utilization or DEFAULT_UTILIZATION) * memory.card)
    free = _make_room(draft, device, int(share * USABLE_SHARE))
    if options.gpu_memory_utilization is not None and free < int(share * USABLE_SHARE):
        raise ValueError(
            f"gpu_memory_utilization={options.gpu_memory_utilization} asks for {_gib(share)}, and JAX has {_gib(free)} "
            f"free; lower it, or raise {FRACTION_VARIABLES[0]} before JAX starts"
        )
    return int(min(share, free) * USABLE_SHARE)


def _make_room(draft: Plan, device: jax.Device, wanted: int) -> int:
    """As `make_room`, but weights that are there already count as room for themselves."""
    loaded = total_bytes(draft.shapes) * draft.is_loaded
    return loaded + make_room(device, wanted - loaded)


def _compile_on(device: jax.Device, program: Any, *arguments: Any) -> Any:
    sharding = jax.device_put(np.int32(0), device).sharding
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments)
    with persistent_cache():
        return program.lower(*shapes).compile()


def working_bytes(draft: Plan, compile_program: Callable[..., Any]) -> int:
    """What the largest programs need beside their arguments, as the compiler reports it, for any size of pool."""
    spec, limits = draft.spec, draft.limits
    bucket = draft.dispatcher.dispatch([limits.max_num_batched_tokens], has_prefill=True).bucket
    rules = jax.eval_shape(draft.new_rules)  # they are made when they are first needed
    total = total_bytes(rules)

    def measure(program: Any, *arguments: Any) -> Any:
        nonlocal total
        compiled = compile_program(program, *arguments)
        sizes = compiled.memory_analysis()
        # With overlap, two steps' results are alive at once.
        total += sizes.temp_size_in_bytes + 2 * (sizes.output_size_in_bytes - sizes.alias_size_in_bytes)
        return compiled.out_info

    weights, *others = draft.model_arguments(bucket)
    _, state, last, states = measure(programs.jitted(programs.run_model, spec, bucket), weights, *others)
    sampler = programs.jitted(programs.sample_adjusted_tokens, spec, limits.max_num_seqs, Sampler.FILTERED)
    _, tokens, logits = measure(sampler, weights, state, last, rules)
    measure(programs.jitted(programs.score_tokens, spec, limits.max_num_seqs), logits, tokens)
    measure(programs.jitted(programs.score_prompts, spec, bucket), weights, states)
    return total


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
