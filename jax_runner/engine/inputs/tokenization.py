"""`tokenization_kwargs`: whether a text gets special tokens, and how a long prompt is cut."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...utils import checks

_KEYS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side", "truncation", "max_length")
AS_MANY_AS_FIT = -1


class Tokenization(NamedTuple):
    add_special_tokens: bool = True
    max_tokens: int | None = None  # or AS_MANY_AS_FIT; None: a prompt that is too long is refused
    side: str | None = None  # the end that is cut off; None: the task's usual one, sparing a text's special tokens


def read_tokenization(kwargs: Mapping[str, Any] | None) -> Tokenization:
    """Reads `tokenization_kwargs`, which has vLLM's keys, and transformers' `truncation` and `max_length`."""
    checks.instance("tokenization_kwargs", kwargs, Mapping | None, "a dictionary")
    given = {key: value for key, value in (kwargs or {}).items() if value is not None}
    for key in given:
        checks.one_of("each key of tokenization_kwargs", key, _KEYS)
    add_special_tokens = given.get("add_special_tokens", True)
    checks.flag("add_special_tokens", add_special_tokens)
    side = given.get("truncation_side")
    checks.one_of("truncation_side", side, ("left", "right", None))
    truncation = given.get("truncation", False)
    checks.one_of("truncation", truncation, (True, "longest_first", False, "do_not_truncate"))
    if truncation in (True, "longest_first"):
        max_tokens = checks.truncation_length("max_length", given.get("max_length", AS_MANY_AS_FIT))
    elif "max_length" in given:
        raise ValueError(f"max_length={checks.brief(given['max_length'])} needs truncation=True")
    else:
        max_tokens = checks.truncation_length("truncate_prompt_tokens", given.get("truncate_prompt_tokens"))
    return Tokenization(add_special_tokens, max_tokens, side)


def truncate(token_ids: list[int], max_tokens: int, side: str, num_spared: tuple[int, int] = (0, 0)) -> list[int]:
    """Cuts ids on one side. `num_spared` tokens stay at the start and at the end, if that leaves room for any other."""
    excess = len(token_ids) - max_tokens
    if excess <= 0:
        return token_ids
    leading, trailing = num_spared if sum(num_spared) < max_tokens else (0, 0)
    start = leading if side == "left" else max_tokens - trailing
    return token_ids[:start] + token_ids[start + excess :]


def with_special_tokens(backend_tokenizer: Any, token_ids: list[int]) -> list[int]:
    """Returns a text's ids between the special tokens that the tokenizer puts around any text."""
    leading, trailing = count_added_tokens(backend_tokenizer)
    sample = backend_tokenizer.encode("a").ids
    return [*sample[:leading], *token_ids, *sample[len(sample) - trailing :]]


def count_added_tokens(backend_tokenizer: Any) -> tuple[int, int]:
    """Returns how many special tokens the tokenizer puts before a text, and how many after."""
    is_added = backend_tokenizer.encode("a").special_tokens_mask
    return (is_added.index(0), is_added[::-1].index(0)) if 0 in is_added else (0, 0)
