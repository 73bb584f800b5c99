"""Bounds what the requests in progress hold. Only the server's event loop uses it."""

import contextlib
from typing import Self

from .options import ServerOptions
from .protocol.errors import ApiError

BODIES_IN_MEMORY = 32  # of the largest size


class Capacity:
    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.num_completions = 0
        self.num_body_bytes = 0


class Ticket:
    """One request's share, which it has until its response is over or its client has left."""

    def __init__(self, capacity: Capacity) -> None:
        self.cleanup = contextlib.ExitStack()  # for whatever else must end then
        self._capacity = capacity
        self._num_completions = 0
        self._num_body_bytes = 0

    def hold_completions(self, count: int) -> None:
        """In all, not in addition."""
        total = self._capacity.num_completions - self._num_completions + count
        if total > (most := self._capacity.options.max_num_queued_reqs):
            raise _busy(f"the queue is full, at {most:,} completions")
        self._capacity.num_completions = total
        self._num_completions = count

    def add_body_bytes(self, count: int) -> None:
        self.check_body_size(self._num_body_bytes + count)
        self.hold_bytes(count)

    def hold_bytes(self, count: int) -> None:
        """In addition, such as those of decoded audio. A request that is alone may have any number."""
        self._capacity.num_body_bytes += count
        self._num_body_bytes += count
        most = BODIES_IN_MEMORY * self._capacity.options.max_body_bytes
        if self._capacity.num_body_bytes > max(most, self._num_body_bytes):
            raise _busy(f"the requests in progress have {most:,} bytes together")

    def check_body_size(self, num_bytes: int) -> None:
        if num_bytes > (most := self._capacity.options.max_body_bytes):
            raise ApiError(413, f"the body has more than {most:,} bytes, which is the limit", code="request_too_large")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._capacity.num_completions -= self._num_completions
        self._capacity.num_body_bytes -= self._num_body_bytes
        self.cleanup.close()


def _busy(reason: str) -> ApiError:
    return ApiError(429, f"{reason}; try again later", code="queue_full")
