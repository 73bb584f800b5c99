"""What a checkpoint says about generating: its EOS tokens and its sampling defaults."""

from collections.abc import Mapping
from typing import Any

_SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def eos_ids(config: Mapping[str, Any], generation_config: Mapping[str, Any], tokenizer: Any) -> frozenset[int]:
    """The three sources often disagree, and a chat model that misses one runs on past its answer. So all count."""
    found: set[int] = set()
    for ids in (
        config.get("eos_token_id"),
        generation_config.get("eos_token_id"),
        getattr(tokenizer, "eos_token_id", None),
    ):
        listed = [] if ids is None else ids if isinstance(ids, list) else [ids]
        if not all(isinstance(token, int) for token in listed):
            raise ValueError(f"the checkpoint has eos_token_id={ids!r}; it must be an integer or a list of them")
        found.update(listed)
    return frozenset(found)


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for `SamplingParams`."""
    return {
        ours: generation_config[theirs]
        for theirs, ours in _SAMPLING_FIELDS.items()
        if generation_config.get(theirs) is not None
    }
