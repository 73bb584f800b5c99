"""A client's connection, which tracks how long the client has kept the server waiting."""

import asyncio
import logging
import math
import time
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

MIN_BYTES_PER_SECOND = 1000
KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that they never use one as it is being closed
_STOPPING_SECONDS = 1  # a server that is stopping waits no longer for a request to arrive

# uvicorn warns of every malformed request, with which anyone could fill the log.
_errors_only = logging.getLogger("jax_runner.http")
_errors_only.setLevel(logging.ERROR)


class BodyPace:
    """Tells how far a body has fallen behind the slowest allowed pace. Early bytes earn no time for later ones."""

    def __init__(self) -> None:
        self.behind_since = time.monotonic()

    def count(self, num_bytes: int) -> None:
        self.behind_since = min(time.monotonic(), self.behind_since + num_bytes / MIN_BYTES_PER_SECOND)


class Connection(H11Protocol):
    """uvicorn's HTTP protocol, which by itself would wait for ever for the rest of a request."""

    def __init__(self, client_timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.logger = _errors_only
        self.closed: asyncio.Future[None] = self.loop.create_future()
        self._client_timeout = client_timeout
        self._awaited: tuple[str, Any] = ("head", None)  # the part being waited for, and uvicorn's latest request
        self._pace = BodyPace()  # only a body's bytes count, so any other part has a fixed time
        self._unread_since = math.inf  # when the client fell behind in reading

    @property
    def waiting_since(self) -> float:
        """Returns the time since which the next move has been the client's, or infinity if it is the server's."""
        if self.transport is None:
            return math.inf
        return min(self._unread_since, math.inf if self._awaited[0] == "nothing" else self._pace.behind_since)

    def is_overdue(self, now: float, is_stopping: bool) -> bool:
        """Returns whether a request has taken too long to arrive. `Guard` times the sending of a response."""
        part, _ = self._awaited
        if part == "nothing" or self.transport is None or self.transport.get_write_buffer_size():
            return False
        seconds = now - self._pace.behind_since
        if is_stopping:
            return seconds > _STOPPING_SECONDS
        if part == "body":  # `Guard` answers that with 408
            return False
        return seconds > (KEEP_ALIVE_SECONDS if part == "next request" else self._client_timeout)

    def data_received(self, data: bytes) -> None:
        if self._awaited[0] == "body":
            self._pace.count(len(data))
        super().data_received(data)
        self._note_progress()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._note_progress()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_since = time.monotonic()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unread_since = math.inf

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        """Answers a malformed request, unless its response has begun. uvicorn would log a traceback for a second."""
        if self.cycle is not None:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        self.transport.close()

    def _note_progress(self) -> None:
        is_sending_body = self.conn.their_state is h11.SEND_BODY
        if self.cycle is not None and not self.cycle.response_complete:
            part = "body" if is_sending_body else "nothing"
        elif is_sending_body:
            part = "unwanted body"
        else:
            has_begun, _ = self.conn.trailing_data
            part = "head" if has_begun else "next request"
        if (part, self.cycle) != self._awaited:
            self._awaited = (part, self.cycle)
            self._pace = BodyPace()
