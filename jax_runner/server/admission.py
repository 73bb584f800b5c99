"""Bounds what the requests in progress hold. Only the server's event loop calls this module, so it has no locks."""

import contextlib
from collections import Counter
from typing import Self

from .options import ServerOptions
from .protocol.wire import ApiError

BODIES_IN_MEMORY = 32  # of the largest size


class Usage:
    """Counts how much of one resource the requests in progress hold, by their API key.

    A key may always have its equal part of the limit, so that no other key can shut it out.
    """

    def __init__(self, limit: int, num_keys: int) -> None:
        self.limit = limit
        self.total = 0
        self._part = limit // max(1, num_keys)
        self._by_owner: Counter[str | None] = Counter()

    def add(self, owner: str | None, count: int) -> None:
        self.total += count
        self._by_owner[owner] += count

    def has_room(self, owner: str | None, count: int) -> bool:
        return count <= 0 or self._by_owner[owner] + count <= self._part or self.total + count <= self.limit


class Capacity:
    def __init__(self, options: ServerOptions, num_keys: int) -> None:
        self.options = options
        self.completions = Usage(options.max_num_queued_reqs, num_keys)
        self.body_bytes = Usage(BODIES_IN_MEMORY * options.max_body_bytes, num_keys)


class Ticket:
    """The capacity that one request holds, until its response is over or its client has left."""

    def __init__(self, capacity: Capacity) -> None:
        self.owner: str | None = None  # a digest of the API key, set before anything is held; None: no keys
        self.cleanup = contextlib.ExitStack()  # closed when the request is over
        self._capacity = capacity
        self._num_completions = 0
        self._num_body_bytes = 0

    def hold_completions(self, count: int) -> None:
        """Sets the request's total of completions, or raises 429."""
        usage = self._capacity.completions
        if not usage.has_room(self.owner, count - self._num_completions):
            raise _busy(f"the queue is full, at {usage.limit:,} completions")
        usage.add(self.owner, count - self._num_completions)
        self._num_completions = count

    def add_body_bytes(self, count: int) -> None:
        self.check_body_size(self._num_body_bytes + count)
        self.hold_bytes(count)

    def hold_bytes(self, count: int) -> None:
        """Adds bytes, such as decoded audio, or raises 429. A request that is alone may hold any number."""
        usage = self._capacity.body_bytes
        if not usage.has_room(self.owner, count) and usage.total > self._num_body_bytes:
            raise _busy(f"the requests in progress have {usage.limit:,} bytes together")
        usage.add(self.owner, count)
        self._num_body_bytes += count

    def check_body_size(self, num_bytes: int) -> None:
        if num_bytes > (most := self._capacity.options.max_body_bytes):
            raise ApiError(413, f"the body has more than {most:,} bytes, which is the limit", code="request_too_large")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._capacity.completions.add(self.owner, -self._num_completions)
        self._capacity.body_bytes.add(self.owner, -self._num_body_bytes)
        self.cleanup.close()


def _busy(reason: str) -> ApiError:
    return ApiError(429, f"{reason}; try again later", code="queue_full")
