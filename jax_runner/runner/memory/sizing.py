"""Sizes the cache, and fits `max_model_len` and `max_num_seqs` to it."""

import bisect
import dataclasses
import logging
import math
from typing import Any, NamedTuple

import jax

from ...attention.paged.cache import addressable_size
from ...config.engine import DEFAULT_UTILIZATION, EngineConfig
from ...engine.records import Limits
from ...models.lora.targets import EMBEDDING
from ..compiled_programs import CompiledPrograms
from ..device import allocator
from ..device.startup import host_memory
from ..distributed.placement import Placement
from ..plan import RunnerPlan, choose_limits
from .tenants import make_room
from .work_space import total_bytes, working_bytes

logger = logging.getLogger("jax_runner")

_CPU_POOL_BYTES = 1 << 30
_CPU_POOL_TOKENS = 1 << 16  # for small models, which would otherwise fill a gigabyte for nothing
_INTERPRETED_POOL_BYTES = 8 << 20  # the interpreter copies the pool on every call
_STATE_SHARE = 0.5  # of the cache's memory that recurrent state takes by default; the rest is for pages and work space
_SNAPSHOT_SHARE = 0.25  # of the memory that the slots' state leaves
_SNAPSHOTS_PER_SLOT = 4  # the most that are of use: a request keeps three, and may share a prefix
_FEW_SNAPSHOTS = 16  # for the siblings of the prompts that a step starts
_LONG_ENOUGH = 1 << 15  # snapshots may shorten a default max_model_len to this, unless the cache's size was given
_FIRST_TABLES_SHARE = 0.25  # of the cache's memory that may be set aside for one adapter's own embedding and head
_TABLES_SHARE = 0.1  # and for those of several
_SIZE_BITS = 10  # that are kept of an engine's bytes, which loses at most 0.2% of them
USABLE_SHARE = 0.95  # the rest is left for fragmentation and for autotuning


class TooLittleMemory(ValueError):
    def __init__(self, message: str, missing_bytes: int) -> None:
        super().__init__(message)
        self.missing_bytes = missing_bytes

    def __reduce__(self) -> Any:
        return type(self), (str(self), self.missing_bytes)


class _Room(NamedTuple):
    free: int
    largest_block: int


def claim_share(options: EngineConfig, placement: Placement) -> None:
    """Comes before an engine's first allocation. On a GPU that JAX hasn't used yet, it takes the share in one piece."""
    if options.has_cache_size or allocator.gpu_memory(placement.device) is None:
        return
    share = _share(options, placement)
    unused = [device for device in placement.devices if allocator.is_unused(device)]
    left = placement.least(min((allocator.unclaimed_bytes(device) for device in unused), default=share))
    # A reservation of up to JAX's own size is made whole or not at all. A larger one shrinks to what there is.
    needed = min(share, allocator.JAX_DEFAULT_FRACTION * placement.least(_memory_of(placement.device).card))
    if options.gpu_memory_utilization is not None and left < needed:
        raise ValueError(
            f"gpu_memory_utilization={options.gpu_memory_utilization} asks for {_gib(share)}, and other processes "
            f"have left {_gib(left)}; lower it"
        )
    for device in unused:
        allocator.reserve(device, int(share * USABLE_SHARE))


def fit_to_memory(sketch: RunnerPlan, options: EngineConfig, placement: Placement) -> RunnerPlan:
    if allocator.gpu_memory(placement.device) is None:
        return _fit_to_host(sketch, options, placement)
    if options.has_cache_size:
        return _fit_given_cache(sketch, options, placement)
    return _fit_to_share(sketch, options, placement)


def fit_slots(sketch: RunnerPlan, options: EngineConfig, spare_bytes: int) -> RunnerPlan:
    """Lowers the default of `max_num_seqs` to what the recurrent state leaves room for."""
    if not (slot_bytes := state_bytes_of(sketch) // sketch.limits.max_num_seqs):
        return sketch
    share = _STATE_SHARE if sketch.limits.windows or options.kv_cache_memory_bytes is None else 1
    most_seqs = max(1, int((options.kv_cache_memory_bytes or spare_bytes) * share) // slot_bytes)
    # Where memory is what limits the slots, some of them give way to snapshots.
    wanted_seqs = options.max_num_seqs or min(most_seqs, sketch.limits.max_num_seqs)
    num_given_up = 0 if options.max_num_seqs else max(0, wanted_seqs - math.ceil(most_seqs * (1 - _SNAPSHOT_SHARE)))
    limits, dispatcher = choose_limits(sketch.config, sketch.spec, options, wanted_seqs - num_given_up)
    limits = dataclasses.replace(limits, num_snapshots=num_given_up)
    return dataclasses.replace(sketch, limits=limits, dispatcher=dispatcher)


def bytes_on_empty_card(options: EngineConfig, card_bytes: int) -> int:
    """What `fit_to_memory` would find available there."""
    share = card_bytes * (options.gpu_memory_utilization or DEFAULT_UTILIZATION)
    return int(share) if options.has_cache_size else _usable_bytes(share)


def fit_to_bytes(sketch: RunnerPlan, options: EngineConfig, available: int) -> RunnerPlan:
    """Sizes the pool so that the whole engine takes at most this much. Raises ValueError if it can't."""
    sketch = _fit_snapshots(_fit_lora_tables(sketch, options, available), options, available)
    return _fit_to_pool(sketch, options, *_count_blocks(sketch, options, available))


def _fit_lora_tables(sketch: RunnerPlan, options: EngineConfig, available: int) -> RunnerPlan:
    """Leaves room for adapters' own embeddings and heads. It comes from what is spare, so the engine still fits."""
    layout = sketch.lora_layout
    if not sketch.limits.max_loras:
        return sketch
    table_bytes = total_bytes(layout.table_shapes()[EMBEDDING][0])
    num_tables = max(0, available - _least_bytes(sketch, options)) // table_bytes
    if not options.has_cache_size:  # they take from the pages, but not from those of the longest request
        limits = sketch.limits
        spare_bytes = available - fixed_bytes_of(sketch)
        length = options.max_model_len or min(limits.max_model_len, _LONG_ENOUGH)
        kept_bytes = _blocks_for(limits, length) * block_bytes_of(sketch) if limits.windows else 0
        first_bytes = min(layout.max_large_tables * table_bytes, spare_bytes * _FIRST_TABLES_SHARE)
        room = min(max(first_bytes, spare_bytes * _TABLES_SHARE), spare_bytes - kept_bytes)
        num_tables = max(0, int(room)) // table_bytes
    layout = layout.with_room_for(num_tables)
    set_aside = layout.num_table_owners * layout.max_large_tables * table_bytes
    return dataclasses.replace(sketch, lora_layout=layout, working_bytes=sketch.working_bytes + set_aside)


def _fit_snapshots(
    sketch: RunnerPlan, options: EngineConfig, available: int, most_bytes: float = math.inf
) -> RunnerPlan:
    """Snapshots of the recurrent state get a share of what is spare, so they never keep an engine from fitting."""
    num_from_slots = sketch.limits.num_snapshots
    limits = dataclasses.replace(sketch.limits, num_snapshots=0)
    sketch = dataclasses.replace(sketch, limits=limits)
    if not (slot_bytes := state_bytes_of(sketch) // limits.max_num_seqs):
        return sketch
    spare_bytes = available - fixed_bytes_of(sketch)
    if options.num_gpu_blocks_override is not None or not limits.windows:
        snapshot_bytes = (available - _least_bytes(sketch, options)) * _SNAPSHOT_SHARE
        if options.num_gpu_blocks_override is None and options.kv_cache_memory_bytes is not None:
            most_bytes = min(most_bytes, options.kv_cache_memory_bytes - state_bytes_of(sketch))
    else:  # they take from the pages, but not from those of the longest request
        length = options.max_model_len or min(limits.max_model_len, _LONG_ENOUGH)
        if options.kv_cache_memory_bytes is not None:
            spare_bytes = options.kv_cache_memory_bytes - state_bytes_of(sketch)
            length = limits.max_model_len
        snapshot_bytes = spare_bytes * _SNAPSHOT_SHARE
        most_bytes = min(most_bytes, spare_bytes - _blocks_for(limits, length) * block_bytes_of(sketch))
    num_spare = int(min(snapshot_bytes, most_bytes)) // slot_bytes
    num_snapshots = min(_most_snapshots(limits, options), max(num_from_slots, num_spare))
    return dataclasses.replace(sketch, limits=dataclasses.replace(limits, num_snapshots=num_snapshots))


def _most_snapshots(limits: Limits, options: EngineConfig) -> int:
    if not options.enable_prefix_caching:
        return _FEW_SNAPSHOTS
    # Whoever counts out the blocks may need the rest of the card.
    per_slot = _SNAPSHOTS_PER_SLOT if options.num_gpu_blocks_override is None else 1
    return max(_FEW_SNAPSHOTS, per_slot * limits.max_num_seqs)


def _fit_to_pool(sketch: RunnerPlan, options: EngineConfig, num_blocks: int, source: str) -> RunnerPlan:
    """`source` says what decided the number of blocks."""
    if not sketch.limits.windows:
        return sketch
    if (addressable := _addressable_blocks(sketch, num_blocks)) < num_blocks:
        logger.warning(
            "the cache is lowered from %d blocks to %d, since Triton can't address an FP8 cache of 4 to 8 GiB",
            num_blocks,
            addressable,
        )
        num_blocks = addressable
    limits = dataclasses.replace(sketch.limits, num_blocks=num_blocks)
    wanted_len = sketch.limits.max_model_len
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


def _addressable_blocks(sketch: RunnerPlan, num_blocks: int) -> int:
    cache = sketch.cache
    pools = [(sketch.spec.groups, cache.pages)]
    if sketch.spec.draft_model is not None:
        pools.append((sketch.spec.draft_model.groups, cache.draft_pages))
    block_sizes = [
        (pool.keys.size // sketch.limits.num_blocks, spec.attention)
        for groups, pool in pools
        if pool is not None
        for spec in groups.paged.values()
    ]
    # From the smallest, since lowering the count for one pool can only bring a larger one into that range.
    for block_size, config in sorted(block_sizes, key=lambda pair: pair[0]):
        num_blocks = addressable_size(config, num_blocks * block_size) // block_size
    return num_blocks


def block_bytes_of(sketch: RunnerPlan) -> int:
    """0 for a model without attention."""
    return total_bytes((sketch.cache.pages, sketch.cache.draft_pages)) // max(1, sketch.limits.num_blocks)


def state_bytes_of(sketch: RunnerPlan) -> int:
    """The recurrent state of all slots."""
    return total_bytes(sketch.cache.states)


def fixed_bytes_of(sketch: RunnerPlan) -> int:
    """All but the pages."""
    arrays = sketch.weights, sketch.draft_weights, sketch.cache.states, sketch.snapshots, sketch.lora, sketch.state
    return total_bytes(arrays) + sketch.working_bytes


def _blocks_given(sketch: RunnerPlan, options: EngineConfig) -> tuple[int | None, str]:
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
    page_bytes = size - state_bytes - total_bytes(sketch.snapshots)
    return page_bytes // max(1, block_bytes_of(sketch)), f"kv_cache_memory_bytes={size}"


def _fit_to_host(sketch: RunnerPlan, options: EngineConfig, placement: Placement) -> RunnerPlan:
    sketch = fit_slots(sketch, options, _CPU_POOL_BYTES)
    available = placement.least(host_memory())
    if not options.has_cache_size:
        available = int(available * (options.gpu_memory_utilization or DEFAULT_UTILIZATION))
    modest_bytes = _CPU_POOL_BYTES * _STATE_SHARE if options.kv_cache_memory_bytes is None else math.inf
    sketch = _fit_snapshots(sketch, options, available, modest_bytes)
    num_blocks, source = _count_blocks(sketch, options, available)
    if num_blocks and not options.has_cache_size:
        num_blocks = min(num_blocks, _modest_blocks(sketch, options))
    return _fit_to_pool(sketch, options, num_blocks, source)


def _fit_given_cache(sketch: RunnerPlan, options: EngineConfig, placement: Placement) -> RunnerPlan:
    """The engine takes what it needs, and no share."""
    spare_bytes = 0  # for recurrent state, unless the given bytes cover that too
    if sketch.spec.groups.is_recurrent and options.kv_cache_memory_bytes is None:
        share = _share(options, placement)
        _make_room(sketch, placement, int(share * USABLE_SHARE))
        spare_bytes = int(min(share, _room(sketch, placement).free) * USABLE_SHARE) - total_bytes(sketch.weights)
    sketch = fit_slots(sketch, options, spare_bytes)

    def available(sketch: RunnerPlan) -> int:
        _make_room(sketch, placement, _least_bytes(sketch, options))
        return _room(sketch, placement).free

    # This raises before anything is reserved or compiled for a model that can never fit.
    _count_blocks(sketch, options, available(sketch))
    _reserve(sketch, placement, _least_bytes(sketch, options))
    sketch = _with_work_space(sketch, placement)
    return fit_to_bytes(sketch, options, available(sketch))


def _fit_to_share(sketch: RunnerPlan, options: EngineConfig, placement: Placement) -> RunnerPlan:
    """The whole engine goes in one block, since free bytes that lie apart may have no place for the cache's arrays."""
    utilization = options.gpu_memory_utilization
    share = _share(options, placement)
    usable = int(share * USABLE_SHARE)
    _make_room(sketch, placement, usable, in_one_block=True)
    if utilization is not None and (free := _room(sketch, placement).free) < usable:
        raise ValueError(
            f"gpu_memory_utilization={utilization} asks for {_gib(share)}, and JAX has {_gib(free)} free; lower it, "
            f"or start the process again with a larger {allocator.FRACTION_VARIABLES[0]}"
        )
    _reserve(sketch, placement, usable)  # before the autotuner's arrays take regions of their own

    def available() -> int:
        return _usable_bytes(min(share, _room(sketch, placement).largest_block))

    sketch = fit_slots(sketch, options, available() - total_bytes(sketch.weights))
    _count_blocks(sketch, options, available())  # so that nothing is compiled for a model that can never fit
    sketch = _with_work_space(sketch, placement)
    if utilization is not None and (block := _room(sketch, placement).largest_block) < usable:
        logger.warning(
            "gpu_memory_utilization=%s asks for %s, and JAX has only %s in one block, so the cache is smaller",
            utilization,
            _gib(share),
            _gib(block),
        )
    return fit_to_bytes(sketch, options, available())


def _usable_bytes(size: float) -> int:
    """It is rounded, since programs are compiled for the pool's size, and a few stray arrays must not change that."""
    usable = int(size * USABLE_SHARE)
    return usable - usable % (1 << max(0, usable.bit_length() - _SIZE_BITS))


def _least_bytes(sketch: RunnerPlan, options: EngineConfig) -> int:
    """With the blocks that were given, or else with one."""
    given_blocks, _ = _blocks_given(sketch, options)
    return fixed_bytes_of(sketch) + (1 if given_blocks is None else given_blocks) * block_bytes_of(sketch)


def _count_blocks(sketch: RunnerPlan, options: EngineConfig, available: int) -> tuple[int, str]:
    """How many blocks the pool gets of the bytes that the whole engine may take, and what decided that."""
    given_blocks, source = _blocks_given(sketch, options)
    source = source or f"gpu_memory_utilization={options.gpu_memory_utilization or DEFAULT_UTILIZATION}"
    fixed_bytes = fixed_bytes_of(sketch)
    if (needed := _least_bytes(sketch, options)) > available:
        weight_bytes = total_bytes((sketch.weights, sketch.draft_weights))
        raise TooLittleMemory(
            f"with {source}, the engine needs {_gib(needed)} and has {_gib(available)}: the weights take "
            f"{_gib(weight_bytes)}, and state and work space {_gib(fixed_bytes - weight_bytes)} "
            f"for max_num_seqs={sketch.limits.max_num_seqs} and max_model_len={sketch.limits.max_model_len}",
            missing_bytes=needed - available,
        )
    if given_blocks is not None:
        return given_blocks, source
    block_bytes = block_bytes_of(sketch)
    return (available - fixed_bytes) // block_bytes if block_bytes else 0, source


def _modest_blocks(sketch: RunnerPlan, options: EngineConfig) -> int:
    """On a CPU, other programs need the memory too. The pool grows past its default only for a length asked for."""
    limits = sketch.limits
    pool_bytes = _CPU_POOL_BYTES - min(state_bytes_of(sketch), int(_CPU_POOL_BYTES * _STATE_SHARE))
    if sketch.spec.groups.is_interpreted:
        pool_bytes = _INTERPRETED_POOL_BYTES
    blocks = min(
        pool_bytes // block_bytes_of(sketch), -(-max(_CPU_POOL_TOKENS, limits.max_model_len) // limits.page_size)
    )
    return max(blocks, _blocks_for(limits, options.max_model_len or 1))


def _blocks_for(limits: Limits, length: int) -> int:
    return -(-limits.pages_needed(length) // len(limits.windows))


def _memory_of(device: jax.Device) -> allocator.GpuMemory:
    memory = allocator.gpu_memory(device)
    assert memory is not None
    return memory


def _share(options: EngineConfig, placement: Placement) -> int:
    card = placement.least(_memory_of(placement.device).card)
    return int((options.gpu_memory_utilization or DEFAULT_UTILIZATION) * card)


def _loaded_bytes(sketch: RunnerPlan) -> int:
    """Weights that are on the device already, and so count as room for themselves."""
    return total_bytes(sketch.shapes) if sketch.is_loaded else 0


def _room(sketch: RunnerPlan, placement: Placement) -> _Room:
    """On the engine's fullest device."""
    memories = [_memory_of(device) for device in placement.devices]
    free = placement.least(min(memory.free for memory in memories))
    largest_block = placement.least(min(memory.largest_block for memory in memories))
    return _Room(free + _loaded_bytes(sketch), largest_block + _loaded_bytes(sketch))


def _make_room(sketch: RunnerPlan, placement: Placement, wanted: int, in_one_block: bool = False) -> None:
    for device in placement.devices:
        make_room(device, wanted - _loaded_bytes(sketch), in_one_block=in_one_block)


def _reserve(sketch: RunnerPlan, placement: Placement, wanted: int) -> None:
    for device in placement.devices:
        allocator.reserve(device, wanted - _loaded_bytes(sketch))


def _with_work_space(sketch: RunnerPlan, placement: Placement) -> RunnerPlan:
    return dataclasses.replace(sketch, working_bytes=working_bytes(sketch, CompiledPrograms(sketch, placement).get_all))


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
