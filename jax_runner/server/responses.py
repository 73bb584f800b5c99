"""HTTP responses with JSON."""

import logging
from typing import Any

from fastapi import Response

from ..engine.output_stream import StepFailedError
from .protocol.bodies import write_json
from .protocol.errors import ApiError, as_api_error

logger = logging.getLogger("jax_runner")

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


def json_response(body: Any) -> Response:
    return Response(write_json(body), media_type="application/json")


def error_response(error: Exception) -> Response:
    reported = report(error)
    headers = _ERROR_HEADERS.get(reported.status)
    return Response(write_json(reported.body), reported.status, headers, media_type="application/json")


def report(error: Exception) -> ApiError:
    """Logs it, if it is the server's fault and the engine hasn't."""
    reported = as_api_error(error)
    if reported.status == 500 and not isinstance(error, StepFailedError):
        logger.error("a request failed", exc_info=error)
    return reported
