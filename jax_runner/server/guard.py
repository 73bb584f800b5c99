"""Checks every request's key and limits before it reaches a route, and cancels it if its client leaves."""

import asyncio
import hashlib
import hmac
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .admission import Capacity, Ticket
from .connections import MIN_BYTES_PER_SECOND, BodyPace
from .metrics import ServerMetrics
from .options import ServerOptions
from .protocol.wire import ApiError
from .responses import error_response

_OPEN_PATH = "/health"


class Guard:
    """ASGI middleware. A route finds its `Ticket` in `request.state.ticket`, and is cancelled if its client leaves."""

    def __init__(self, app: ASGIApp, options: ServerOptions, metrics: ServerMetrics) -> None:
        self._app = app
        self._key_digests = [_digest(key.encode()) for key in options.read_keys()]
        self._timeout = options.client_timeout
        self._capacity = Capacity(options, num_keys=len(set(self._key_digests)))
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = None  # None: the response has not started

        async def send_in_time(message: Message) -> None:
            nonlocal status
            if status is None:
                status = message["status"]
                self._metrics.count_response(status)
            async with asyncio.timeout(self._timeout):
                await send(message)

        headers = Headers(scope=scope)
        with Ticket(self._capacity) as ticket:
            scope.setdefault("state", {})["ticket"] = ticket
            try:
                if scope["path"] != _OPEN_PATH:
                    ticket.owner = self._check_key(headers)
                body = b""  # only a POST's body is read
                if scope["method"] == "POST" and scope["path"] != _OPEN_PATH:
                    ticket.hold_completions(1)
                    ticket.check_body_size(int(headers.get("content-length", 0)))
                    body = await self._read_body(receive, ticket)
                await self._run_while_connected(scope, body, receive, send_in_time)
            except Exception as error:
                if status is None:
                    await error_response(error)(scope, receive, send_in_time)
                elif not isinstance(error, TimeoutError):  # a timeout just closes the connection
                    raise

    def _check_key(self, headers: Headers) -> str | None:
        """Returns a name for the request's key, or None if the server has no keys."""
        if not self._key_digests:
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = _digest(key.strip().encode("latin-1"))
        matches = [hmac.compare_digest(given, digest) for digest in self._key_digests]
        if scheme.lower() != "bearer" or not any(matches):
            raise ApiError(401, "this server needs its key, as `Authorization: Bearer KEY`", code="invalid_api_key")
        return given.hex()

    async def _read_body(self, receive: Receive, ticket: Ticket) -> bytes:
        body = bytearray()
        pace = BodyPace()
        while True:
            try:
                message = await asyncio.wait_for(receive(), pace.behind_since + self._timeout - time.monotonic())
            except TimeoutError:
                lag = f"{self._timeout:g} s behind a pace of {MIN_BYTES_PER_SECOND:,} bytes a second"
                raise ApiError(408, f"the body stopped coming, or fell {lag}") from None
            if message["type"] == "http.disconnect":
                raise ApiError(400, "the client left before the body's end")
            ticket.add_body_bytes(len(message["body"]))
            pace.count(len(message["body"]))
            body += message["body"]
            if not message["more_body"]:
                return bytes(body)

    async def _run_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        replayed: asyncio.Queue[Message] = asyncio.Queue()
        replayed.put_nowait({"type": "http.request", "body": body, "more_body": False})
        route = asyncio.ensure_future(self._app(scope, replayed.get, send))
        leaving = asyncio.ensure_future(_disconnect(receive))
        try:
            await asyncio.wait((route, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            route.cancel()
        await asyncio.wait((route,))
        if not route.cancelled():
            route.result()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _digest(key: bytes) -> bytes:
    """Hashes a key to a fixed length, so that the time of a comparison doesn't tell the key's length."""
    return hashlib.sha256(key).digest()
