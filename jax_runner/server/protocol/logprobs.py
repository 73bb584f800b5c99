"""Log-probabilities in the forms of completions, of chat, and of vLLM's `prompt_logprobs`."""

from collections.abc import Sequence
from typing import Any

from ...engine.outputs.results import Logprob, TokenLogprobs
from ...engine.outputs.vocabulary import Vocabulary

LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity


class LogprobWriter:
    def __init__(self, vocabulary: Vocabulary | None, num_top: int, as_token_ids: bool) -> None:
        self._vocabulary = vocabulary
        self._as_token_ids = as_token_ids
        self._num_top = num_top

    def for_completion(
        self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs | None], offset: int
    ) -> dict[str, list[Any]]:
        """`offset` is the length of the tokens before these. A prompt's first token has no log-probabilities."""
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
        """Of tokens with the same text, such as parts of characters, the likeliest stands for all."""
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
