"""Limits the log-probabilities of one request, each of which takes a few hundred bytes until it has been sent."""

from collections.abc import Sequence

from ...engine.params import SamplingParams
from ...engine.request import RequestGroup, requests_of
from ...utils import checks
from .errors import ApiError

MAX_PROMPT_LOGPROBS = 1 << 21  # in a response, where each choice repeats its prompt's
MAX_OUTPUT_LOGPROBS = 1 << 22  # in a response
MIN_REPLY_TOKENS = 4096  # a reply with no max_tokens is refused rather than held to fewer


def limit_logprobs(groups: Sequence[RequestGroup], params: SamplingParams) -> None:
    """Refuses a request that could pass a limit. One with no `max_tokens` ends there, as at the context's end."""
    requests = requests_of(groups)
    if params.prompt_logprobs is not None:
        count = sum(len(request.prompt_ids) for request in requests) * (1 + params.prompt_logprobs)
        checks.integer("the prompts' tokens times n times their log-probabilities", count, 0, MAX_PROMPT_LOGPROBS)
    if params.logprobs is None:
        return
    per_token = 1 + params.logprobs
    count = sum(request.completion.max_tokens for request in requests) * per_token
    if count <= MAX_OUTPUT_LOGPROBS:
        return
    most_tokens = MAX_OUTPUT_LOGPROBS // (len(requests) * per_token)
    if params.max_tokens is not None or most_tokens < max(MIN_REPLY_TOKENS, params.min_tokens):
        message = (
            f"the response could have {count:,} log-probabilities, {per_token} for each token of {len(requests)} "
            f"completions, and the limit is {MAX_OUTPUT_LOGPROBS:,}; set max_tokens to at most {most_tokens:,}, "
            "or ask for fewer completions or log-probabilities"
        )
        raise ApiError(400, message, param="max_tokens")
    for request in requests:
        request.completion.max_tokens = min(request.completion.max_tokens, most_tokens)


def count_logprobs(groups: Sequence[RequestGroup]) -> int:
    """Returns how many log-probabilities the engine has made for these so far. Any thread may ask."""
    count = 0
    for group in groups:
        first = group.requests[0]
        params = first.params
        if first.prompt_output is not None and params.prompt_logprobs is not None:
            count += first.prompt_output.num_known * len(group.requests) * (1 + params.prompt_logprobs)
        if params.logprobs is not None:
            count += sum(len(request.completion.logprobs) for request in group.requests) * (1 + params.logprobs)
    return count
