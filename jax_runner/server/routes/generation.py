"""`/v1/completions` and `/v1/chat/completions`."""

import functools
from collections.abc import AsyncIterator, Iterable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from ...engine.output_stream import OutputStream
from ...engine.outputs.results import RequestOutput
from ..protocol.bodies import write_json
from ..protocol.chat import ChatCall
from ..protocol.completions import CompletionCall
from ..protocol.generation import GenerationCall
from ..responses import json_response, report
from ..service import Service

_MAX_INLINE_LOGPROBS = 256  # positions; more are written in a thread, so that other streams go on
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post(CompletionCall.route)
    async def completions(request: Request) -> Response:
        return await _answer(service, request, await service.read(request, CompletionCall))

    @app.post(ChatCall.route)
    async def chat_completions(request: Request) -> Response:
        return await _answer(service, request, await service.read(request, ChatCall))


async def _answer(service: Service, request: Request, call: GenerationCall) -> Response:
    if call.is_streamed:
        stream = service.submit(request, call.groups)
        return StreamingResponse(_events(service, call, stream), 200, _STREAM_HEADERS, "text/event-stream")
    outputs = await service.complete(request, call.groups)
    if sum(map(_num_logprobs, outputs)) > _MAX_INLINE_LOGPROBS:
        return await service.llm.workers.run("response", lambda: json_response(call.response(outputs)))
    return json_response(call.response(outputs))


async def _events(service: Service, call: GenerationCall, stream: OutputStream) -> AsyncIterator[str]:
    def write(delta: RequestOutput) -> str:
        return _as_events(call.chunks(delta))

    try:
        async for delta in stream:
            service.metrics.count_output(delta)
            if _num_logprobs(delta) > _MAX_INLINE_LOGPROBS:
                yield await service.llm.workers.run("response", functools.partial(write, delta))
            elif events := write(delta):
                yield events
        ending = call.last_chunks()
    except Exception as error:  # the status has been sent
        ending = [report(error).body]
    yield _as_events(ending) + "data: [DONE]\n\n"


def _as_events(chunks: Iterable[dict[str, Any]]) -> str:
    return "".join(f"data: {write_json(chunk)}\n\n" for chunk in chunks)


def _num_logprobs(output: RequestOutput) -> int:
    return sum(len(output.prompt_logprobs or ()) + len(one.logprobs or ()) for one in output.outputs)
