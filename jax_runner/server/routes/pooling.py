"""`/v1/embeddings` and `/v1/rerank`."""

from fastapi import FastAPI, Request, Response

from ..protocol.call import ApiCall
from ..protocol.pooling import EmbeddingCall, RerankCall
from ..responses import json_response
from ..service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    async def answer(request: Request, call: ApiCall) -> Response:
        outputs = await service.complete(request, call.groups)
        return await service.llm.workers.run("response", lambda: json_response(call.response(outputs)))

    @app.post(EmbeddingCall.route)
    async def embeddings(request: Request) -> Response:
        return await answer(request, await service.read(request, EmbeddingCall))

    @app.post(RerankCall.route)
    async def rerank(request: Request) -> Response:
        return await answer(request, await service.read(request, RerankCall))
