"""The records and protocols between the engine and the runner: what to run, and what was sampled."""

import dataclasses
import enum
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

_SNAPSHOT_TOKENS = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The sizes that the runner was built for, and all that the scheduler knows of the model."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    num_blocks: int  # a block is a page for each table, and so holds page_size tokens of every attention layer
    max_logprobs: int
    # Each page table's sliding window, or None for one that keeps the whole context. All draw on one pool.
    windows: tuple[int | None, ...] = (None,)
    page_strides: tuple[int, ...] = (1,)  # by table, what the runner multiplies page ids by; see CacheGroups
    is_recurrent: bool = False  # some layers keep state by slot, so pages alone are no prefix
    num_snapshots: int = 0  # of that state; with none, such a model has no prefix cache
    min_snapshot_interval: int = _SNAPSHOT_TOKENS
    max_num_prefills: int | None = None  # rows in a step; None: as many as there are requests
    num_drafts: int = 0  # the most that a request has in a step
    max_loras: int = 0  # adapters on the device at once
    encoder_len: int = 0  # the positions that an encoder gives each request; 0: there is none
    max_num_encodes: int = 0  # inputs that the encoder reads in a step
    is_bidirectional: bool = False  # a prompt must be computed in one step, and nothing of it is kept
    num_replicas: int = 1  # each has all the limits above to itself

    @property
    def decode_query_len(self) -> int:
        return 1 + self.num_drafts

    @property
    def can_resume(self) -> bool:
        """Whether a request can start from a cached prefix."""
        return self.num_snapshots > 0 if self.is_recurrent else not self.is_bidirectional

    @property
    def num_pages(self) -> int:
        return self.num_blocks * len(self.windows)

    @property
    def num_encoder_pages(self) -> int:
        """The number of pages that one request's cross-attention reads."""
        return -(-self.encoder_len // self.page_size)

    @property
    def snapshot_interval(self) -> int:
        """The most tokens that a next turn or a sibling computes again. It is an even number of pages."""
        return self.min_snapshot_interval + -self.min_snapshot_interval % (2 * self.page_size)

    def pages_needed(self, length: int) -> int:
        """Returns the fewest pages with which a request can reach this length."""
        whole = -(-length // self.page_size)
        num_drafts = 2 * self.num_drafts  # this step's, and those in flight
        by_table = [
            whole if window is None else min(whole, -(-(window - 1 + num_drafts) // self.page_size) + 1)
            for window in self.windows
        ]
        return sum(by_table) + self.num_encoder_pages


class SamplerKind(enum.IntEnum):
    """The sampling programs, cheapest first. Each can do the work of those before it."""

    GREEDY = 0
    RANDOM = 1  # temperature and min-p
    FILTERED = 2  # top-k and top-p too


class SamplingValues(NamedTuple):
    temperature: float  # 0 is greedy
    min_p: float
    top_k: int  # 0 is off
    top_p: float
    seed: int  # 64 bits

    @property
    def sampler(self) -> SamplerKind:
        if self.temperature == 0:
            return SamplerKind.GREEDY
        return SamplerKind.FILTERED if self.top_k or self.top_p < 1 else SamplerKind.RANDOM


MAX_BAD_WORD_TOKENS = 1024


class TokenRules(NamedTuple):
    bias: Mapping[int, float]  # minus infinity bans a token
    allowed: Sequence[int] | None  # None: all
    stop_ids: Sequence[int]  # banned until `min_tokens`
    bad_words: Sequence[Sequence[int]]  # the words of several tokens; together at most MAX_BAD_WORD_TOKENS


NO_RULES = TokenRules(bias={}, allowed=None, stop_ids=(), bad_words=())


class LogitsProcessorParams(NamedTuple):
    """What changes a request's logits before it samples. The defaults change nothing."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    prompt_len: int = 0  # the user's own, whatever has been replayed since
    min_tokens: int = 0
    rules: TokenRules = NO_RULES


class AdapterWeights(Protocol):
    """An adapter's weights, which only the runner looks inside."""

    @property
    def key(self) -> bytes:
        """A key that is the same for the same weights."""

    @property
    def num_places(self) -> int | None:
        """The number of the device's first LoRA indices that have room for it. None: all of them do."""


NO_LORA = -1


class AudioFeatures(NamedTuple):
    frames: np.ndarray  # [frames, mel bins] float32; the silence after a short clip repeats the last
    key: bytes  # a hash of the frames, which is part of the prefix key

    @property
    def modality(self) -> str:
        return "audio"


type EncoderInput = AudioFeatures  # what an encoder reads of a request's media; the scheduler uses only its key


class PoolingValues(NamedTuple):
    dimensions: int  # how many of the result's first entries are kept
    use_activation: bool
    cuts_last: bool = False  # the activation sees the other entries too
    num_unpooled: int = 0  # how many of the prompt's first tokens an encoder leaves out of its pooling


class Admission(NamedTuple):
    """Everything that a request brings to a slot when it starts, or starts again."""

    slot: int
    token_ids: list[int]  # the prompt and any replayed output; its length is `prefill_len`
    pages: list[list[int]]  # by table: enough for all of token_ids, but only the cached ones where a window slides
    num_computed: int  # tokens found in the prefix cache
    max_computed: int  # no draft may take it further
    lora_index: int  # or NO_LORA
    adapter_to_load: AdapterWeights | None  # None unless it must first be loaded at that index
    sampling: SamplingValues
    processors: LogitsProcessorParams | None  # None: the logits stay as they are
    first_text_len: int | None = None  # where a pair's second token type starts; None: it has only the first
    pooling: PoolingValues | None = None  # None: its prompt leads to tokens
    encoder_pages: Sequence[int] = ()
    input_to_encode: EncoderInput | None = None  # None unless those pages are still to be filled

    @property
    def rules(self) -> TokenRules:
        return NO_RULES if self.processors is None else self.processors.rules


class NewPage(NamedTuple):
    """A page that a request grows into."""

    table: int
    slot: int
    entry: int
    page: int


class StateCopy(NamedTuple):
    """A copy of all recurrent layers' state, between a request's slot and a snapshot."""

    slot: int
    snapshot: int


class ScheduledBatch(NamedTuple):
    """One replica's step. It holds no sequence lengths: the device has those. With the defaults, it is idle."""

    admissions: Sequence[Admission] = ()
    slots: Sequence[int] = ()  # [rows]
    query_lens: Sequence[int] = ()  # [rows] with room for all drafts; the device may find fewer
    new_pages: Sequence[NewPage] = ()  # no more than this step's tokens reach into
    num_decode_rows: int = 0  # they come first
    num_sampled_rows: int = 0  # no later row gets a token
    max_history_tokens: int = 0  # a bound on the decoding rows' lengths together, for a proposer; 0 without drafts
    sampler: SamplerKind = SamplerKind.GREEDY
    has_processors: bool = False  # some row has logits processors
    has_grammar: bool = False  # some row has one
    wants_logprobs: bool = False
    wants_prompt_logprobs: bool = False
    hidden_layers: tuple[int, ...] = ()  # layers whose inputs are wanted, in order; past the last is the final norm
    wants_routed_experts: bool = False
    waits_for_programs: bool = False  # some row must have its own bucket, even while that is being compiled
    pooling: Sequence[PoolingValues | None] = ()  # by row, up to the last that is pooled; None for one that isn't
    # Both come before the model runs, and the saves before the loads.
    snapshot_saves: Sequence[StateCopy] = ()  # of slots as the last step left them
    snapshot_loads: Sequence[StateCopy] = ()  # for admissions with a prefix hit

    @property
    def has_prefill(self) -> bool:
        return self.num_decode_rows < len(self.slots)


IDLE = ScheduledBatch()

# In place of a sampled token, and of a draft.
REJECTED = -1  # it follows a draft that was rejected
ABSENT = -2  # the row had fewer drafts
NON_FINITE = -3  # in place of a sampled token only: its logits had a NaN, or no finite maximum

# Called once the model is running, with each replica's [decode rows, num_drafts] drafts, or None if it has none.
# Returns, for each replica, bit masks of the allowed tokens, by their index in `SampledBatch.token_ids`.
type MaskSource = Callable[[Sequence[np.ndarray | None]], Sequence[Mapping[int, bytes]]]


class LogprobsArrays(NamedTuple):
    logprobs: np.ndarray  # [rows]
    ranks: np.ndarray  # [rows]
    top_ids: np.ndarray  # [rows, max_logprobs]
    top_logprobs: np.ndarray  # [rows, max_logprobs]


class RoutingShape(NamedTuple):
    """The shape of one token's choices of experts."""

    num_layers: int  # with experts or without
    top_k: int
    dtype: np.dtype


class SampledBatch(NamedTuple):
    token_ids: list[int]  # decode_query_len for each row; only those of rows that finished their prefill mean anything
    logprobs: LogprobsArrays | None  # of token_ids; None unless wanted
    prompt_logprobs: LogprobsArrays | None  # by computed token, of the token that follows it; None unless wanted
    hidden_states: Mapping[int, np.ndarray]  # [computed tokens, hidden] for each of `hidden_layers`
    routed_experts: np.ndarray | None = None  # [computed tokens, layers, top_k]; None unless wanted
    pooled: np.ndarray | None = None  # [rows, hidden or labels]; None unless some row was pooled


class StepFuture(Protocol):
    """A step that has been launched."""

    @property
    def num_attn_tokens(self) -> int: ...

    @property
    def num_input_tokens(self) -> int: ...

    def result(self) -> list[SampledBatch]:
        """Waits for the device, and returns each replica's results."""


class DeviceMemory(Protocol):
    """What a runner keeps on its devices."""

    @property
    def lock(self) -> threading.RLock:
        """The lock that any user of the memory holds. Raises RuntimeError in a forked child, which can't use it."""

    @property
    def is_evicted(self) -> bool:
        """Whether the cache is gone because another engine needed the memory."""

    @property
    def is_intact(self) -> bool:
        """Whether the cache's contents are there. If not, `restore` must come before the next step."""

    def check_weights(self) -> None:
        """Raises RuntimeError if the weights are gone."""

    def drop_buffers(self) -> None:
        """Frees the cache and the requests' state."""

    def restore(self) -> None:
        """Makes the memory usable again. The cache's contents mean nothing afterwards."""


class Runner(Protocol):
    @property
    def limits(self) -> Limits: ...

    @property
    def device_state(self) -> DeviceMemory: ...

    @property
    def num_programs(self) -> int: ...

    def execute(self, batches: Sequence[ScheduledBatch], masks: MaskSource | None = None) -> StepFuture:
        """Queues a step of each replica. Unless there are masks, it doesn't wait for any step."""

    def warmup(self, progress: bool) -> None: ...

    def stop_compiling(self) -> None:
        """Ends the compiling in the background, which takes some of a GPU's memory."""

    def close(self) -> None:
        """Frees the device's memory, and starts no more compiling."""
