"""Lines of OpenAI's batch files. Each is a request's body, and is answered as the server would answer it."""

import argparse
import functools
import json
import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..engine.outputs.results import RequestOutput
from ..server.options import ServerOptions
from ..server.protocol.call import ApiCall
from ..server.protocol.served import CHAT, COMPLETIONS, ServedModel
from ..server.protocol.wire import as_api_error, read_json
from ..utils import checks
from . import flags
from .prompt_files import ApiRequest

if TYPE_CHECKING:
    from ..entrypoints.assembly import Engine


class ApiResponse(NamedTuple):
    status: int
    body: dict[str, Any]

    @property
    def error(self) -> str | None:
        return None if self.status == 200 else self.body["error"]["message"]

    def as_record(self, request: ApiRequest) -> dict[str, Any]:
        """Returns a line of OpenAI's output file. The line's own "error" is for a request that was never answered."""
        own_id = uuid.uuid4().hex
        response = {"status_code": self.status, "request_id": f"req_{own_id}", "body": self.body}
        return {"id": f"batch_req_{own_id}", "custom_id": request.custom_id, "response": response, "error": None}


@functools.cache
def batch_calls() -> dict[str, type[ApiCall]]:
    """Returns the class of call for each URL that a line may name. No other use of `generate` needs pydantic."""
    try:
        from ..server.protocol.chat import ChatCall
        from ..server.protocol.completions import CompletionCall
        from ..server.protocol.pooling import EmbeddingCall, RerankCall
    except ModuleNotFoundError as error:
        message = f"OpenAI's batch files need {error.name}; install it with pip install {error.name}"
        raise ModuleNotFoundError(message, name=error.name) from error
    return {call.route: call for call in (CompletionCall, ChatCall, EmbeddingCall, RerankCall)}


def check_request(request: ApiRequest) -> None:
    """Makes the checks that need no model."""
    checks.one_of("url", request.url, tuple(batch_calls()))
    if request.body.get("stream"):
        raise ValueError("stream must be false in a batch file")


class ApiReader:
    def __init__(self, engine: "Engine", parsed: argparse.Namespace) -> None:
        self._served = ServedModel(engine, ServerOptions(served_model_name=parsed.served_model_name))
        self._flags = flags.given(parsed, flags.SAMPLING)

    def read(self, request: ApiRequest, default_seed: int | None) -> ApiCall:
        """Builds a line's call. A sampling flag stands in for a field that the body leaves out."""
        own = {name: value for name, value in request.body.items() if value is not None}
        filled = self._flags_for(request.url, own) | own
        body = read_json(json.dumps(filled).encode())  # for the checks that the server makes of any JSON
        return batch_calls()[request.url].read(self._served, body, default_seed)

    def _flags_for(self, url: str, own: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the sampling flags as this route's fields, without those that the body sets under another name."""
        if url not in (COMPLETIONS, CHAT):
            return {}
        fields = dict(self._flags)
        if "response_format" in own:
            fields.pop("structured_outputs", None)
        if url == CHAT and "logprobs" in fields:
            num_top = fields.pop("logprobs")
            if own.get("logprobs") is not False:
                fields.update(logprobs=True, top_logprobs=num_top)
        return fields


def api_response(call: ApiCall, outputs: Sequence[RequestOutput]) -> ApiResponse:
    try:
        return ApiResponse(200, call.response(outputs))
    except ValueError as error:
        return api_refusal(error)


def api_refusal(error: Exception) -> ApiResponse:
    reported = as_api_error(error)
    return ApiResponse(reported.status, reported.body)
