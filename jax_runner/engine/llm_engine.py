"""The engine for callers with their own loop."""

from collections import OrderedDict
from collections.abc import Iterable

from .. import checks
from .core import EngineCore
from .intake import Intake, Prompt
from .outputs import RequestOutput
from .params import SamplingParams
from .request import Request


class LLMEngine:
    """`LLM.llm_engine`. Its requests share steps with those of `generate`, and neither sees the other's outputs."""

    def __init__(self, core: EngineCore, intake: Intake) -> None:
        self._core, self._intake = core, intake
        self._requests: dict[str, Request] = {}  # until `step` has returned their end
        self._queued: OrderedDict[Request, None] = OrderedDict()  # never yet admitted, so `step` needn't look at them
        self._num_returned: dict[Request, int] = {}  # tokens, of all the others

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams) -> None:
        checks.instance("request_id", request_id, str, "a string")
        if request_id in self._requests:
            raise ValueError(f"request_id={request_id!r} belongs to an unfinished request")
        [request] = self._intake.make_requests([request_id], [prompt], [params])
        try:
            with self._core.lock:
                self._core.add([request])
                self._requests[request_id], self._queued[request] = request, None
        except BaseException:
            self._forget(request)
            self._core.abort([request])
            raise

    def step(self) -> list[RequestOutput]:
        """Runs one step, and returns the whole output so far of each request that has new tokens.

        With `async_scheduling`, a step's tokens come with the next call.
        """
        with self._core.lock:
            self._core.advance()
            while (first := next(iter(self._queued), None)) and first.num_cached_tokens is not None:
                self._num_returned.setdefault(first, 0)
                del self._queued[first]
            # Found by comparison, so that tokens read during a `generate` or an interrupted step are not missed.
            changed = [
                request for request, count in self._num_returned.items() if len(request.completion.token_ids) != count
            ]
            outputs = self._core.outputs(changed)
            for request in changed:
                self._num_returned[request] = len(request.completion.token_ids)
                if request.is_over:
                    self._forget(request)
            return outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drops requests, with no further output. Ids that are unknown or finished are ignored."""
        checks.instance("request_ids", request_ids, Iterable, "a string or a list of strings")
        ids = {request_ids} if isinstance(request_ids, str) else set(request_ids)
        for request_id in ids:
            checks.instance("each of request_ids", request_id, str, "a string")
        with self._core.lock:
            requests = [self._requests[request_id] for request_id in ids if request_id in self._requests]
            for request in requests:
                self._forget(request)
            self._core.abort(requests)

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def _forget(self, request: Request) -> None:
        self._requests.pop(request.id, None)
        self._queued.pop(request, None)
        self._num_returned.pop(request, None)
