"""Errors in OpenAI's form."""

from typing import Any

from ...engine.output_stream import EngineStoppedError, StepFailedError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(ValueError):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValueError | TypeError):  # as the engine refuses bad input
        return ApiError(400, str(error))
    if isinstance(error, EngineStoppedError):
        return ApiError(503, str(error))
    return ApiError(500, str(error) if isinstance(error, StepFailedError) else "the server failed; see its log")
