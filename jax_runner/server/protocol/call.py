"""The base class of the calls that run the model."""

import abc
import functools
import time
import uuid
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

from ...engine.outputs.results import RequestOutput
from ...engine.request import RequestGroup
from ...utils import checks
from .served import ServedModel
from .wire import ApiError

if TYPE_CHECKING:  # the command line imports this module where pydantic may be missing
    from .bodies import CallBody

MAX_REPEATED = 1 << 24  # characters or ids, in all the copies that are made of a part of the body
_PROMPT_FORMS = "a string, a list of token ids, or a list of either"


class ApiCall(abc.ABC):
    """One call of the API: the engine's requests for a body, and the response from their outputs.

    Building a call is slow, since it tokenizes and compiles grammars. A call doesn't keep its body, which may take
    thirty times the bytes that the server has counted for it.
    """

    route: ClassVar[str]
    id_prefix: ClassVar[str]
    body_class: ClassVar["type[CallBody]"]

    groups: list[RequestGroup]  # ready to run

    def __init__(self, served: ServedModel, body: "CallBody", default_seed: int | None) -> None:
        self._served = served
        self._default_seed = default_seed
        self._priority = body.priority
        model, self._adapter = served.find(body.model)
        if self._adapter is not None:
            served.check_readable(model, self._adapter)
        own_id = body.request_id or uuid.uuid4().hex
        self._head = {"id": f"{self.id_prefix}-{own_id}", "created": int(time.time()), "model": model}

    @classmethod
    def read(cls, served: ServedModel, given: Any, default_seed: int | None = None) -> Self:
        """Builds a call from parsed JSON. With no seed in the body and no `default_seed`, the engine draws one."""
        served.check_route(cls.route)
        return cls(served, cls.body_class.read(given), default_seed)

    @functools.cached_property
    def num_prompt_tokens(self) -> int:
        return sum(len(group.requests[0].prompt_ids) for group in self.groups)

    @abc.abstractmethod
    def response(self, outputs: Iterable[RequestOutput]) -> dict[str, Any]:
        """Returns the response's body, given the final output of each of `groups` in any order."""


def read_prompts(name: str, given: Any, most: int) -> list[dict[str, Any]]:
    checks.instance(name, given, str | list, _PROMPT_FORMS)
    is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if is_several else [given]
    checks.integer(f"the number of {name}s", len(prompts), 1, most)
    for index, prompt in enumerate(prompts):
        checks.instance(f"{name} {index}", prompt, str | list, "a string or a list of token ids")
    return [{"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt} for prompt in prompts]


def check_completed(outputs: Iterable[RequestOutput]) -> None:
    """Raises if any completion failed or was aborted, for a route whose response can't hold a partial result."""
    for completion in (one for output in outputs for one in output.outputs):
        if completion.finish_reason in ("error", "abort"):
            raise ApiError(500 if completion.finish_reason == "error" else 503, str(completion.stop_reason))
