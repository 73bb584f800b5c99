"""Turns `logit_bias`, `allowed_token_ids`, `bad_words` and `min_tokens` into what the device needs."""

import math
from collections.abc import Callable

from ..params import SamplingParams
from ..records import MAX_BAD_WORD_TOKENS, TokenRules


def token_rules(
    params: SamplingParams, eos_ids: frozenset[int], vocab_size: int, encode: Callable[[str], list[int]]
) -> TokenRules | None:
    """None if there are none."""
    if not (params.logit_bias or params.allowed_token_ids or params.bad_words or params.min_tokens):
        return None
    words = {tuple(ids) for word in params.bad_words or () for ids in _spellings(word, encode)}
    words = {word for word in words if word and max(word) < vocab_size}  # others can't be sampled
    banned = {word[0] for word in words if len(word) == 1}
    banned |= {token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf}
    longer = sorted(word for word in words if len(word) > 1)
    if (count := sum(map(len, longer))) > MAX_BAD_WORD_TOKENS:
        raise ValueError(f"bad_words has {count} tokens in words of several, and the limit is {MAX_BAD_WORD_TOKENS}")
    stop_ids = {token for token in (*eos_ids, *(params.stop_token_ids or ())) if 0 <= token < vocab_size}
    excluded = banned | stop_ids if params.min_tokens else banned
    if all(token in excluded for token in params.allowed_token_ids or range(vocab_size)):
        raise ValueError("logit_bias, allowed_token_ids, bad_words and min_tokens together leave no token to sample")
    bias = {**(params.logit_bias or {}), **dict.fromkeys(banned, -math.inf)}
    return TokenRules(bias, params.allowed_token_ids, sorted(stop_ids), longer)


def _spellings(word: str, encode: Callable[[str], list[int]]) -> list[list[int]]:
    """A word has other tokens after a space than at the start of a text."""
    word = word.lstrip(" ") or word
    # SentencePiece puts a space before any text, so the form without one shows only after something else.
    newline = encode("\n")
    after = encode("\n" + word)
    return [encode(word), encode(" " + word), after[len(newline) :] if after[: len(newline)] == newline else []]
