"""What the engine returns."""

import dataclasses


@dataclasses.dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str | None  # None without a tokenizer, or with detokenize=False


type TokenLogprobs = dict[int, Logprob]


@dataclasses.dataclass(kw_only=True)
class CompletionOutput:
    index: int
    text: str  # empty without a tokenizer, or with detokenize=False
    token_ids: list[int]
    cumulative_logprob: float | None  # None unless logprobs were asked for
    logprobs: list[TokenLogprobs] | None  # None unless they were asked for
    finish_reason: str | None  # "stop" or "length"; None while the request runs
    stop_reason: int | str | None  # the caller's stop token or string that ended it; None for any other end


@dataclasses.dataclass(kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None for a prompt given as ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None  # None unless asked for; the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int  # prompt tokens that came from the prefix cache


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """Counts since the engine was built, and the pool as it is now."""

    num_steps: int
    num_programs: int  # model programs compiled so far, one per bucket
    num_preemptions: int  # for want of pages; a recompute at LongRoPE's threshold is not one
    num_actual_tokens: int  # tokens scheduled
    num_input_tokens: int  # rows computed, padding included
    num_cached_tokens: int
    num_blocks: int
    num_free_blocks: int  # evictable ones count as free
    num_draft_tokens: int = 0  # nothing drafts yet
    num_accepted_tokens: int = 0
