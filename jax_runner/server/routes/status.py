"""`/v1/models`, `/health` and `/metrics`."""

from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST

from ..responses import json_response
from ..service import Service


def add_routes(app: FastAPI, service: Service) -> None:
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
