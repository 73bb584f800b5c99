"""`/tokenize` and `/detokenize`."""

from fastapi import FastAPI, Request, Response

from ..protocol import tokens
from ..responses import json_response
from ..service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return json_response(await service.read(request, tokens.tokenize))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return json_response(await service.read(request, tokens.detokenize))
