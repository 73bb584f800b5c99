"""Puts the routes together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from .. import checks
from .guard import Guard
from .protocol.errors import ApiError
from .responses import error_response
from .routes import generation, status, tokens
from .service import Service

_ROUTES = (generation, tokens, status)


def build_app(service: Service) -> FastAPI:
    # FastAPI's own pages would load scripts from another host.
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_such_route})
    for module in _ROUTES:
        module.add_routes(app, service)
    app.add_middleware(Guard, options=service.served.options, metrics=service.metrics)
    return app


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {checks.brief(request.method + ' ' + request.scope['path'])}"
    return error_response(ApiError(error.status_code, message))
