"""Accepts connections up to a bound, and closes those whose clients keep the server waiting.

An event loop's own listener accepts until the process has no file descriptors left, for clients or for anything else.
"""

import asyncio
import contextlib
import errno
import functools
import math
import os
import resource
import socket
import time
from collections.abc import Callable

import uvicorn

from .connections import Connection
from .options import ServerOptions
from .protocol.wire import ApiError, write_json

_DESCRIPTOR_FRACTION = 0.75  # of the free descriptors; the rest are for files and for other processes' pipes
_EXTRA_CONNECTIONS = 8192  # beyond one for each place in the queue
_ACCEPTS_AT_ONCE = 8  # few, since a connection that is closed to make room keeps its descriptor until the next turn
_GRACE_SECONDS = 0.25  # a client that has kept the server waiting for less never has to make room
_RETRY_SECONDS = 0.02
_SWEEP_SECONDS = 0.25
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def raise_descriptor_limit() -> None:
    """Raises this process's limit on open files as far as connections could use it. The usual one is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * _EXTRA_CONNECTIONS
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < wanted else wanted, hard))


def max_connections(options: ServerOptions) -> int:
    most = options.max_num_queued_reqs + _EXTRA_CONNECTIONS
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return most
    num_free = limit - len(os.listdir("/dev/fd"))
    return max(1, min(most, int(_DESCRIPTOR_FRACTION * num_free)))


class BoundedServer(uvicorn.Server):
    """uvicorn's server, with a `Listener` in place of the event loop's."""

    def __init__(self, config: uvicorn.Config, options: ServerOptions, listening: socket.socket) -> None:
        super().__init__(config)
        self._client_timeout = options.client_timeout
        self._listener = Listener(listening, max_connections(options), self._make_connection)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._listener.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._listener.stop()
        await super().shutdown()

    def _make_connection(self) -> Connection:
        return Connection(self._client_timeout, config=self.config, server_state=self.server_state, app_state={})


class Listener:
    """Accepts connections. At the bound, a new one replaces the one that has kept the server waiting longest.

    If no client is keeping the server waiting, the new connection gets 503.
    """

    def __init__(self, listening: socket.socket, bound: int, make_connection: Callable[[], Connection]) -> None:
        listening.setblocking(False)
        self._socket = listening
        self._bound = bound
        self._make_connection = make_connection
        self._connections: dict[Connection, asyncio.Task[None]] = {}
        self._full_since = math.inf  # infinity: there is room for a connection
        self._is_stopping = False

    def start(self) -> None:
        self._listen()
        self._sweep()

    def stop(self) -> None:
        """Closes the port. The connections that are open are still watched."""
        self._is_stopping = True
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    def _listen(self) -> None:
        if not self._is_stopping:
            asyncio.get_running_loop().add_reader(self._socket.fileno(), self._accept)

    def _pause(self) -> None:
        """Leaves new connections in the kernel's queue for a moment."""
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._socket.fileno())
        loop.call_later(_RETRY_SECONDS, self._listen)

    def _accept(self) -> None:
        now = time.monotonic()
        stalled = self._find_stalled(now) if len(self._connections) + _ACCEPTS_AT_ONCE > self._bound else []
        for _ in range(_ACCEPTS_AT_ONCE):
            is_full = len(self._connections) >= self._bound
            has_room = not is_full or bool(stalled)
            self._full_since = math.inf if has_room else min(self._full_since, time.monotonic())
            if not has_room and now - self._full_since <= _GRACE_SECONDS:  # the newest may yet prove to be stalled
                self._pause()
                return
            try:
                client, _ = self._socket.accept()
            except OSError as error:  # mostly, no more are queued
                if error.errno in _OUT_OF_RESOURCES:  # something else in the process has taken the descriptors
                    for connection in self._find_stalled(now)[-_ACCEPTS_AT_ONCE:]:
                        self._close(connection)
                    self._pause()
                return
            client.setblocking(False)
            if not has_room:
                self._refuse(client)
                continue
            if is_full:
                self._close(stalled.pop())
            connection = self._make_connection()
            self._connections[connection] = asyncio.create_task(self._serve(connection, client))

    async def _serve(self, connection: Connection, client: socket.socket) -> None:
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client)
            await asyncio.shield(connection.closed)
        except OSError:  # the client has left already
            client.close()
        finally:
            self._connections.pop(connection, None)

    def _find_stalled(self, now: float) -> list[Connection]:
        """Returns the connections that may have to make room, with the one that has waited longest last."""
        stalled = [one for one in self._connections if now - one.waiting_since > _GRACE_SECONDS]
        return sorted(stalled, key=lambda one: one.waiting_since, reverse=True)

    def _sweep(self) -> None:
        now = time.monotonic()
        for connection in [one for one in self._connections if one.is_overdue(now, self._is_stopping)]:
            self._close(connection)
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _close(self, connection: Connection) -> None:
        del self._connections[connection]
        connection.transport.abort()

    def _refuse(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            client.send(_refusal(self._bound))
            client.recv(1 << 16)  # closing with a request unread would reset the connection


@functools.cache
def _refusal(bound: int) -> bytes:
    message = f"the server has {bound:,} connections, which is its limit; try again later"
    body = write_json(ApiError(503, message, code="too_many_connections").body)
    headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nretry-after: 1\r\nconnection: close"
    return f"HTTP/1.1 503 Service Unavailable\r\n{headers}\r\n\r\n{body}".encode()
