"""The routes' access to the engine: reading a body in a worker thread, and submitting its requests."""

import asyncio
import functools
import hashlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from fastapi import Request

from ..engine.inputs.workers import LARGE_INPUT_SIZE, Lane, choose_lane
from ..engine.output_stream import OutputStream
from ..engine.outputs.results import RequestOutput
from ..engine.request import RequestGroup, requests_of
from ..engine.structured_output.grammars import compiling_for
from ..entrypoints.async_llm import AsyncLLM
from .admission import Ticket
from .metrics import ServerMetrics
from .options import ServerOptions
from .protocol.served import ServedModel
from .protocol.wire import ApiError, read_json

_READS_PER_KEY = 8  # running or queued in one lane, so that another key's request waits behind few


class Service:
    def __init__(self, llm: AsyncLLM, options: ServerOptions) -> None:
        self.llm = llm
        self.served = ServedModel(llm.engine, options)
        self.metrics = ServerMetrics(llm, self.served.names[0])
        self._reads: dict[tuple[str | None, Lane], asyncio.Semaphore] = {}

    async def read[Result](self, request: Request, reader: Callable[[ServedModel, Any], Result]) -> Result:
        """Gives a request's JSON to `reader`, in a thread."""
        # A web page can post a form or plain text to any address, but JSON only with the server's consent.
        check_content_type(request, "application/json", "JSON")
        raw = await request.body()
        if len(raw) > LARGE_INPUT_SIZE:
            lane = await self.run_in_turn(request, "large", functools.partial(self._lane_of, raw))
        else:
            lane = self._lane_of(raw)

        def parse_and_read() -> Result:
            with compiling_for(request.state.ticket.owner):
                return reader(self.served, read_json(raw))

        # A body waits for its turn as bytes, which its ticket counts. Parsed, it may take thirty times as much.
        return await self.run_in_turn(request, lane, parse_and_read)

    async def run_in_turn[Result](self, request: Request, lane: Lane, work: Callable[[], Result]) -> Result:
        """Runs `work` in one of the lane's threads, for which the API keys take turns."""
        return await self.llm.workers.run(lane, work, functools.partial(self._turn_in, request.state.ticket.owner))

    def submit(self, request: Request, groups: Sequence[RequestGroup]) -> OutputStream:
        """Submits requests to the engine. They are aborted when the response is over, however it ends."""
        ticket: Ticket = request.state.ticket
        ticket.hold_completions(sum(len(group.requests) for group in groups))
        salt_for = functools.cache(functools.partial(_salt_for, ticket.owner))  # a client's salt may be long
        for one in requests_of(groups):
            one.is_served = True
            one.cache_salt = salt_for(one.cache_salt)
        return ticket.cleanup.enter_context(self.llm.background.submit(groups))

    async def complete(self, request: Request, groups: Sequence[RequestGroup]) -> list[RequestOutput]:
        """Runs requests, and returns their final outputs in the order in which they finish."""
        return [output async for output in self.counted(self.submit(request, groups)) if output.finished]

    async def counted(self, stream: OutputStream) -> AsyncIterator[RequestOutput]:
        """Yields a stream's outputs, and adds each to the metrics."""
        async for output in stream:
            self.metrics.count_output(output)
            yield output

    def _turn_in(self, owner: str | None, lane: Lane) -> asyncio.Semaphore:
        """Returns a key's semaphore for a lane. Keys alternate in the slow lane, whose one thread may take seconds."""
        return self._reads.setdefault((owner, lane), asyncio.Semaphore(1 if lane == "slow" else _READS_PER_KEY))

    def _lane_of(self, raw: bytes) -> Lane:
        body = read_json(raw)
        fields = body if isinstance(body, dict) else {}
        has_adapter = isinstance(fields.get("model"), str) and fields["model"] in self.served.adapters
        return choose_lane(len(raw), has_grammar=_may_have_grammar(fields), has_adapter=has_adapter)


def check_content_type(request: Request, media_type: str, description: str) -> None:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != media_type:
        raise ApiError(415, f"the body must be {description}, with `Content-Type: {media_type}`")


def _salt_for(owner: str | None, own_salt: str | None) -> str | None:
    """Returns a salt that no request with another API key can have, whatever salt that one gives."""
    if owner is None:
        return own_salt
    return hashlib.sha256(json.dumps([owner, own_salt]).encode()).hexdigest()


def _may_have_grammar(fields: dict[str, Any]) -> bool:
    """Returns whether a body, which has not been validated yet, may need a grammar."""
    tools = fields.get("tools")
    return (
        fields.get("tool_choice") not in (None, "none", "auto")
        or (isinstance(tools, list) and any(map(_is_strict, tools)))
        or fields.get("response_format") not in (None, {"type": "text"})
        or bool(fields.get("structured_outputs"))
    )


def _is_strict(tool: Any) -> bool:
    match tool:
        case {"function": {"strict": strict}}:
            return bool(strict)
    return False
