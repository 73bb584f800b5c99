"""`/v1/completions` and `/v1/chat/completions`."""

import functools
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from ...engine.output_stream import OutputStream
from ...engine.outputs.results import RequestOutput
from ..logprob_budget import LogprobBudget
from ..protocol.bodies import json_pieces, write_json
from ..protocol.chat import ChatCall
from ..protocol.completions import CompletionCall
from ..protocol.generation import GenerationCall
from ..responses import json_response, report
from ..service import Service

_MAX_INLINE_LOGPROBS = 256  # positions; more are written in a thread, so that other streams go on
_BLOCK_CHARACTERS = 1 << 16  # that a thread writes at least before they are sent
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


def add_routes(app: FastAPI, service: Service) -> None:
    budget = LogprobBudget()

    @app.post(CompletionCall.route)
    async def completions(request: Request) -> Response:
        return await _answer(service, budget, request, await service.read(request, CompletionCall))

    @app.post(ChatCall.route)
    async def chat_completions(request: Request) -> Response:
        return await _answer(service, budget, request, await service.read(request, ChatCall))


async def _answer(service: Service, budget: LogprobBudget, request: Request, call: GenerationCall) -> Response:
    stream = service.submit(request, call.groups)
    if call.has_logprobs:
        request.state.ticket.cleanup.enter_context(budget.holding(call.groups, stream))
    if call.is_streamed:
        return StreamingResponse(_events(service, call, stream), 200, _STREAM_HEADERS, "text/event-stream")
    outputs = [output async for output in service.counted(stream) if output.finished]
    if sum(map(_num_logprobs, outputs)) > _MAX_INLINE_LOGPROBS:
        body = await service.llm.workers.run("response", functools.partial(call.response, outputs))
        return StreamingResponse(_in_blocks(service, json_pieces(body)), media_type="application/json")
    return json_response(call.response(outputs))


async def _events(service: Service, call: GenerationCall, stream: OutputStream) -> AsyncIterator[str]:
    try:
        async for delta in service.counted(stream):
            if _num_logprobs(delta) > _MAX_INLINE_LOGPROBS:
                async for block in _in_blocks(service, _event_pieces(call, delta)):
                    yield block
            elif events := _as_events(call.chunks(delta)):
                yield events
        ending = call.last_chunks()
    except Exception as error:  # the status has been sent
        ending = [report(error).body]
    yield _as_events(ending) + "data: [DONE]\n\n"


async def _in_blocks(service: Service, pieces: Iterator[str]) -> AsyncIterator[str]:
    """Writes a long text in a thread, and only as fast as the client reads it."""

    def next_block() -> str:
        block = ""
        while len(block) < _BLOCK_CHARACTERS and (piece := next(pieces, "")):
            block += piece
        return block

    while block := await service.llm.workers.run("response", next_block):
        yield block


def _event_pieces(call: GenerationCall, delta: RequestOutput) -> Iterator[str]:
    for chunk in call.chunks(delta):
        yield "data: "
        yield from json_pieces(chunk)
        yield "\n\n"


def _as_events(chunks: Iterable[dict[str, Any]]) -> str:
    return "".join(f"data: {write_json(chunk)}\n\n" for chunk in chunks)


def _num_logprobs(output: RequestOutput) -> int:
    return sum(len(output.prompt_logprobs or ()) + len(one.logprobs or ()) for one in output.outputs)
