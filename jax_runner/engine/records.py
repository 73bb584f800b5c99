"""Where engine and runner meet: what to run, and what was sampled."""

import dataclasses
import enum
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    num_blocks: int  # a block is a page for each table, and so holds page_size tokens of every attention layer
    max_logprobs: int
    # Each page table's sliding window, or None for one that keeps the whole context. All draw on one pool.
    windows: tuple[int | None, ...] = (None,)
    is_recurrent: bool = False  # some layers keep state by slot, so pages alone are no prefix
    max_num_prefills: int | None = None  # rows in a step; None: as many as there are requests
    num_drafts: int = 0  # the most that a request has in a step
    num_adapter_slots: int = 0
    num_replicas: int = 1  # each has all the limits above to itself

    @property
    def decode_query_len(self) -> int:
        return 1 + self.num_drafts

    @property
    def num_pages(self) -> int:
        return self.num_blocks * len(self.windows)

    def pages_needed(self, length: int) -> int:
        """The fewest with which a request can reach this length."""
        whole, unsure = -(-length // self.page_size), 2 * self.num_drafts  # this step's, and those in flight
        sliding = [-(-(window - 1 + unsure) // self.page_size) + 1 if window else whole for window in self.windows]
        return sum(min(whole, pages) for pages in sliding)


class Sampler(enum.IntEnum):
    """Sampling programs, cheapest first. Each can do the work of those before it."""

    GREEDY = 0
    RANDOM = 1  # temperature and min-p
    FILTERED = 2  # top-k and top-p too


class Sampling(NamedTuple):
    temperature: float  # 0 is greedy
    min_p: float
    top_k: int  # 0 is off
    top_p: float
    seed: int  # 64 bits

    @property
    def sampler(self) -> Sampler:
        if self.temperature == 0:
            return Sampler.GREEDY
        return Sampler.FILTERED if self.top_k or self.top_p < 1 else Sampler.RANDOM


class Adjustments(NamedTuple):
    """What changes a request's logits before it samples."""

    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    prompt_len: int  # the user's own, whatever has been replayed since
    min_tokens: int
    has_rules: bool


MAX_BAD_WORD_TOKENS = 1024


class TokenRules(NamedTuple):
    bias: Mapping[int, float]  # minus infinity bans a token
    allowed: Sequence[int] | None  # None: all
    stop_ids: Sequence[int]  # banned until `min_tokens`
    bad_words: Sequence[Sequence[int]]  # those of several tokens; together at most MAX_BAD_WORD_TOKENS


class AdapterWeights(Protocol):
    """Only the runner looks inside."""

    @property
    def key(self) -> bytes:
        """The same for the same weights."""


NO_ADAPTER = -1


class Admission(NamedTuple):
    """Everything that a request brings to a slot when it starts, or starts again."""

    slot: int
    token_ids: list[int]  # the prompt and any replayed output; its length is `prefill_len`
    pages: list[list[int]]  # by table: enough for all of token_ids, but only the cached ones where a window slides
    num_computed: int  # tokens found in the prefix cache
    max_computed: int  # no draft may take it further
    adapter_slot: int  # or NO_ADAPTER
    new_adapter: AdapterWeights | None  # None unless it must first be written to that slot
    sampling: Sampling
    adjustments: Adjustments | None  # None: the logits stay as they are
    rules: TokenRules | None  # None unless `adjustments.has_rules`


class NewPage(NamedTuple):
    """A page that a request grows into."""

    table: int
    slot: int
    entry: int
    page: int


class ScheduledBatch(NamedTuple):
    """One step. It holds no sequence lengths: the device has those."""

    admissions: list[Admission]
    slots: Sequence[int]  # [rows]
    query_lens: Sequence[int]  # [rows] with room for all drafts; the device may find fewer
    new_pages: list[NewPage]  # no more than this step's tokens reach into
    num_decode_rows: int  # they come first
    num_sampled_rows: int  # no later row gets a token
    sampler: Sampler
    is_adjusted: bool  # some row has adjustments
    is_constrained: bool  # some row has a grammar
    wants_logprobs: bool
    wants_prompt_logprobs: bool
    hidden_layers: tuple[int, ...]  # whose input states are wanted, in order; one past the last is the final norm's

    @property
    def has_prefill(self) -> bool:
        return self.num_decode_rows < len(self.slots)


IDLE = ScheduledBatch([], (), (), [], 0, 0, Sampler.GREEDY, False, False, False, False, ())

# In place of a sampled token, and of a draft.
REJECTED = -1  # it follows a draft that was rejected
ABSENT = -2  # the row had fewer drafts

# Called once the model is running, with each replica's [decode rows, num_drafts] drafts, or None if it has none.
# Returns, for each replica, bit masks of the allowed tokens, by their index in `SampledBatch.token_ids`.
type MaskSource = Callable[[Sequence[np.ndarray | None]], Sequence[Mapping[int, bytes]]]


class HostScores(NamedTuple):
    logprobs: np.ndarray  # [rows]
    ranks: np.ndarray  # [rows]
    top_ids: np.ndarray  # [rows, max_logprobs]
    top_logprobs: np.ndarray  # [rows, max_logprobs]


class SampledBatch(NamedTuple):
    token_ids: list[int]  # decode_query_len for each row; only those of rows that finished their prefill mean anything
    scores: HostScores | None  # of token_ids; None unless wanted
    prompt_scores: HostScores | None  # by computed token, of the token that follows it; None unless wanted
    hidden_states: Mapping[int, np.ndarray]  # [computed tokens, hidden] for each of `hidden_layers`


class LaunchedStep(Protocol):
    @property
    def num_attn_tokens(self) -> int: ...

    @property
    def num_input_tokens(self) -> int: ...

    def result(self) -> list[SampledBatch]:
        """By replica. It waits for the device."""


class Runner(Protocol):
    @property
    def limits(self) -> Limits: ...

    @property
    def lock(self) -> threading.RLock:
        """Held by whoever is using the runner."""

    @property
    def num_programs(self) -> int: ...

    @property
    def is_intact(self) -> bool:
        """False once the cache's contents are gone; `restore` must come before the next step."""

    def check_weights(self) -> None:
        """Raises RuntimeError if they are gone."""

    def drop_buffers(self) -> None:
        """Frees the cache and the requests' state."""

    def restore(self) -> None:
        """Makes the runner usable again. The cache's contents mean nothing afterwards."""

    def execute(self, batches: Sequence[ScheduledBatch], masks: MaskSource | None = None) -> LaunchedStep:
        """Queues a step of each replica. Unless there are masks, it waits neither for that nor for an earlier one."""

    def warmup(self, progress: bool) -> None: ...

    def close(self) -> None: ...
