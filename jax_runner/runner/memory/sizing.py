"""Sizes the cache, and fits `max_model_len` and `max_num_seqs` to it.

Each `fit_` function takes a plan whose pool has one block, and returns it with more of its sizes settled. An engine's
budget is `gpu_memory_utilization` of a card.
"""

import bisect
import dataclasses
import logging
import math
from typing import Any, NamedTuple

import jax

from ...config.engine import DEFAULT_UTILIZATION, EngineConfig
from ...engine.records import Limits
from ...models.lora.targets import EMBEDDING
from ..compiled_programs import CompiledPrograms
from ..device import allocator
from ..device.startup import host_memory
from ..distributed.placement import Placement
from ..plan import RunnerPlan, choose_limits
from .device_state import make_room
from .work_space import total_bytes, working_bytes

logger = logging.getLogger("jax_runner")

_CPU_POOL_BYTES = 1 << 30
_CPU_POOL_TOKENS = 1 << 16  # for small models, which would otherwise fill a gigabyte for nothing
_INTERPRETED_POOL_BYTES = 8 << 20  # the interpreter copies the pool on every call
_STATE_FRACTION = 0.5  # the part of the cache's memory that recurrent state takes by default
_SNAPSHOT_FRACTION = 0.25  # of the memory that the slots' state leaves
_SNAPSHOTS_PER_SLOT = 4  # the most that are of use: a request keeps three, and may share a prefix
_FEW_SNAPSHOTS = 16  # enough for the `n` completions that share the prompts of one step
_LEAST_DEFAULT_LEN = 1 << 15  # snapshots may shorten a default max_model_len to this, unless the cache's size was given
_FIRST_TABLES_FRACTION = 0.25  # of the cache's memory that one adapter's own embedding and head may take
_TABLES_FRACTION = 0.1  # of the cache's memory that may be set aside for several adapters' together
_SIZE_BITS = 10  # an engine's bytes are rounded down to this many significant bits, which loses at most 0.2%
USABLE_FRACTION = 0.95  # the rest is left for fragmentation and for autotuning


class TooLittleMemory(ValueError):
    def __init__(self, message: str, missing_bytes: int) -> None:
        super().__init__(message)
        self.missing_bytes = missing_bytes

    def __reduce__(self) -> Any:
        return type(self), (str(self), self.missing_bytes)


class _FreeBytes(NamedTuple):
    free: int
    largest_block: int


def reserve_budget(options: EngineConfig, placement: Placement) -> None:
    """Reserves an engine's part of each GPU that JAX hasn't used yet, in one block. It precedes any allocation."""
    if options.has_cache_size or allocator.gpu_memory(placement.device) is None:
        return
    budget = _budget_bytes(options, placement)
    unused = [device for device in placement.devices if allocator.is_unused(device)]
    left = placement.least(min((allocator.unclaimed_bytes(device) for device in unused), default=budget))
    # A reservation of up to JAX's own size is made whole or not at all. A larger one shrinks to what there is.
    needed = min(budget, allocator.JAX_DEFAULT_FRACTION * placement.least(_memory_of(placement.device).card))
    if options.gpu_memory_utilization is not None and left < needed:
        raise ValueError(
            f"gpu_memory_utilization={options.gpu_memory_utilization} asks for {_gib(budget)}, and other processes "
            f"have left {_gib(left)}; lower it"
        )
    for device in unused:
        allocator.reserve(device, int(budget * USABLE_FRACTION))


def fit_to_memory(plan: RunnerPlan, options: EngineConfig, placement: Placement) -> RunnerPlan:
    if allocator.gpu_memory(placement.device) is None:
        return _fit_to_host(plan, options, placement)
    if options.has_cache_size:
        return _fit_given_cache(plan, options, placement)
    return _fit_to_budget(plan, options, placement)


def fit_slots(plan: RunnerPlan, options: EngineConfig, spare_bytes: int) -> RunnerPlan:
    """Lowers the default of `max_num_seqs` to what the recurrent state leaves room for."""
    if not (slot_bytes := state_bytes_of(plan) // plan.limits.max_num_seqs):
        return plan
    fraction = _STATE_FRACTION if plan.limits.windows or options.kv_cache_memory_bytes is None else 1
    most_seqs = max(1, int((options.kv_cache_memory_bytes or spare_bytes) * fraction) // slot_bytes)
    # Where memory is what limits the slots, some of them give way to snapshots.
    wanted_seqs = options.max_num_seqs or min(most_seqs, plan.limits.max_num_seqs)
    num_given_up = 0 if options.max_num_seqs else max(0, wanted_seqs - math.ceil(most_seqs * (1 - _SNAPSHOT_FRACTION)))
    limits, dispatcher = choose_limits(plan.config, plan.spec, options, wanted_seqs - num_given_up)
    limits = dataclasses.replace(limits, num_snapshots=num_given_up)
    return dataclasses.replace(plan, limits=limits, dispatcher=dispatcher)


def bytes_on_empty_card(options: EngineConfig, card_bytes: int) -> int:
    """Returns the bytes that `fit_to_memory` would find available on an empty GPU of this size."""
    budget = card_bytes * (options.gpu_memory_utilization or DEFAULT_UTILIZATION)
    return int(budget) if options.has_cache_size else _usable_bytes(budget)


def fit_to_bytes(plan: RunnerPlan, options: EngineConfig, available: int) -> RunnerPlan:
    """Sizes the pool so that the whole engine takes at most this much. Raises ValueError if it can't."""
    plan = _fit_snapshots(_fit_lora_tables(plan, options, available), options, available)
    return _fit_to_pool(plan, options, *_count_blocks(plan, options, available))


def _fit_lora_tables(plan: RunnerPlan, options: EngineConfig, available: int) -> RunnerPlan:
    """Sets spare memory aside for adapters' own embeddings and heads, so that the engine still fits."""
    layout = plan.lora_layout
    if not plan.limits.max_loras:
        return plan
    table_bytes = total_bytes(layout.table_shapes()[EMBEDDING][0])
    num_tables = max(0, available - _least_bytes(plan, options)) // table_bytes
    if not options.has_cache_size:  # the tables take from the pages, but not from the longest request's
        limits = plan.limits
        spare_bytes = available - fixed_bytes_of(plan)
        length = options.max_model_len or min(limits.max_model_len, _LEAST_DEFAULT_LEN)
        kept_bytes = _blocks_for(limits, length) * block_bytes_of(plan) if limits.windows else 0
        first_bytes = min(layout.max_large_tables * table_bytes, spare_bytes * _FIRST_TABLES_FRACTION)
        room = min(max(first_bytes, spare_bytes * _TABLES_FRACTION), spare_bytes - kept_bytes)
        num_tables = max(0, int(room)) // table_bytes
    layout = layout.with_room_for(num_tables)
    set_aside = layout.num_table_owners * layout.max_large_tables * table_bytes
    return dataclasses.replace(plan, lora_layout=layout, working_bytes=plan.working_bytes + set_aside)


def _fit_snapshots(plan: RunnerPlan, options: EngineConfig, available: int, most_bytes: float = math.inf) -> RunnerPlan:
    """Gives snapshots of the recurrent state a fraction of the spare memory, so that the engine still fits."""
    num_from_slots = plan.limits.num_snapshots
    limits = dataclasses.replace(plan.limits, num_snapshots=0)
    plan = dataclasses.replace(plan, limits=limits)
    if not (slot_bytes := state_bytes_of(plan) // limits.max_num_seqs):
        return plan
    spare_bytes = available - fixed_bytes_of(plan)
    if options.num_gpu_blocks_override is not None or not limits.windows:
        snapshot_bytes = (available - _least_bytes(plan, options)) * _SNAPSHOT_FRACTION
        if options.num_gpu_blocks_override is None and options.kv_cache_memory_bytes is not None:
            most_bytes = min(most_bytes, options.kv_cache_memory_bytes - state_bytes_of(plan))
    else:  # snapshots take from the pages, but not from the longest request's
        length = options.max_model_len or min(limits.max_model_len, _LEAST_DEFAULT_LEN)
        if options.kv_cache_memory_bytes is not None:
            spare_bytes = options.kv_cache_memory_bytes - state_bytes_of(plan)
            length = limits.max_model_len
        snapshot_bytes = spare_bytes * _SNAPSHOT_FRACTION
        most_bytes = min(most_bytes, spare_bytes - _blocks_for(limits, length) * block_bytes_of(plan))
    num_spare = int(min(snapshot_bytes, most_bytes)) // slot_bytes
    num_snapshots = min(_most_snapshots(limits, options), max(num_from_slots, num_spare))
    return dataclasses.replace(plan, limits=dataclasses.replace(limits, num_snapshots=num_snapshots))


def _most_snapshots(limits: Limits, options: EngineConfig) -> int:
    if not options.enable_prefix_caching:
        return _FEW_SNAPSHOTS
    # A user who sets the number of blocks may need the rest of the card.
    per_slot = _SNAPSHOTS_PER_SLOT if options.num_gpu_blocks_override is None else 1
    return max(_FEW_SNAPSHOTS, per_slot * limits.max_num_seqs)


def _fit_to_pool(plan: RunnerPlan, options: EngineConfig, num_blocks: int, source: str) -> RunnerPlan:
    """Gives the plan its pool, and lowers `max_model_len` to fit. `source` names the option that sized the pool."""
    if not plan.limits.windows:
        return plan
    limits = dataclasses.replace(plan.limits, num_blocks=num_blocks)
    wanted_len = plan.limits.max_model_len
    capacity = bisect.bisect_right(range(1, wanted_len + 1), limits.num_pages, key=limits.pages_needed)
    if capacity < (options.max_model_len or 1):
        needs = f"max_model_len={wanted_len}" if options.max_model_len else "a request"
        raise ValueError(
            f"{needs} can never fit the KV cache: {source} gives {num_blocks} blocks of {block_bytes_of(plan):,} "
            f"bytes, which hold {capacity} tokens"
        )
    if capacity < wanted_len:
        logger.warning("max_model_len is lowered from %d to %d, which the KV cache can hold", wanted_len, capacity)
    limits = dataclasses.replace(limits, max_model_len=capacity)
    return dataclasses.replace(plan, limits=limits, is_shortened=capacity < wanted_len)


def block_bytes_of(plan: RunnerPlan) -> int:
    """Returns the bytes of one block of the pool, or 0 for a model without attention."""
    return total_bytes((plan.cache.pages, plan.cache.draft_pages)) // max(1, plan.limits.num_blocks)


def state_bytes_of(plan: RunnerPlan) -> int:
    """Returns the bytes of all slots' recurrent state."""
    return total_bytes(plan.cache.states)


def fixed_bytes_of(plan: RunnerPlan) -> int:
    """Returns the bytes of all that an engine holds beside its pages."""
    arrays = plan.weights, plan.draft_weights, plan.cache.states, plan.snapshots, plan.lora, plan.state
    return total_bytes(arrays) + plan.working_bytes


def _blocks_given(plan: RunnerPlan, options: EngineConfig) -> tuple[int | None, str]:
    """Returns the number of blocks that the user asked for, or None, and the option that asked."""
    if (blocks := options.num_gpu_blocks_override) is not None:
        return blocks, f"num_gpu_blocks_override={blocks}"
    if (size := options.kv_cache_memory_bytes) is None:
        return None, ""
    if size < (state_bytes := state_bytes_of(plan)):
        raise ValueError(
            f"kv_cache_memory_bytes={size} is less than the {state_bytes:,} bytes of recurrent state "
            f"for max_num_seqs={plan.limits.max_num_seqs}"
        )
    page_bytes = size - state_bytes - total_bytes(plan.snapshots)
    return page_bytes // max(1, block_bytes_of(plan)), f"kv_cache_memory_bytes={size}"


def _fit_to_host(plan: RunnerPlan, options: EngineConfig, placement: Placement) -> RunnerPlan:
    plan = fit_slots(plan, options, _CPU_POOL_BYTES)
    available = placement.least(host_memory())
    if not options.has_cache_size:
        available = int(available * (options.gpu_memory_utilization or DEFAULT_UTILIZATION))
    most_snapshot_bytes = _CPU_POOL_BYTES * _STATE_FRACTION if options.kv_cache_memory_bytes is None else math.inf
    plan = _fit_snapshots(plan, options, available, most_snapshot_bytes)
    num_blocks, source = _count_blocks(plan, options, available)
    if num_blocks and not options.has_cache_size:
        num_blocks = min(num_blocks, _default_cpu_blocks(plan, options))
    return _fit_to_pool(plan, options, num_blocks, source)


def _fit_given_cache(plan: RunnerPlan, options: EngineConfig, placement: Placement) -> RunnerPlan:
    """Sizes an engine whose cache's size was given. It takes what it needs, and no fixed fraction of the GPU."""
    spare_bytes = 0  # for recurrent state, unless the given bytes cover that too
    if plan.spec.groups.is_recurrent and options.kv_cache_memory_bytes is None:
        budget = _budget_bytes(options, placement)
        _make_room(plan, placement, int(budget * USABLE_FRACTION))
        spare_bytes = int(min(budget, _free_bytes(plan, placement).free) * USABLE_FRACTION) - total_bytes(plan.weights)
    plan = fit_slots(plan, options, spare_bytes)

    def available(plan: RunnerPlan) -> int:
        _make_room(plan, placement, _least_bytes(plan, options))
        return _free_bytes(plan, placement).free

    # This raises before anything is reserved or compiled for a model that can never fit.
    _count_blocks(plan, options, available(plan))
    _reserve(plan, placement, _least_bytes(plan, options))
    plan = _with_work_space(plan, placement)
    return fit_to_bytes(plan, options, available(plan))


def _fit_to_budget(plan: RunnerPlan, options: EngineConfig, placement: Placement) -> RunnerPlan:
    """Sizes an engine by `gpu_memory_utilization`, in one block: scattered free bytes may not fit the cache."""
    utilization = options.gpu_memory_utilization
    budget = _budget_bytes(options, placement)
    usable = int(budget * USABLE_FRACTION)
    _make_room(plan, placement, usable, in_one_block=True)
    if utilization is not None and (free := _free_bytes(plan, placement).free) < usable:
        raise ValueError(
            f"gpu_memory_utilization={utilization} asks for {_gib(budget)}, and JAX has {_gib(free)} free; lower it, "
            f"or start the process again with a larger {allocator.FRACTION_VARIABLES[0]}"
        )
    _reserve(plan, placement, usable)  # before the autotuner's arrays take regions of their own

    def available() -> int:
        return _usable_bytes(min(budget, _free_bytes(plan, placement).largest_block))

    plan = fit_slots(plan, options, available() - total_bytes(plan.weights))
    _count_blocks(plan, options, available())  # so that nothing is compiled for a model that can never fit
    plan = _with_work_space(plan, placement)
    if utilization is not None and (block := _free_bytes(plan, placement).largest_block) < usable:
        logger.warning(
            "gpu_memory_utilization=%s asks for %s, and JAX has only %s in one block, so the cache is smaller",
            utilization,
            _gib(budget),
            _gib(block),
        )
    return fit_to_bytes(plan, options, available())


def _usable_bytes(size: float) -> int:
    """Returns the usable part, rounded so that stray arrays don't change the pool's size and force a recompile."""
    usable = int(size * USABLE_FRACTION)
    return usable - usable % (1 << max(0, usable.bit_length() - _SIZE_BITS))


def _least_bytes(plan: RunnerPlan, options: EngineConfig) -> int:
    """Returns the engine's bytes with the blocks that the user asked for, or else with one block."""
    given_blocks, _ = _blocks_given(plan, options)
    return fixed_bytes_of(plan) + (1 if given_blocks is None else given_blocks) * block_bytes_of(plan)


def _count_blocks(plan: RunnerPlan, options: EngineConfig, available: int) -> tuple[int, str]:
    """Returns how many blocks the pool gets if the whole engine may take these bytes, and the option that decided."""
    given_blocks, source = _blocks_given(plan, options)
    source = source or f"gpu_memory_utilization={options.gpu_memory_utilization or DEFAULT_UTILIZATION}"
    fixed_bytes = fixed_bytes_of(plan)
    if (needed := _least_bytes(plan, options)) > available:
        weight_bytes = total_bytes((plan.weights, plan.draft_weights))
        raise TooLittleMemory(
            f"with {source}, the engine needs {_gib(needed)} and has {_gib(available)}: the weights take "
            f"{_gib(weight_bytes)}, and state and work space {_gib(fixed_bytes - weight_bytes)} "
            f"for max_num_seqs={plan.limits.max_num_seqs} and max_model_len={plan.limits.max_model_len}",
            missing_bytes=needed - available,
        )
    if given_blocks is not None:
        return given_blocks, source
    block_bytes = block_bytes_of(plan)
    return (available - fixed_bytes) // block_bytes if block_bytes else 0, source


def _default_cpu_blocks(plan: RunnerPlan, options: EngineConfig) -> int:
    """Returns a CPU's pool size. Other processes need memory too, so it is small unless `max_model_len` is set."""
    limits = plan.limits
    pool_bytes = _CPU_POOL_BYTES - min(state_bytes_of(plan), int(_CPU_POOL_BYTES * _STATE_FRACTION))
    if plan.spec.groups.is_interpreted:
        pool_bytes = _INTERPRETED_POOL_BYTES
    blocks = min(
        pool_bytes // block_bytes_of(plan), -(-max(_CPU_POOL_TOKENS, limits.max_model_len) // limits.page_size)
    )
    return max(blocks, _blocks_for(limits, options.max_model_len or 1))


def _blocks_for(limits: Limits, length: int) -> int:
    return -(-limits.pages_needed(length) // len(limits.windows))


def _memory_of(device: jax.Device) -> allocator.GpuMemory:
    memory = allocator.gpu_memory(device)
    assert memory is not None
    return memory


def _budget_bytes(options: EngineConfig, placement: Placement) -> int:
    card = placement.least(_memory_of(placement.device).card)
    return int((options.gpu_memory_utilization or DEFAULT_UTILIZATION) * card)


def _loaded_bytes(plan: RunnerPlan) -> int:
    """Returns the bytes of the weights that are on the device already, which need no more room."""
    return total_bytes(plan.shapes) if plan.is_loaded else 0


def _free_bytes(plan: RunnerPlan, placement: Placement) -> _FreeBytes:
    """Returns the bytes that are available to the engine on its fullest device."""
    memories = [_memory_of(device) for device in placement.devices]
    free = placement.least(min(memory.free for memory in memories))
    largest_block = placement.least(min(memory.largest_block for memory in memories))
    return _FreeBytes(free + _loaded_bytes(plan), largest_block + _loaded_bytes(plan))


def _make_room(plan: RunnerPlan, placement: Placement, wanted: int, in_one_block: bool = False) -> None:
    for device in placement.devices:
        make_room(device, wanted - _loaded_bytes(plan), in_one_block=in_one_block)


def _reserve(plan: RunnerPlan, placement: Placement, wanted: int) -> None:
    for device in placement.devices:
        allocator.reserve(device, wanted - _loaded_bytes(plan))


def _with_work_space(plan: RunnerPlan, placement: Placement) -> RunnerPlan:
    return dataclasses.replace(plan, working_bytes=working_bytes(plan, CompiledPrograms(plan, placement).get_all))


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
