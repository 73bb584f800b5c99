"""What every route that runs the model has in common."""

import abc
import time
import uuid
from collections.abc import Iterable
from typing import Any, ClassVar

from ...engine.outputs.results import RequestOutput
from ...engine.request import RequestGroup
from ...utils import checks
from .bodies import BodyFields
from .errors import ApiError
from .served import ServedModel

MAX_REPEATED = 1 << 24  # characters or ids, in all the copies that are made of a part of the body
_MAX_ID_CHARACTERS = 256
_PROMPT_FORMS = "a string, a list of token ids, or a list of either"


class ApiCall(abc.ABC):
    """One call of the API. Building it is slow, since it tokenizes and compiles grammars."""

    route: ClassVar[str]
    id_prefix: ClassVar[str]

    groups: list[RequestGroup]  # ready to run

    def __init__(self, served: ServedModel, body: Any, default_seed: int | None = None) -> None:
        """With no seed in the body and no `default_seed`, the engine draws them."""
        served.check_route(self.route)
        self._served = served
        self._default_seed = default_seed
        self._fields = fields = BodyFields(body)
        self.model, self._adapter = served.find(fields.take("model", str))
        if self._adapter is not None:
            served.check_readable(self.model, self._adapter)
        own_id = fields.take("request_id", str) or uuid.uuid4().hex
        checks.integer("the length of request_id", len(own_id), 1, _MAX_ID_CHARACTERS)
        self._head = {"id": f"{self.id_prefix}-{own_id}", "created": int(time.time()), "model": self.model}
        self._priority = fields.take("priority", default=0)
        fields.take("user")

    @abc.abstractmethod
    def response(self, outputs: Iterable[RequestOutput]) -> dict[str, Any]:
        """From the final output of each of `groups`, in any order."""


def read_prompts(name: str, given: Any, most: int) -> list[dict[str, Any]]:
    checks.instance(name, given, str | list, _PROMPT_FORMS)
    is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if is_several else [given]
    checks.integer(f"the number of {name}s", len(prompts), 1, most)
    for index, prompt in enumerate(prompts):
        checks.instance(f"{name} {index}", prompt, str | list, "a string or a list of token ids")
    return [{"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt} for prompt in prompts]


def check_completed(outputs: Iterable[RequestOutput]) -> None:
    """For a response that has no use for a part of a result."""
    for completion in (one for output in outputs for one in output.outputs):
        if completion.finish_reason in ("error", "abort"):
            raise ApiError(500 if completion.finish_reason == "error" else 503, str(completion.stop_reason))
