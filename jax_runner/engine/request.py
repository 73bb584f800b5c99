"""One sequence, as the scheduler sees it; and the group of them that a caller's prompt becomes."""

import dataclasses
from collections.abc import Iterable

from .completion import Completion
from .outputs import CompletionOutput, RequestOutput
from .params import SamplingParams
from .readouts import PromptLogprobs, Readout
from .records import AdapterWeights, Adjustments, Sampling, TokenRules


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    id: str
    prompt_ids: list[int]
    params: SamplingParams
    sampling: Sampling
    completion: Completion
    adjustments: Adjustments | None = None  # None: its logits stay as they are
    rules: TokenRules | None = None  # None: it has none
    adapter: AdapterWeights | None = None  # None: the base model
    readout: Readout | None = None  # None: nothing is read from its prompt
    family_key: bytes = b""  # lets the requests of one prompt share pages even without prefix caching; empty if alone
    inbox: dict[str, None] | None = None  # gets its id with each token; None: nobody is following it
    num_cached_tokens: int | None = None  # None until it is first admitted
    num_in_flight: int = 0  # steps that sampled for it on the device, and that the host hasn't read
    replica: int = 0
    is_aborted: bool = False
    page_keys: list[bytes] = dataclasses.field(default_factory=list)  # a root, then those worked out so far

    @property
    def is_over(self) -> bool:
        return self.is_aborted or self.completion.finish_reason is not None

    @property
    def adapter_key(self) -> bytes:
        return b"" if self.adapter is None else self.adapter.key

    @property
    def pending_readout(self) -> Readout | None:
        return self.readout if self.readout is not None and self.readout.is_pending else None

    @property
    def num_known_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.completion.token_ids)

    def token_ids(self, start: int, stop: int) -> list[int]:
        """A slice of the prompt followed by the output."""
        prompt_len = len(self.prompt_ids)
        generated = self.completion.token_ids[max(0, start - prompt_len) : max(0, stop - prompt_len)]
        return self.prompt_ids[start:stop] + generated


@dataclasses.dataclass(eq=False, slots=True)
class RequestGroup:
    prompt: str | None  # None for a prompt given as ids
    requests: list[Request]  # `n` of them, with one id. The first has the readout.
    _given: dict[int, tuple[int, int]] | None = None  # by index, the tokens and characters in deltas so far

    @property
    def id(self) -> str:
        return self.requests[0].id

    @property
    def is_over(self) -> bool:
        return all(request.is_over for request in self.requests)

    def output(self) -> RequestOutput:
        completions = [request.completion.output(index) for index, request in enumerate(self.requests)]
        return self._wrap(completions, with_prompt_logprobs=True)

    def delta(self) -> RequestOutput:
        """What is new since the last one. It has no outputs if nothing is."""
        given, completions = self._given or {}, []
        is_first = not given
        for index, request in enumerate(self.requests):
            tokens, characters = given.get(index, (0, 0))
            has_failed = request.completion.finish_reason == "error"  # the one end that comes with no token
            if len(request.completion.token_ids) + has_failed > tokens:
                completions.append(new := request.completion.output(index, tokens, characters))
                given[index] = tokens + len(new.token_ids) + has_failed, characters + len(new.text)
        self._given = given
        return self._wrap(completions, with_prompt_logprobs=is_first)

    def _wrap(self, completions: list[CompletionOutput], with_prompt_logprobs: bool) -> RequestOutput:
        first = self.requests[0]
        scored = first.readout if with_prompt_logprobs else None
        return RequestOutput(
            request_id=first.id,
            prompt=self.prompt,
            prompt_token_ids=list(first.prompt_ids),
            prompt_logprobs=[None, *scored.entries] if isinstance(scored, PromptLogprobs) else None,
            outputs=completions,
            finished=self.is_over,
            num_cached_tokens=first.num_cached_tokens or 0,
        )


def requests_of(groups: Iterable[RequestGroup]) -> list[Request]:
    return [request for group in groups for request in group.requests]
