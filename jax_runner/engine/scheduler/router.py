"""The schedulers of the data-parallel replicas, and the choice of one for each request."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from ..records import IDLE, Limits
from ..request import Request
from .scheduler import Scheduler
from .scheduler_output import SchedulerOutput

_IDLE_STEP = SchedulerOutput(IDLE, [])
_HIT_WORTH = 2  # in tokens of load: a hit shortens this request's wait, and spares the others the work too
_PREFIXES_WITHOUT_POOL = 1 << 16  # remembered for a model that has only snapshots


@dataclasses.dataclass
class _Replica:
    load: int = 0  # tokens that its unfinished requests may yet need
    # The prefixes lately sent to it, least recent first. Its pool knows nothing of prompts that are still queued.
    prefixes: OrderedDict[bytes, None] = dataclasses.field(default_factory=OrderedDict)


class ReplicaRouter:
    def __init__(self, schedulers: Sequence[Scheduler], limits: Limits) -> None:
        self.schedulers = schedulers
        self._limits = limits
        self._replicas = [_Replica() for _ in schedulers]
        self._loads: dict[Request, int] = {}

    def restart(self, requests: Iterable[Request]) -> None:
        """Forgets all that the devices hold. These requests wait to be computed again."""
        self._replicas = [_Replica() for _ in self.schedulers]
        self._loads = {}
        for scheduler in self.schedulers:
            scheduler.restart()
        for request in requests:
            request.num_in_flight = 0
            self.add(request)

    def reset_prefix_cache(self) -> bool:
        if any(scheduler.running for scheduler in self.schedulers):
            return False
        for scheduler, replica in zip(self.schedulers, self._replicas, strict=True):
            scheduler.reset_prefix_cache()
            replica.prefixes.clear()
        return True

    def add(self, request: Request) -> None:
        if len(self.schedulers) > 1:
            request.replica = self._choose(request)
        self.schedulers[request.replica].add(request)

    def remove(self, request: Request) -> None:
        self.schedulers[request.replica].remove(request)
        self._replicas[request.replica].load -= self._loads.pop(request, 0)

    def schedule(self) -> list[SchedulerOutput] | None:
        """Returns each replica's step, or None if all are idle."""
        steps = [scheduler.schedule() for scheduler in self.schedulers]
        return [step or _IDLE_STEP for step in steps] if any(steps) else None

    def _choose(self, request: Request) -> int:
        hashes = self._prompt_hashes(request)
        page_size = self._limits.page_size
        hits = [page_size * sum(one in replica.prefixes for one in hashes) for replica in self._replicas]
        costs = [replica.load - _HIT_WORTH * hit for replica, hit in zip(self._replicas, hits, strict=True)]
        index = costs.index(min(costs))
        replica = self._replicas[index]
        self._loads[request] = len(request.prompt_ids) - hits[index] + request.completion.max_tokens
        replica.load += self._loads[request]
        for page_hash in reversed(hashes):  # a tail is forgotten first, as it is evicted first
            replica.prefixes[page_hash] = None
            replica.prefixes.move_to_end(page_hash)
        while len(replica.prefixes) > (self._limits.num_blocks or _PREFIXES_WITHOUT_POOL):
            replica.prefixes.popitem(last=False)
        return index

    def _prompt_hashes(self, request: Request) -> list[bytes]:
        """Returns the hashes of the pages that a request could find in a prefix cache."""
        hasher = self.schedulers[0].hasher
        if not hasher.shares_pages(request):
            return []
        hasher.start(request)
        num_pages = (len(request.prompt_ids) - 1) // self._limits.page_size
        return [hasher.page_hash(request, entry) for entry in range(num_pages)]
