"""HTTP responses: JSON, errors, and streams of server-sent events."""

import functools
import logging
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from ..engine.output_stream import OutputStream, StepFailedError
from ..engine.outputs.results import RequestOutput
from .protocol.generation import GenerationCall
from .protocol.wire import ApiError, as_api_error, json_pieces, write_json
from .service import Service

logger = logging.getLogger("jax_runner")

_MAX_INLINE_LOGPROBS = 256  # positions; more are written in a thread, so that other streams go on
_BLOCK_CHARACTERS = 1 << 16  # a thread writes at least this many before they are sent
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


def json_response(body: Any) -> Response:
    return Response(write_json(body), media_type="application/json")


def error_response(error: Exception) -> Response:
    reported = _report(error)
    headers = _ERROR_HEADERS.get(reported.status)
    return Response(write_json(reported.body), reported.status, headers, media_type="application/json")


def _report(error: Exception) -> ApiError:
    """Returns an error as the client gets it. Logs the server's own faults, unless the engine has logged them."""
    reported = as_api_error(error)
    if reported.status == 500 and not isinstance(error, StepFailedError):
        logger.error("a request failed", exc_info=error)
    return reported


async def generation_response(service: Service, call: GenerationCall, stream: OutputStream) -> Response:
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
        ending = [_report(error).body]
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
