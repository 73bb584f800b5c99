"""Puts the routes together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..utils import checks
from .guard import Guard
from .protocol.errors import ApiError
from .responses import error_response
from .routes import generation, pooling, status, tokens, transcriptions
from .service import Service

_ROUTES = (generation, pooling, transcriptions, tokens, status)


def build_app(service: Service) -> FastAPI:
    # FastAPI's own pages would load scripts from another host.
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _refuse})
    for module in _ROUTES:
        module.add_routes(app, service)
    app.add_middleware(Guard, options=service.served.options, metrics=service.metrics)
    return app


async def _refuse(request: Request, error: HTTPException) -> Response:
    """Starlette raises these for an unknown route or method, and for a form that it can't read."""
    message = f"{checks.brief(request.method + ' ' + request.scope['path'])}: {error.detail}"
    return error_response(ApiError(error.status_code, message))
