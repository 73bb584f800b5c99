"""Sizes the KV cache, and fits `max_model_len` to it."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..engine.records import Sampler
from . import programs
from .compile_cache import persistent_cache
from .device import FRACTION_VARIABLES, gpu_memory, host_memory
from .options import DEFAULT_UTILIZATION, RunnerOptions
from .plan import Plan
from .tenants import make_room

logger = logging.getLogger("jax_runner")

_CPU_POOL_BYTES = 1 << 30
_CPU_POOL_TOKENS = 1 << 16  # for small models, which would otherwise fill a gigabyte for nothing
_INTERPRETED_POOL_BYTES = 8 << 20  # the interpreter copies the pool on every call
USABLE_SHARE = 0.95  # the rest is left for fragmentation and for autotuning


def fit_to_memory(draft: Plan, options: RunnerOptions, device: jax.Device) -> Plan:
    if gpu_memory(device) is not None:
        draft = dataclasses.replace(draft, working_bytes=working_bytes(draft, functools.partial(_compile_on, device)))
    return fit_to_pool(draft, options, *_count_pages(draft, options, device))


def fit_to_pool(draft: Plan, options: RunnerOptions, num_pages: int, source: str) -> Plan:
    """`source` says what decided the number of pages."""
    page_size, wanted_len = draft.limits.page_size, draft.limits.max_model_len
    capacity = num_pages * page_size
    if capacity < (options.max_model_len or 1):
        needs = f"max_model_len={wanted_len}" if options.max_model_len else "a request"
        raise ValueError(
            f"{needs} can never fit the KV cache: {source} gives {num_pages} blocks of {page_bytes_of(draft):,} bytes, "
            f"which hold {capacity} tokens"
        )
    limits = dataclasses.replace(draft.limits, num_pages=num_pages, max_model_len=min(capacity, wanted_len))
    if (window := draft.config.sliding_window) is not None and window < limits.max_model_len:
        raise ValueError(
            f"this model's sliding_window={window} is shorter than max_model_len={limits.max_model_len}, "
            f"which is not supported yet; pass max_model_len={window} or less"
        )
    if capacity < wanted_len:
        logger.warning("max_model_len is lowered from %d to %d, which the KV cache can hold", wanted_len, capacity)
    return dataclasses.replace(draft, limits=limits, is_shortened=capacity < wanted_len)


def total_bytes(arrays: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def page_bytes_of(draft: Plan) -> int:
    return total_bytes(jax.eval_shape(draft.new_cache)) // draft.limits.num_pages


def pages_given(draft: Plan, options: RunnerOptions) -> tuple[int | None, str]:
    """The pool's size, if the user gave one, and the option that did."""
    if (pages := options.num_gpu_blocks_override) is not None:
        return pages, f"num_gpu_blocks_override={pages}"
    if (size := options.kv_cache_memory_bytes) is not None:
        return size // page_bytes_of(draft), f"kv_cache_memory_bytes={size}"
    return None, ""


def _count_pages(draft: Plan, options: RunnerOptions, device: jax.Device) -> tuple[int, str]:
    """How many pages the pool gets, and what decided that."""
    page_bytes, on_gpu = page_bytes_of(draft), gpu_memory(device) is not None
    weights, _, state, _ = draft.model_arguments(draft.dispatcher.buckets[-1])
    fixed_bytes = total_bytes((weights, state)) + draft.working_bytes

    given_pages, source = pages_given(draft, options)
    utilization = options.gpu_memory_utilization or DEFAULT_UTILIZATION
    if given_pages is not None:
        needed = fixed_bytes + given_pages * page_bytes
        available = make_room(device, needed) if on_gpu else host_memory()
    else:
        needed, source = fixed_bytes + page_bytes, f"gpu_memory_utilization={utilization}"
        available = _gpu_share(options, device) if on_gpu else int(utilization * host_memory())
    if needed > available:
        raise ValueError(
            f"with {source}, the engine needs {_gib(needed)} and has {_gib(available)}: the weights take "
            f"{_gib(total_bytes(weights))}, and state and work space {_gib(fixed_bytes - total_bytes(weights))}"
        )
    if given_pages is not None:
        return given_pages, source
    fitting_pages = (available - fixed_bytes) // page_bytes
    return fitting_pages if on_gpu else min(fitting_pages, _modest_pages(draft, options)), source


def _modest_pages(draft: Plan, options: RunnerOptions) -> int:
    """On a CPU, other programs need the memory too. The pool grows past its default only for a length asked for."""
    page_size, pool_bytes = draft.limits.page_size, _CPU_POOL_BYTES
    if draft.spec.attention.interpret:
        pool_bytes = _INTERPRETED_POOL_BYTES
    pages = min(pool_bytes // page_bytes_of(draft), -(-max(_CPU_POOL_TOKENS, draft.limits.max_model_len) // page_size))
    return max(pages, -(-(options.max_model_len or 1) // page_size))


def _gpu_share(options: RunnerOptions, device: jax.Device) -> int:
    """The bytes that the whole engine may take."""
    memory = gpu_memory(device)
    assert memory is not None
    share = int((options.gpu_memory_utilization or DEFAULT_UTILIZATION) * memory.card)
    free = make_room(device, int(share * USABLE_SHARE))
    if options.gpu_memory_utilization is not None and free < int(share * USABLE_SHARE):
        raise ValueError(
            f"gpu_memory_utilization={options.gpu_memory_utilization} asks for {_gib(share)}, and JAX has {_gib(free)} "
            f"free; lower it, or raise {FRACTION_VARIABLES[0]} before JAX starts"
        )
    return int(min(share, free) * USABLE_SHARE)


def _compile_on(device: jax.Device, program: Any, *arguments: Any) -> Any:
    sharding = jax.device_put(np.int32(0), device).sharding
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments)
    with persistent_cache():
        return program.lower(*shapes).compile()


def working_bytes(draft: Plan, compile_program: Callable[..., Any]) -> int:
    """What the largest programs need beside their arguments, as the compiler reports it, for any size of pool."""
    spec, limits = draft.spec, draft.limits
    bucket = draft.dispatcher.dispatch([limits.max_num_batched_tokens], has_prefill=True).bucket
    total = 0

    def measure(program: Any, *arguments: Any) -> Any:
        nonlocal total
        compiled = compile_program(program, *arguments)
        sizes = compiled.memory_analysis()
        # With overlap, two steps' results are alive at once.
        total += sizes.temp_size_in_bytes + 2 * (sizes.output_size_in_bytes - sizes.alias_size_in_bytes)
        return compiled.out_info

    weights, *others = draft.model_arguments(bucket)
    _, state, last, states = measure(programs.jitted(programs.run_model, spec, bucket), weights, *others)
    sampler = programs.jitted(programs.sample_tokens, spec, limits.max_num_seqs, Sampler.FILTERED)
    _, tokens, logits = measure(sampler, weights, state, last)
    measure(programs.jitted(programs.score_tokens, spec, limits.max_num_seqs), logits, tokens)
    measure(programs.jitted(programs.score_prompts, spec, bucket), weights, states)
    return total


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
