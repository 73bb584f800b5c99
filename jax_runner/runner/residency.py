"""What an engine keeps on its devices, and the calling of programs on it."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import jax

from ..sampling.adjust import RuleTables
from . import allocator
from .cache_groups import Cache
from .compile_cache import persistent_cache
from .compiling import BY_DEVICE, BY_REPLICA, jitted
from .placement import Placement, own_settings
from .plan import Plan
from .request_state import RequestState
from .tenants import make_room, tenants
from .weight_store import WeightStore
from .work_space import total_bytes


class Residency:
    def __init__(
        self, plan: Plan, weights: WeightStore, draft_weights: WeightStore | None, placement: Placement
    ) -> None:
        self.plan, self.weights, self.placement = plan, weights, placement
        self.device, self.devices = placement.device, placement.devices
        self.lock = threading.RLock()
        self._stores = [weights] if draft_weights is None else [weights, draft_weights]
        self._programs: dict[tuple[Any, ...], Callable[..., Any]] = {}
        # None while a launch has taken them: if it never returns, they count as lost.
        self._buffers: tuple[Cache, RequestState] | None = None
        self._rules: RuleTables | None = None  # None until a step needs them
        self._free_masks: dict[int, jax.Array] = {}  # by rows, those that allow every token
        self._is_closed = False
        self.restore()
        if not placement.has_peers:  # one process can't move out alone
            tenants.add(self)

    @property
    def is_intact(self) -> bool:
        return self._buffers is not None

    def check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("this LLM is closed")

    def check_weights(self) -> None:
        for store in self._stores:
            store.check()

    def drop_buffers(self) -> None:
        buffers, self._buffers, self._rules, self._free_masks = self._buffers, None, None, {}
        with contextlib.suppress(RuntimeError):
            jax.block_until_ready(buffers)  # or the memory would be freed only later

    def restore(self) -> None:
        self.check_open()
        self._buffers = None
        away = sum(store.bytes_away for store in self._stores) // self.plan.shards.local.config.num_shards
        needed = self.plan.working_bytes + total_bytes((self.plan.cache, self.plan.state)) + away
        # Enough free bytes nearly always do. Asking for one block at once would evict engines that fit side by side.
        for in_one_block in (False, True):
            for device in self.devices:
                make_room(device, needed, self, in_one_block)
            if self._move_in():
                return
            if away:
                self.move_out(weights_too=True)  # or the weights that just came back might cut the block in two
        memory = allocator.gpu_memory(self.device)
        found = "" if memory is None else f"; {memory.free:,} are free, and {memory.contiguous:,} of them in one block"
        raise RuntimeError(
            f"the GPU has no room for this LLM's cache and work space of {needed:,} bytes{found}. Free other arrays, "
            "or build it with a smaller cache"
        )

    def move_out(self, weights_too: bool) -> None:
        if self.lock.acquire(blocking=False):
            try:
                self.drop_buffers()
                for store in self._stores if weights_too else ():
                    store.move_out()
            finally:
                self.lock.release()

    def close(self) -> None:
        tenants.discard(self)
        self._is_closed, self._buffers, self._rules, self._free_masks = True, None, None, {}
        for store in self._stores:
            store.close()

    @property
    def _draft_weights(self) -> list[jax.Array]:
        return self._stores[1].leaves if len(self._stores) > 1 else []

    def _move_in(self) -> bool:
        """False if the allocator has no place for an array."""
        try:
            with own_settings(), persistent_cache():
                for store in self._stores:
                    store.move_in()
                cache = self.placement.zeros(self.plan.cache, BY_DEVICE)
                state = self.placement.zeros(self.plan.state, BY_REPLICA)
                self._buffers = jax.block_until_ready((cache, state))  # a failure may show only then
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not allocator.is_exhausted(error):
                raise
        return self.is_intact

    def _rule_tables(self) -> RuleTables:
        if self._rules is None:
            with persistent_cache():
                self._rules = self.placement.zeros(self.plan.rules, BY_REPLICA)
        return self._rules

    def _take_buffers(self) -> tuple[Cache, RequestState]:
        buffers, self._buffers = self._buffers, None
        assert buffers is not None, "restore() must follow a failed launch"
        return buffers

    def _program(self, function: Callable[..., Any], *static: Any) -> Callable[..., Any]:
        """A program, which compiles at its first call."""
        key = (function, *static)
        if (program := self._programs.get(key)) is not None:
            return program

        def first_call(*arguments: Any) -> Any:
            program = jitted(function, self.plan.spec, *static)
            with persistent_cache():
                results = program(*arguments)
            self._programs[key] = program
            return results

        return first_call
