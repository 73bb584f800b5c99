"""The server's routes."""

import functools
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from ..utils import checks
from .guard import Guard
from .logprob_budget import LogprobBudget
from .protocol import tokens
from .protocol.call import ApiCall
from .protocol.chat import ChatCall
from .protocol.completions import CompletionCall
from .protocol.generation import GenerationCall
from .protocol.pooling import EmbeddingCall, RerankCall
from .protocol.served import ServedModel
from .protocol.transcriptions import TranscriptionCall
from .protocol.wire import ApiError
from .responses import error_response, generation_response, json_response
from .service import Service, check_content_type

_MAX_FORM_FIELDS = 32


def build_app(service: Service) -> FastAPI:
    # FastAPI's own pages would load scripts from another host.
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _refuse})
    app.add_middleware(Guard, options=service.served.options, metrics=service.metrics)
    budget = LogprobBudget()
    post_routes = {
        CompletionCall.route: functools.partial(_generate, service, budget, CompletionCall),
        ChatCall.route: functools.partial(_generate, service, budget, ChatCall),
        EmbeddingCall.route: functools.partial(_pool, service, EmbeddingCall),
        RerankCall.route: functools.partial(_pool, service, RerankCall),
        TranscriptionCall.route: functools.partial(_transcribe, service),
        "/tokenize": functools.partial(_answer, service, tokens.tokenize),
        "/detokenize": functools.partial(_answer, service, tokens.detokenize),
    }
    for path, endpoint in post_routes.items():
        app.add_route(path, endpoint, methods=["POST"])
    _add_status_routes(app, service)
    return app


async def _generate(
    service: Service, budget: LogprobBudget, call_class: type[GenerationCall], request: Request
) -> Response:
    call = await service.read(request, call_class.read)
    stream = service.submit(request, call.groups)
    if call.has_logprobs:
        request.state.ticket.cleanup.enter_context(budget.holding(call.groups, stream))
    return await generation_response(service, call, stream)


async def _pool(service: Service, call_class: type[ApiCall], request: Request) -> Response:
    call = await service.read(request, call_class.read)
    outputs = await service.complete(request, call.groups)
    return await service.llm.workers.run("response", lambda: json_response(call.response(outputs)))


async def _answer(service: Service, answer: Callable[[ServedModel, Any], Any], request: Request) -> Response:
    """Answers a route that doesn't run the model."""
    return json_response(await service.read(request, answer))


async def _transcribe(service: Service, request: Request) -> Response:
    service.served.check_route(TranscriptionCall.route)
    form = await _read_form(request)
    read = functools.partial(TranscriptionCall.read, service.served, form)
    call = await service.run_in_turn(request, "recording", read)
    request.state.ticket.hold_bytes(call.samples.nbytes)
    detected = await service.complete(request, call.detection) if call.detection else []
    await service.run_in_turn(request, "large", functools.partial(call.prepare, detected))
    body = call.response(await service.complete(request, call.groups))
    if call.response_format == "text":
        return Response(body["text"], media_type="text/plain", headers={"x-content-type-options": "nosniff"})
    return json_response(body)


async def _read_form(request: Request) -> dict[str, str | bytes]:
    """Returns a form's fields, but for empty text, which counts as absent. An upload's file name is never used."""
    check_content_type(request, "multipart/form-data", "a form")
    fields: dict[str, str | bytes] = {}
    async with request.form(max_files=1, max_fields=_MAX_FORM_FIELDS) as form:
        for name, value in form.multi_items():
            if name in fields and not name.endswith("[]"):  # a list, which is refused by its name later
                raise ValueError(f"the form has the field {checks.brief(name)} twice")
            fields[name] = value if isinstance(value, str) else await value.read()
    return {name: value for name, value in fields.items() if isinstance(value, bytes) or value}


def _add_status_routes(app: FastAPI, service: Service) -> None:
    served = service.served

    def describe(name: str) -> dict[str, Any]:
        _, adapter = served.find(name)
        return {
            "id": name,
            "object": "model",
            "created": served.created,
            "owned_by": "jax-runner",
            "parent": None if adapter is None else served.names[0],
            "max_model_len": served.config.max_model_len,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(describe, [*served.names, *served.adapters]))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(describe(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        await service.llm.check_health()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)


async def _refuse(request: Request, error: HTTPException) -> Response:
    """Answers what Starlette refuses: an unknown route or method, or a form that it can't read."""
    message = f"{checks.brief(request.method + ' ' + request.scope['path'])}: {error.detail}"
    return error_response(ApiError(error.status_code, message))
