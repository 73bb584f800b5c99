"""Limits a request's log-probabilities, and writes them for completions, chat and vLLM's `prompt_logprobs`."""

from collections.abc import Sequence
from typing import Any

from ...engine.outputs.results import Logprob, TokenLogprobs
from ...engine.outputs.vocabulary import Vocabulary
from ...engine.params import SamplingParams
from ...engine.request import RequestGroup, requests_of
from ...utils import checks
from .wire import ApiError

LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity
# Each log-probability takes a few hundred bytes until it has been sent.
MAX_PROMPT_LOGPROBS = 1 << 21  # in a response, where each choice repeats its prompt's
MAX_OUTPUT_LOGPROBS = 1 << 22  # in a response
MIN_REPLY_TOKENS = 4096  # a reply with no max_tokens is refused rather than held to fewer


def limit_logprobs(groups: Sequence[RequestGroup], params: SamplingParams) -> None:
    """Refuses a request that could pass a limit. A request with no `max_tokens` is made to end at the limit."""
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


class LogprobWriter:
    def __init__(self, vocabulary: Vocabulary | None, num_top: int, as_token_ids: bool) -> None:
        self._vocabulary = vocabulary
        self._as_token_ids = as_token_ids
        self._num_top = num_top

    def for_completion(
        self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs | None], offset: int
    ) -> dict[str, list[Any]]:
        """Returns a choice's `logprobs`, whose text starts at `offset`. A prompt's first token has None."""
        written: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, entries in zip(token_ids, logprobs, strict=True):
            text = self._text(token, None if entries is None else entries[token])
            written["tokens"].append(text)
            written["token_logprobs"].append(None if entries is None else _finite(entries[token]))
            written["top_logprobs"].append(None if entries is None else self._by_text(token, entries))
            written["text_offset"].append(offset)
            offset += len(text)
        return written

    def for_chat(self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs]) -> dict[str, Any]:
        content = []
        for token, entries in zip(token_ids, logprobs, strict=True):
            top = [self._chat_entry(*pair) for pair in self._likeliest(entries)]
            content.append(self._chat_entry(token, entries[token]) | {"top_logprobs": top})
        return {"content": content}

    def _likeliest(self, entries: TokenLogprobs) -> list[tuple[int, Logprob]]:
        return sorted(entries.items(), key=lambda pair: pair[1].rank)[: self._num_top]

    def _by_text(self, chosen: int, entries: TokenLogprobs) -> dict[str, float]:
        """Returns log-probabilities by token text. Where tokens have the same text, the likeliest stands for all."""
        by_text: dict[str, float] = {}
        for token, entry in (*self._likeliest(entries), (chosen, entries[chosen])):
            by_text.setdefault(self._text(token, entry), _finite(entry))
        return by_text

    def _chat_entry(self, token: int, entry: Logprob) -> dict[str, Any]:
        own_bytes = None if self._vocabulary is None else self._vocabulary.token_bytes(token)
        return {"token": self._text(token, entry), "logprob": _finite(entry), "bytes": own_bytes}

    def _text(self, token: int, entry: Logprob | None) -> str:
        if self._vocabulary is None or self._as_token_ids:
            return f"token_id:{token}"
        if entry is None or entry.decoded_token is None:
            return self._vocabulary.decode_token(token, ())
        return entry.decoded_token


def by_token_id(logprobs: Sequence[TokenLogprobs | None] | None) -> list[dict[int, Any] | None] | None:
    if logprobs is None:
        return None
    return [entries and {token: _as_object(entry) for token, entry in entries.items()} for entries in logprobs]


def _as_object(entry: Logprob) -> dict[str, Any]:
    return {"logprob": _finite(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}


def _finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
