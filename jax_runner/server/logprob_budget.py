"""Bounds the log-probabilities that all requests in progress hold together. It runs on the server's event loop.

The budget counts those made so far, not all that `max_tokens` allows. Most replies end far sooner, so reserving for the
longest would leave room for only a few ordinary requests.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

from ..engine.output_stream import OutputStream
from ..engine.request import RequestGroup
from .protocol.wire import ApiError

MAX_HELD_LOGPROBS = 1 << 24
CHECK_SECONDS = 0.25
GRACE_SECONDS = 10.0  # for a client to read the rest of a response that has been ended


class LogprobBudget:
    def __init__(self) -> None:
        self._holders: dict[OutputStream, tuple[Sequence[RequestGroup], asyncio.Task]] = {}
        self._next_check: asyncio.TimerHandle | None = None  # None: no request is counted

    @contextlib.contextmanager
    def holding(self, groups: Sequence[RequestGroup], stream: OutputStream) -> Iterator[None]:
        """Counts a request's log-probabilities. The task that sends its response must be the one to enter."""
        task = asyncio.current_task()
        assert task is not None
        self._holders[stream] = groups, task
        self._check_later()
        try:
            yield
        finally:
            self._holders.pop(stream, None)

    def _check_later(self) -> None:
        if self._holders and self._next_check is None:
            self._next_check = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._check)

    def _check(self) -> None:
        """Ends the requests that hold the most until the rest fit, so that a large one can't shut out small ones."""
        counts = {stream: _count_logprobs(groups) for stream, (groups, _) in self._holders.items()}
        total = sum(counts.values())
        for stream in sorted(counts, key=counts.__getitem__, reverse=True):
            if total > MAX_HELD_LOGPROBS:
                self._end(stream)
                total -= counts[stream]
        self._next_check = None
        self._check_later()

    def _end(self, stream: OutputStream) -> None:
        _, task = self._holders.pop(stream)
        message = (
            f"the requests in progress hold more than {MAX_HELD_LOGPROBS:,} log-probabilities together, which is the "
            "limit, and this one held the most; try again later, or ask for fewer"
        )
        with stream:  # closing the stream aborts the request
            stream.put(ApiError(429, message, code="queue_full"))
        # A client that reads slowly would keep the log-probabilities in memory for as long as it liked.
        cancelling = asyncio.get_running_loop().call_later(GRACE_SECONDS, task.cancel)
        task.add_done_callback(lambda _: cancelling.cancel())


def _count_logprobs(groups: Sequence[RequestGroup]) -> int:
    """Returns how many log-probabilities the engine has made for the groups so far. No lock is needed."""
    count = 0
    for group in groups:
        first = group.requests[0]
        params = first.params
        if first.prompt_output is not None and params.prompt_logprobs is not None:
            count += first.prompt_output.num_known * len(group.requests) * (1 + params.prompt_logprobs)
        if params.logprobs is not None:
            count += sum(len(request.completion.logprobs) for request in group.requests) * (1 + params.logprobs)
    return count
