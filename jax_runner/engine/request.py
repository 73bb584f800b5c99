"""One request, as the scheduler sees it."""

import dataclasses

from .completion import Completion
from .outputs import RequestOutput
from .params import SamplingParams
from .records import Sampling


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    id: str
    prompt: str | None  # None for a prompt given as ids
    prompt_ids: list[int]
    params: SamplingParams
    sampling: Sampling
    completion: Completion
    num_cached_tokens: int | None = None  # None until it is first admitted
    num_in_flight: int = 0  # tokens sampled on the device that the host hasn't read
    is_aborted: bool = False
    page_keys: list[bytes] = dataclasses.field(default_factory=list)  # a root, then those worked out so far

    @property
    def is_over(self) -> bool:
        return self.is_aborted or self.completion.finish_reason is not None

    @property
    def num_known_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.completion.token_ids)

    def token_ids(self, start: int, stop: int) -> list[int]:
        """A slice of the prompt followed by the output."""
        prompt_len = len(self.prompt_ids)
        generated = self.completion.token_ids[max(0, start - prompt_len) : max(0, stop - prompt_len)]
        return self.prompt_ids[start:stop] + generated

    def output(self) -> RequestOutput:
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt,
            prompt_token_ids=list(self.prompt_ids),
            prompt_logprobs=None if self.params.prompt_logprobs is None else list(self.completion.prompt_logprobs),
            outputs=[self.completion.output()],
            finished=self.is_over,
            num_cached_tokens=self.num_cached_tokens or 0,
        )
