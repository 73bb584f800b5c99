"""The schedulers of the data-parallel replicas, and the choice of one for each request."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from .page_pool import page_key
from .records import IDLE, Limits
from .request import Request
from .scheduler import Scheduler, Step

_IDLE_STEP = Step(IDLE, [])
_HIT_WORTH = 2  # in tokens of load: a hit shortens this request's wait, and spares the others the work too


@dataclasses.dataclass
class _Account:
    load: int = 0  # tokens that its unfinished requests may yet need
    # Sent there lately, least recent first. The pool can't say: it knows nothing of prompts that are still queued.
    prefixes: OrderedDict[bytes, None] = dataclasses.field(default_factory=OrderedDict)


class Replicas:
    def __init__(self, schedulers: Sequence[Scheduler], limits: Limits, prefix_caching: bool) -> None:
        self.schedulers, self._limits, self._prefix_caching = schedulers, limits, prefix_caching
        self._accounts = [_Account() for _ in schedulers]
        self._loads: dict[Request, int] = {}

    def restart(self, requests: Iterable[Request]) -> None:
        """Forgets all that the devices hold. These requests wait to be computed again."""
        self._accounts, self._loads = [_Account() for _ in self.schedulers], {}
        for scheduler in self.schedulers:
            scheduler.restart()
        for request in requests:
            request.num_in_flight = 0
            self.add(request)

    def reset_prefix_cache(self) -> bool:
        if any(scheduler.running for scheduler in self.schedulers):
            return False
        for scheduler, account in zip(self.schedulers, self._accounts, strict=True):
            scheduler.reset_prefix_cache()
            account.prefixes.clear()
        return True

    def add(self, request: Request) -> None:
        if len(self.schedulers) > 1:
            request.replica = self._choose(request)
        self.schedulers[request.replica].add(request)

    def remove(self, request: Request) -> None:
        self.schedulers[request.replica].remove(request)
        self._accounts[request.replica].load -= self._loads.pop(request, 0)

    def schedule(self) -> list[Step] | None:
        """None if all are idle."""
        steps = [scheduler.schedule() for scheduler in self.schedulers]
        return [step or _IDLE_STEP for step in steps] if any(steps) else None

    def _choose(self, request: Request) -> int:
        keys, size = self._prefix_keys(request), self._limits.page_size
        hits = [size * sum(key in account.prefixes for key in keys) for account in self._accounts]
        replica = min(range(len(hits)), key=lambda index: self._accounts[index].load - _HIT_WORTH * hits[index])
        account = self._accounts[replica]
        self._loads[request] = len(request.prompt_ids) - hits[replica] + request.completion.max_tokens
        account.load += self._loads[request]
        for key in reversed(keys):  # a tail is forgotten first, as it is evicted first
            account.prefixes[key] = None
            account.prefixes.move_to_end(key)
        while len(account.prefixes) > self._limits.num_blocks:
            account.prefixes.popitem(last=False)
        return replica

    def _prefix_keys(self, request: Request) -> list[bytes]:
        if self._limits.is_recurrent or not (self._prefix_caching or request.family_key):
            return []
        keys, size = (
            [request.adapter_key + (b"" if self._prefix_caching else request.family_key)],
            self._limits.page_size,
        )
        for end in range(size, len(request.prompt_ids), size):
            keys.append(page_key(keys[-1], request.prompt_ids[end - size : end]))
        return keys[1:]
