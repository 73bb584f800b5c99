"""The requests that wait to be admitted."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator

from ..request import Request


class RequestQueue:
    """A queue by lowest `priority`, and then by arrival. It can drop any member in constant time."""

    def __init__(self) -> None:
        self._by_priority: dict[int, OrderedDict[Request, None]] = {}  # none is empty
        self._priorities: list[int] = []  # its keys, sorted
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain.from_iterable(map(self._by_priority.__getitem__, self._priorities))

    def add(self, request: Request, first: bool = False) -> None:
        """Queues a request last among those of its priority, or first."""
        self.discard(request)
        if request.priority not in self._by_priority:
            self._by_priority[request.priority] = OrderedDict()
            bisect.insort(self._priorities, request.priority)
        peers = self._by_priority[request.priority]
        peers[request] = None
        peers.move_to_end(request, last=not first)
        self._length += 1

    def discard(self, request: Request) -> None:
        peers = self._by_priority.get(request.priority)
        if peers is None or request not in peers:
            return
        del peers[request]
        self._length -= 1
        if not peers:
            del self._by_priority[request.priority]
            del self._priorities[bisect.bisect_left(self._priorities, request.priority)]
