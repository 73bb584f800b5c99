"""What the engine returns, and how a notebook shows it."""

import dataclasses
import html
import time
from collections.abc import Iterable

import numpy as np

from .lazy_fields import LazyFields

_MOST_CHARACTERS = 60
_MOST_IDS = 8
_CELL = "text-align: left; vertical-align: top; white-space: pre-wrap"


@dataclasses.dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str | None  # None without a tokenizer, or with detokenize=False


type TokenLogprobs = dict[int, Logprob]


@dataclasses.dataclass(kw_only=True)
class CompletionOutput(LazyFields):
    index: int
    text: str  # empty without a tokenizer, or with detokenize=False
    token_ids: list[int]
    cumulative_logprob: float | None  # None unless logprobs were asked for
    logprobs: list[TokenLogprobs] | None  # None unless they were asked for
    finish_reason: str | None  # "stop", "length", or "error" if it failed; None while the request runs
    stop_reason: int | str | None  # the caller's stop token or string, or why it failed; None for any other end
    # [tokens, layers, top_k] for the prompt and the output but its last token; None unless they were asked for
    routed_experts: np.ndarray | None = dataclasses.field(default=None, compare=False)

    def __eq__(self, other: object) -> bool:
        """Compares all fields. A dataclass's own method would ask for the truth of an array."""
        if not isinstance(other, CompletionOutput):
            return NotImplemented
        if self._compared() != other._compared():
            return False
        if self.routed_experts is None or other.routed_experts is None:
            return self.routed_experts is other.routed_experts
        return np.array_equal(self.routed_experts, other.routed_experts)

    def __repr__(self) -> str:
        content = f"text={_short(self.text)}" if self.text else f"token_ids={_short(self.token_ids)}"
        return f"CompletionOutput({content}, {len(self.token_ids)} tokens, finish_reason={self.finish_reason!r})"

    def _repr_html_(self) -> str:
        return _html_table([self._row()])

    def _compared(self) -> list[object]:
        return [getattr(self, field.name) for field in dataclasses.fields(self) if field.compare]

    def _row(self) -> tuple[str, object]:
        return (
            f"Output {self.index}: {len(self.token_ids)} tokens, {self.finish_reason or 'running'}",
            self.text or self.token_ids,
        )


@dataclasses.dataclass(slots=True)
class RequestMetrics:
    """A request's timings, in seconds. Each `_ts` is by `time.monotonic`, and is 0 until that has happened."""

    arrival_time: float  # by `time.time`
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0  # when it was first admitted
    first_token_ts: float = 0.0  # when the host read it
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0  # since its arrival
    num_generation_tokens: int = 0  # of all its completions
    num_preemptions: int = 0

    def count_token(self, now: float) -> None:
        if not self.num_generation_tokens:
            self.first_token_ts = now
            self.first_token_latency = time.time() - self.arrival_time
        self.last_token_ts = now
        self.num_generation_tokens += 1


@dataclasses.dataclass(kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None for a prompt given as ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None  # None unless asked for; the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int  # prompt tokens that came from the prefix cache
    # All of a request's outputs share it, so it is always up to date. None for a request that never ran.
    metrics: RequestMetrics | None = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        shown = [repr(output) for output in self.outputs[:2]]
        if len(self.outputs) > 2:
            shown.append(f"{len(self.outputs) - 2} more")
        prompt = _short(self.prompt_token_ids if self.prompt is None else self.prompt)
        return f"RequestOutput(request_id={_short(self.request_id)}, prompt={prompt}, outputs=[{', '.join(shown)}])"

    def _repr_html_(self) -> str:
        prompt = f"Prompt: {len(self.prompt_token_ids)} tokens", self.prompt or self.prompt_token_ids
        return _html_table([prompt, *(output._row() for output in self.outputs)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """Counts since the engine was built, and the pool as it is now."""

    num_steps: int
    num_programs: int  # model programs compiled so far, one per bucket
    num_preemptions: int  # for want of pages; a recompute at LongRoPE's threshold is not one
    num_actual_tokens: int  # tokens scheduled, with room for all drafts
    num_input_tokens: int  # rows computed, padding included
    num_cached_tokens: int
    num_blocks: int
    num_free_blocks: int  # evictable ones count as free
    num_draft_tokens: int  # proposed
    num_accepted_tokens: int

    def __repr__(self) -> str:
        counts = {name: count for name, count in dataclasses.asdict(self).items() if count or "blocks" in name}
        return f"Stats({', '.join(f'{name}={count}' for name, count in counts.items())})"

    def _repr_html_(self) -> str:
        return _html_table((name, f"{count:,}") for name, count in dataclasses.asdict(self).items())


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepRecord:
    """One replica's part in a step."""

    replica: int
    time: float  # of its launch, by `time.perf_counter`
    kind: str  # "decode" or "mixed"; with num_input_tokens, this names the bucket
    num_actual_tokens: int  # scheduled
    num_attn_tokens: int  # rows that attention covers
    num_input_tokens: int  # rows that dense layers see
    num_prefill_rows: int
    num_decode_rows: int
    num_preemptions: int  # since the step before


def _short(value: str | list[int]) -> str:
    if isinstance(value, str):
        return repr(value if len(value) <= _MOST_CHARACTERS else value[: _MOST_CHARACTERS - 1] + "…")
    return repr(value) if len(value) <= _MOST_IDS else f"{repr(value[:_MOST_IDS])[:-1]}, …]"


def _html_table(rows: Iterable[tuple[str, object]]) -> str:
    """Returns a table of escaped text. Its classes keep Jupyter from reading dollar signs as TeX."""
    cells = (
        f'<tr><th style="{_CELL}">{html.escape(label)}</th><td style="{_CELL}">{html.escape(str(value))}</td></tr>'
        for label, value in rows
    )
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(cells)}</table>'
