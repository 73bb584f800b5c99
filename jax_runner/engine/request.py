"""Requests, which are the sequences that the scheduler sees, and the group of them that a caller's prompt becomes."""

import dataclasses
import time
from collections.abc import Iterable
from typing import NamedTuple

from .outputs.completion import Completion
from .outputs.prompt_outputs import PromptLogprobs, PromptOutput
from .outputs.results import CompletionOutput, RequestMetrics, RequestOutput, TokenLogprobs
from .params import RequestOutputKind, SamplingParams
from .records import AdapterWeights, EncoderInput, LogitsProcessorParams, PoolingValues, SamplingValues

type PendingOutputs = dict[str, None]  # the ids of a client's requests that have a new output, in order


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """One sequence: a prompt and one completion of it. Its siblings are the other samples of the same prompt."""

    id: str
    prompt_ids: list[int]
    params: SamplingParams
    sampling: SamplingValues
    completion: Completion
    processors: LogitsProcessorParams | None = None  # None: its logits stay as they are
    adapter: AdapterWeights | None = None  # None: the base model
    prompt_output: PromptOutput | None = None  # None: nothing is read from its prompt
    pooling: PoolingValues | None = None  # None: its prompt leads to tokens
    encoder_input: EncoderInput | None = None  # None: its prompt has no media
    first_text_len: int | None = None  # where a pair's second token type starts; None: it has only the first
    sibling_key: bytes = b""  # lets the requests of one prompt share pages even without prefix caching; empty if alone
    cache_salt: str | None = None  # it shares cached pages only with requests of the same salt; None is a salt too
    priority: int = 0  # lower values are admitted first, and preempted last
    # The requests of a group share one.
    metrics: RequestMetrics = dataclasses.field(default_factory=lambda: RequestMetrics(time.time()))
    pending_outputs: PendingOutputs | None = None  # None: no client is following it
    is_streamed: bool = False  # it has an output after every token, and not only at the end
    is_served: bool = False  # a server's client asked, so it may run in a larger bucket while its own compiles
    index: int = 0  # among its siblings
    changed_siblings: set[int] | None = None  # its group's set of changed indices; None if it is alone
    num_cached_tokens: int | None = None  # None until it is first admitted
    num_in_flight: int = 0  # steps that sampled for it on the device, and that the host hasn't read
    awaits_mask: bool = False  # a worker is to compute its grammar's next mask, and it sits steps out until then
    replica: int = 0
    is_aborted: bool = False
    page_hashes: list[bytes] = dataclasses.field(default_factory=list)  # see PrefixHasher

    @property
    def is_finished(self) -> bool:
        return self.is_aborted or self.completion.finish_reason is not None

    @property
    def adapter_key(self) -> bytes:
        return b"" if self.adapter is None else self.adapter.key

    @property
    def encoder_key(self) -> bytes:
        return b"" if self.encoder_input is None else self.encoder_input.key

    @property
    def pending_prompt_output(self) -> PromptOutput | None:
        return self.prompt_output if self.prompt_output is not None and self.prompt_output.is_pending else None

    @property
    def num_known_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.completion.token_ids)

    @property
    def max_cached_tokens(self) -> int:
        """The most tokens that a prefix hit may cover: never the last, nor one whose output is still wanted."""
        prompt_output = self.pending_prompt_output
        most = self.num_known_tokens - 1 if prompt_output is None else prompt_output.num_known
        routed_experts = self.completion.routed_experts
        return most if routed_experts is None else min(most, routed_experts.num_known)

    def token_ids(self, start: int, stop: int) -> list[int]:
        """Returns a slice of the prompt followed by the output."""
        prompt_len = len(self.prompt_ids)
        generated = self.completion.token_ids[max(0, start - prompt_len) : max(0, stop - prompt_len)]
        return self.prompt_ids[start:stop] + generated

    def forget_partial_prompt(self) -> None:
        """Drops what was read from the prompt if only some of it was, so that it all comes from the next weights."""
        if (prompt_output := self.pending_prompt_output) is not None:
            prompt_output.restart()
        if self.completion.routed_experts is not None and not self.completion.token_ids:
            self.completion.routed_experts.truncate(0)

    def notify(self) -> None:
        """Tells its group and its client that the request has a new output, or is about to."""
        if self.changed_siblings is not None:
            self.changed_siblings.add(self.index)
        if self.pending_outputs is not None:
            self.pending_outputs[self.id] = None


class _Sent(NamedTuple):
    """How much of a completion earlier deltas held."""

    num_tokens: int = 0
    num_characters: int = 0
    has_ended: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class RequestGroup:
    """The `n` requests of one prompt. Few of thousands run in a step, so its methods visit only those that changed."""

    prompt: str | None  # None for a prompt given as ids
    requests: list[Request]  # `n` of them, with one id. The first has the prompt's output.
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE  # its client sets it
    _changed: set[int] | None = None  # the indices that have notified since the last output; None if n is 1
    _first_unfinished: int = 0  # all before it have finished
    _latest: list[CompletionOutput] | None = None  # by index; None before the first unfinished output
    _sent: list[_Sent] | None = None  # by index; None before the first delta
    # All outputs share these copies, so that a step's cost doesn't follow the prompt's length. None until one is made.
    _prompt_token_ids: list[int] | None = None
    _prompt_logprobs: list[TokenLogprobs | None] | None = None

    def __post_init__(self) -> None:
        if len(self.requests) > 1:
            self._changed = set()
            for index, request in enumerate(self.requests):
                request.index = index
                request.changed_siblings = self._changed

    @property
    def id(self) -> str:
        return self.requests[0].id

    @property
    def is_finished(self) -> bool:
        while self._first_unfinished < len(self.requests):
            if not self.requests[self._first_unfinished].is_finished:
                return False
            self._first_unfinished += 1
        return True

    @property
    def is_streamed(self) -> bool:
        return self.output_kind is not RequestOutputKind.FINAL_ONLY

    def next_output(self) -> RequestOutput:
        return self.delta() if self.output_kind is RequestOutputKind.DELTA else self.output()

    def output(self) -> RequestOutput:
        """Returns everything so far. The result has no outputs while the prompt is being scored."""
        if self.is_finished:
            completions = [request.completion.output(index) for index, request in enumerate(self.requests)]
        elif self._changed is None:
            completions = [self.requests[0].completion.lazy_output(0)]
        elif self._is_scoring_prompt():
            return self._wrap([], None)
        else:
            if self._latest is None:
                self._latest = [request.completion.lazy_output(index) for index, request in enumerate(self.requests)]
            for index in self._changed:
                self._latest[index] = self.requests[index].completion.lazy_output(index)
            self._changed.clear()
            completions = self._latest.copy()
        return self._wrap(completions, self._prompt_logprobs_so_far())

    def delta(self) -> RequestOutput:
        """Returns what is new since the last delta. It has no outputs if nothing is, or while the prompt is scored."""
        if self._sent is None and self._is_scoring_prompt():
            return self._wrap([], None)
        prompt_logprobs = self._prompt_logprobs_so_far() if self._sent is None else None
        all_sent = self._sent or [_Sent()] * len(self.requests)
        completions = []
        for index in (0,) if self._changed is None else sorted(self._changed):
            completion = self.requests[index].completion
            sent = all_sent[index]
            has_ended = completion.finish_reason is not None  # an error comes with no token
            if len(completion.token_ids) > sent.num_tokens or has_ended != sent.has_ended:
                new = completion.output(index, sent.num_tokens, sent.num_characters)
                completions.append(new)
                all_sent[index] = _Sent(len(completion.token_ids), sent.num_characters + len(new.text), has_ended)
        if completions:
            self._sent = all_sent
        if self._changed is not None:
            self._changed.clear()
        return self._wrap(completions, prompt_logprobs)

    def _is_scoring_prompt(self) -> bool:
        """Returns whether the prompt is still being scored. A sibling can get a token before that is done."""
        first = self.requests[0]
        return first.pending_prompt_output is not None and not first.is_finished

    def _prompt_logprobs_so_far(self) -> list[TokenLogprobs | None] | None:
        prompt_output = self.requests[0].prompt_output
        if not isinstance(prompt_output, PromptLogprobs):
            return None
        if self._prompt_logprobs is None or len(self._prompt_logprobs) != 1 + len(prompt_output.entries):
            self._prompt_logprobs = [None, *prompt_output.entries]
        return self._prompt_logprobs

    def _wrap(
        self, completions: list[CompletionOutput], prompt_logprobs: list[TokenLogprobs | None] | None
    ) -> RequestOutput:
        first = self.requests[0]
        if self._prompt_token_ids is None:
            self._prompt_token_ids = list(first.prompt_ids)  # the caller may change it, so it isn't the engine's own
        return RequestOutput(
            request_id=first.id,
            prompt=self.prompt,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=completions,
            finished=self.is_finished,
            num_cached_tokens=first.num_cached_tokens or 0,
            metrics=first.metrics,
        )


def requests_of(groups: Iterable[RequestGroup]) -> list[Request]:
    return [request for group in groups for request in group.requests]
