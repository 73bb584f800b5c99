"""How one request samples and when it stops."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from .. import checks

_UNBUILT = {
    "n": 1,
    "min_tokens": 0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": {},
    "allowed_token_ids": None,
    "bad_words": [],
    "structured_outputs": None,
}
_MAX_TEMPERATURE = 1e30  # finite in float32


@dataclasses.dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Names, defaults and meanings are vLLM's. The order is temperature, min-p, top-k, top-p."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0, -1 and anything above the vocabulary's size are off
    min_p: float = 0.0
    seed: int | None = None  # None: the next seed from the engine's own
    max_tokens: int | None = 16  # None: until the context is full
    stop: str | Sequence[str] | None = None  # None: no stop strings
    stop_token_ids: Sequence[int] | None = None  # None: no stop tokens but EOS
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to report too; None: no log-probabilities
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens
    detokenize: bool = True
    skip_special_tokens: bool = True

    # Not supported yet: any value but the default is refused.
    n: int = 1
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: Any = None

    def __post_init__(self) -> None:
        checks.refuse_unbuilt({name: getattr(self, name) for name in _UNBUILT}, _UNBUILT)
        self.temperature = checks.number("temperature", self.temperature, 0, _MAX_TEMPERATURE)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, above_low=True)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.seed = checks.optional_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.seed == -1:  # as in vLLM
            self.seed = None
        self.max_tokens = checks.optional_integer("max_tokens", self.max_tokens, 1)
        self.logprobs = checks.optional_integer("logprobs", self.logprobs, 0)
        self.prompt_logprobs = checks.optional_integer("prompt_logprobs", self.prompt_logprobs, 0)
        for name in ("include_stop_str_in_output", "ignore_eos", "detokenize", "skip_special_tokens"):
            checks.flag(name, getattr(self, name))

        stops = [self.stop] if isinstance(self.stop, str) else _as_list("stop", self.stop)
        for stop in stops:
            checks.instance("stop", stop, str, "a string or a list of strings")
        if "" in stops:
            raise ValueError("stop must not hold an empty string")
        if stops and not self.detokenize:
            raise ValueError(f"stop={stops!r} needs detokenize=True")
        self.stop = stops
        stop_ids = _as_list("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [checks.integer("each of stop_token_ids", token, 0) for token in stop_ids]

    def clone(self) -> "SamplingParams":
        """A copy, checked again, since fields may have been set after construction."""
        return dataclasses.replace(self)


def _as_list(name: str, values: Any) -> list[Any]:
    if values is None:
        return []
    checks.instance(name, values, list | tuple | set | frozenset | range, "a list")
    return list(values)
