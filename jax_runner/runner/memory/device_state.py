"""What an engine keeps on its devices: weights, cache, snapshots, request state and adapters.

Engines take turns on a GPU. When a notebook runs `llm = LLM(...)` again, the old engine lives until the new one is
built, and holds nearly all the memory. So an engine that finds too little offloads the idle ones, and an offloaded
engine is restored when it is next used.
"""

import contextlib
import threading
import weakref
from typing import NamedTuple

import jax

from ...compilation.threads import compiler_threads
from ...sampling.logits_processors import ProcessorTables
from ..device import allocator
from ..device.startup import check_not_forked
from ..distributed.partitions import BY_DEVICE, BY_REPLICA
from ..distributed.placement import Placement, engine_jax_config
from ..lora.tables import LoadedTables
from ..plan import RunnerPlan
from ..step.adapters import LoRAStacks
from ..step.cache_groups import Cache, RecurrentStates
from ..step.request_state import RequestState
from .weight_store import WeightStore
from .work_space import total_bytes


class Buffers(NamedTuple):
    """What every step donates and gets back."""

    cache: Cache
    state: RequestState


class DeviceState:
    def __init__(
        self, plan: RunnerPlan, weights: WeightStore, draft_weights: WeightStore | None, placement: Placement
    ) -> None:
        self.weights = weights
        self.devices = placement.devices
        self.is_evicted = False
        self.buffers: Buffers | None = None  # None while a launch has them: if it never returns, they count as lost
        self.snapshots: RecurrentStates = {}  # apart from the cache, so that no model program takes them
        self.lora: LoRAStacks = {}
        self.lora_tables = LoadedTables(plan.lora_layout, placement)
        self.processor_tables: ProcessorTables | None = None  # None until a step needs them
        self.allow_all_masks: dict[int, jax.Array] = {}  # by rows, grammar masks that allow every token
        self._lock = threading.RLock()
        self._plan = plan
        self._placement = placement
        self._draft_store = draft_weights
        self._stores = [weights] if draft_weights is None else [weights, draft_weights]
        self._is_closed = False
        self.restore()
        if not placement.has_peers:  # one of several processes can't offload alone
            _offloadable.add(self)

    @property
    def lock(self) -> threading.RLock:
        check_not_forked()  # every use starts here; in a forked child, another thread's hold would never end
        return self._lock

    @property
    def draft_weights(self) -> list[jax.Array]:
        return [] if self._draft_store is None else self._draft_store.leaves

    @property
    def is_intact(self) -> bool:
        """Whether the buffers are there. They aren't after a sleep, an offload or a launch that failed."""
        return self.buffers is not None

    def check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("this LLM is closed")

    def check_weights(self) -> None:
        for store in self._stores:
            store.check()

    def take_buffers(self) -> Buffers:
        """Hands the buffers to a launch, which donates them and must put the new ones in `buffers`."""
        buffers = self.buffers
        assert buffers is not None, "restore() must follow a failed launch"
        self.buffers = None
        return buffers

    def take_processor_tables(self) -> ProcessorTables:
        """Hands the tables to a launch, which must put the new ones back. They are allocated at their first use."""
        tables = self.processor_tables
        self.processor_tables = None
        if tables is None:
            tables = self._placement.zeros(self._plan.processor_tables, BY_REPLICA)
        return tables

    def drop_buffers(self) -> None:
        buffers = self.buffers, self.snapshots
        self._forget_buffers()
        with contextlib.suppress(RuntimeError):
            jax.block_until_ready(buffers)  # memory is freed only once the steps that use it have ended

    def drop_weights(self) -> None:
        """Frees the weights. No update can bring a draft model's back, so those are offloaded to the host."""
        self.weights.drop()
        if self._draft_store is not None and not self._placement.has_peers:
            self._draft_store.offload()

    def restore(self) -> None:
        """Allocates empty buffers and brings back offloaded weights, offloading other engines if need be."""
        self.check_open()
        self._forget_buffers()
        plan = self._plan
        offloaded = sum(store.offloaded_bytes for store in self._stores) // plan.shards.local.config.num_shards
        needed = plan.working_bytes + total_bytes((plan.cache, plan.snapshots, plan.state, plan.lora)) + offloaded
        # Enough free bytes nearly always do. Asking for one block at once would evict engines that fit side by side.
        for in_one_block in (False, True):
            # While a program compiles, the autotuner holds arrays that may be in the way.
            with compiler_threads.paused() if in_one_block else contextlib.nullcontext():
                for device in self.devices:
                    make_room(device, needed, self, in_one_block)
                if self._allocate():
                    self.is_evicted = False
                    return
            if offloaded:
                self.offload(weights_too=True)  # the weights that just came back might split the free block
        memory = allocator.gpu_memory(self._placement.device)
        found = "" if memory is None else f"; {memory.free:,} are free, and {memory.contiguous:,} of them in one block"
        raise RuntimeError(
            f"the GPU has no room for this LLM's cache and work space of {needed:,} bytes{found}. Free other arrays, "
            "or build it with a smaller cache"
        )

    def offload(self, weights_too: bool) -> None:
        """Frees the cache, and perhaps moves the weights to the host, unless another thread is using them."""
        if self.lock.acquire(blocking=False):
            try:
                self.is_evicted = True
                self.drop_buffers()
                for store in self._stores if weights_too else ():
                    store.offload()
            finally:
                self.lock.release()

    def close(self) -> None:
        _offloadable.discard(self)
        self._is_closed = True
        self._forget_buffers()
        for store in self._stores:
            store.close()

    def _forget_buffers(self) -> None:
        self.buffers = None
        self.snapshots = {}
        self.lora = {}
        self.lora_tables.clear()
        self.processor_tables = None
        self.allow_all_masks = {}

    def _allocate(self) -> bool:
        """Puts the weights and empty buffers on the devices. Returns False if the allocator has no room."""
        try:
            with engine_jax_config():
                for store in self._stores:
                    store.reload()
                shapes = self._plan.cache
                cache = self._placement.empty(shapes._replace(draft_pages=None), BY_DEVICE)
                # After a prefix hit, a draft model may read a position that only its target has written.
                cache = cache._replace(draft_pages=self._placement.zeros(shapes.draft_pages, BY_DEVICE))
                snapshots = self._placement.zeros(self._plan.snapshots, BY_DEVICE)
                lora = self._placement.zeros(self._plan.lora, BY_DEVICE)
                state = self._placement.zeros(self._plan.state, BY_REPLICA)
                jax.block_until_ready((cache, snapshots, lora, state))  # a failure may show only then
                self.snapshots = snapshots
                self.lora = lora
                self.buffers = Buffers(cache, state)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not allocator.is_exhausted(error):
                raise
        return self.is_intact


_offloadable: weakref.WeakSet[DeviceState] = weakref.WeakSet()


def make_room(device: jax.Device, wanted: int, keep: DeviceState | None = None, in_one_block: bool = False) -> None:
    """Offloads engines other than `keep`, their caches first, until `wanted` bytes are free or none is left."""

    def has_room() -> bool:
        memory = allocator.gpu_memory(device)
        return memory is None or (memory.contiguous if in_one_block else memory.free) >= wanted

    for weights_too in (False, True):
        for other in list(_offloadable):
            if other is not keep and device in other.devices and not has_room():
                other.offload(weights_too)
