"""`/v1/audio/transcriptions`."""

import functools

from fastapi import FastAPI, Request, Response

from ...utils import checks
from ..protocol.transcriptions import TranscriptionCall
from ..responses import json_response
from ..service import Service, check_content_type

_MAX_FIELDS = 32


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post(TranscriptionCall.route)
    async def transcriptions(request: Request) -> Response:
        service.served.check_route(TranscriptionCall.route)
        form = await _read_form(request)
        read = functools.partial(TranscriptionCall, service.served, form)
        call = await service.run_in_turn(request, "recording", read)
        request.state.ticket.hold_bytes(call.samples.nbytes)
        detected = await service.complete(request, call.detection) if call.detection else []
        await service.run_in_turn(request, "large", functools.partial(call.prepare, detected))
        body = call.response(await service.complete(request, call.groups))
        if call.response_format == "text":
            return Response(body["text"], media_type="text/plain", headers={"x-content-type-options": "nosniff"})
        return json_response(body)


async def _read_form(request: Request) -> dict[str, str | bytes]:
    """An upload's name is never used."""
    check_content_type(request, "multipart/form-data", "a form")
    fields: dict[str, str | bytes] = {}
    async with request.form(max_files=1, max_fields=_MAX_FIELDS) as form:
        for name, value in form.multi_items():
            if name in fields and not name.endswith("[]"):  # a list, which is refused by its name later
                raise ValueError(f"the form has the field {checks.brief(name)} twice")
            fields[name] = value if isinstance(value, str) else await value.read()
    return fields
