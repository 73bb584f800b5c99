"""The engine for callers with their own loop."""

from collections.abc import Iterable

from .. import checks
from .core import EngineCore
from .intake import Intake, Prompt
from .outputs import RequestOutput
from .params import LoRARequest, SamplingParams
from .request import RequestGroup, requests_of


class LLMEngine:
    """`LLM.llm_engine`. Its requests share steps with those of `generate`, and neither sees the other's outputs."""

    def __init__(self, core: EngineCore, intake: Intake) -> None:
        self._core, self._intake = core, intake
        self._groups: dict[str, RequestGroup] = {}  # until `step` has returned their end
        self._inbox: dict[str, None] = {}  # it also gets the tokens that other callers' steps read

    def add_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams, *, lora_request: LoRARequest | None = None
    ) -> None:
        checks.instance("request_id", request_id, str, "a string")
        with self._core.lock:
            if request_id in self._groups:
                raise ValueError(f"request_id={request_id!r} belongs to an unfinished request")
            [group] = self._intake.make_groups([request_id], [prompt], [params], loras=[lora_request])
            for request in group.requests:
                request.inbox = self._inbox
            try:
                self._groups[request_id] = group
                self._core.add(group.requests)
            except BaseException:
                self._groups.pop(request_id, None)
                self._core.abort(group.requests)
                raise

    def step(self) -> list[RequestOutput]:
        """Runs one step, and returns the whole output so far of each request that has new tokens.

        With `async_scheduling`, a step's tokens come with the next call.
        """
        with self._core.lock:
            self._core.advance()
            outputs = self._core.outputs([self._groups[name] for name in self._inbox if name in self._groups])
            for output in outputs:
                if output.finished:
                    del self._groups[output.request_id]
            self._inbox.clear()
            return outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drops requests, with no further output. Ids that are unknown or finished are ignored."""
        checks.instance("request_ids", request_ids, Iterable, "a string or a list of strings")
        ids = [request_ids] if isinstance(request_ids, str) else list(request_ids)
        for request_id in ids:
            checks.instance("each of request_ids", request_id, str, "a string")
        with self._core.lock:
            known = [request_id for request_id in dict.fromkeys(ids) if request_id in self._groups]
            self._core.abort(requests_of(self._groups[request_id] for request_id in known))
            for request_id in known:
                self._inbox.pop(request_id, None)
                del self._groups[request_id]

    def has_unfinished_requests(self) -> bool:
        return bool(self._groups)
