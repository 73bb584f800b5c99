"""Turns `logit_bias`, `allowed_token_ids`, `bad_words` and `min_tokens` into what the device needs."""

import math
from collections.abc import Callable, Sequence

from ..params import SamplingParams
from ..records import MAX_BAD_WORD_TOKENS, TokenRules


def token_rules(
    params: SamplingParams, eos_ids: frozenset[int], vocab_size: int, encode: Callable[[str], list[int]]
) -> TokenRules | None:
    """Returns a request's rules, or None if its parameters have none."""
    if not (params.logit_bias or params.allowed_token_ids or params.bad_words or params.min_tokens):
        return None
    banned, longer = _encode_bad_words(params.bad_words or (), vocab_size, encode)
    banned |= {token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf}
    stop_ids = {token for token in (*eos_ids, *(params.stop_token_ids or ())) if 0 <= token < vocab_size}
    excluded = banned | stop_ids if params.min_tokens else banned
    if all(token in excluded for token in params.allowed_token_ids or range(vocab_size)):
        raise ValueError("logit_bias, allowed_token_ids, bad_words and min_tokens together leave no token to sample")
    bias = {**(params.logit_bias or {}), **dict.fromkeys(banned, -math.inf)}
    allowed = None if params.allowed_token_ids is None else sorted(set(params.allowed_token_ids))
    return TokenRules(bias, allowed, sorted(stop_ids), longer)


def _encode_bad_words(
    words: Sequence[str], vocab_size: int, encode: Callable[[str], list[int]]
) -> tuple[set[int], list[tuple[int, ...]]]:
    """Returns the words' spellings of one token, and those of several."""
    single: set[int] = set()
    longer: set[tuple[int, ...]] = set()
    num_tokens = 0  # in the longer ones
    for word in dict.fromkeys(word.lstrip(" ") or word for word in words):
        for ids in map(tuple, _spellings(word, encode)):
            if not ids or max(ids) >= vocab_size:  # it can't be sampled
                continue
            if len(ids) == 1:
                single.add(ids[0])
            elif ids not in longer:
                longer.add(ids)
                num_tokens += len(ids)
        if num_tokens > MAX_BAD_WORD_TOKENS:
            raise ValueError(
                f"bad_words has {num_tokens} tokens or more in words of several, and the limit is {MAX_BAD_WORD_TOKENS}"
            )
    return single, sorted(longer)


def _spellings(word: str, encode: Callable[[str], list[int]]) -> list[list[int]]:
    """Returns a word's tokens at the start of a text, after a space, and after a line break."""
    # SentencePiece puts a space before any text, so the form without one shows only after something else.
    newline = encode("\n")
    after = encode("\n" + word)
    return [encode(word), encode(" " + word), after[len(newline) :] if after[: len(newline)] == newline else []]
