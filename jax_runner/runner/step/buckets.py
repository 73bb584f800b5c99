"""The padded shapes that get a program each, and the one place that chooses among them."""

import bisect
import dataclasses
import enum
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ...engine.records import ScheduledBatch

_FULL_SIZE_TAPS = 4  # layers whose hidden states the largest bucket may return
_SCORED_SIZES = 3  # programs that score prompts, each a quarter of the size of the next


class DefaultSizes(NamedTuple):
    """The padded sizes of an engine that isn't given `token_buckets`. Past the end of each list, sizes double.

    Together they keep a default engine within 45 programs.
    """

    decode_tokens: Sequence[int]  # of steps in which every request decodes
    mixed_tokens: Sequence[int]  # of steps that compute part of a prompt, beside any decodes
    sampler_rows: Sequence[int]  # requests that get a token; used even if `token_buckets` is given


_POWERS_OF_TWO = DefaultSizes((1,), (1,), (1,))


@dataclasses.dataclass(frozen=True)
class Bucket:
    """A padded size of step. A batch fits if `num_actual_tokens <= num_attn_tokens <= num_input_tokens`.

    Actual tokens are those that were scheduled, input tokens are the padded rows that dense layers see, and attention
    tokens are the rows that attention covers.

    In a decode bucket every request decodes, with the same number of tokens. A mixed bucket takes prompts too.
    """

    num_input_tokens: int
    num_reqs: int  # padded, and never above max_num_seqs
    uniform_query_len: int | None  # every request's tokens in a decode bucket; None in a mixed one
    # The rows of hidden states that a mixed step returns, so that buckets share the programs that score prompts.
    num_returned_tokens: int | None = None  # None: as many as it has input tokens

    @property
    def kind(self) -> Literal["decode", "mixed"]:
        return "mixed" if self.uniform_query_len is None else "decode"

    @property
    def num_attn_tokens(self) -> int:
        return self.num_input_tokens if self.uniform_query_len is None else self.num_reqs * self.uniform_query_len

    @property
    def num_scored_tokens(self) -> int:
        return self.num_returned_tokens or self.num_input_tokens

    def __str__(self) -> str:
        return f"{self.kind}:{self.num_input_tokens}"


class Mode(enum.Enum):
    COMPILED = "compiled"  # the whole model is one program
    EAGER = "eager"  # operation by operation; still padded, since JAX compiles each operation per shape


class Dispatch(NamedTuple):
    """How to run one batch."""

    bucket: Bucket
    mode: Mode
    num_actual_tokens: int


class Dispatcher:
    """Holds an engine's buckets, and finds the smallest that a batch fits."""

    def __init__(
        self,
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        token_buckets: Sequence[int] | None = None,  # None: the default sizes
        decode_query_len: int = 1,
        eager: bool = False,
        default_sizes: DefaultSizes = _POWERS_OF_TWO,
        step_overhead: int = 0,  # what a step costs before its first token, in tokens
        decodes: bool = True,  # False for a model that only pools
        longest_whole_prompt: int = 0,  # the most tokens that must fit one step; 0 if prompts can be chunked
    ) -> None:
        self.decode_query_len = decode_query_len
        self.mode = Mode.EAGER if eager else Mode.COMPILED
        self._max_num_seqs = max_num_seqs
        self._max_tokens = max_num_batched_tokens
        self._step_overhead = step_overhead
        self._decodes = decodes
        self._longest_whole_prompt = longest_whole_prompt
        if token_buckets is None:
            self._decode = self._decode_buckets(doubling_sizes(default_sizes.decode_tokens, max_num_batched_tokens))
            mixed = self._mixed_buckets(doubling_sizes(default_sizes.mixed_tokens, max_num_batched_tokens))
            self._mixed = _sharing_scorers(mixed) if decodes else mixed
        else:
            sizes = _up_to(token_buckets, max_num_batched_tokens)
            self._decode = self._decode_buckets(sizes)
            self._mixed = self._mixed_buckets(sizes)
        # Sampling has sizes of its own, so that a long chunk of one request computes few rows of logits.
        self.sampler_rows = doubling_sizes(default_sizes.sampler_rows, max_num_seqs)

    @property
    def buckets(self) -> list[Bucket]:
        return self._decode + self._mixed

    def dispatch(self, query_lens: Sequence[int], has_prefill: bool) -> Dispatch:
        num_tokens = sum(query_lens)
        query_len = self.decode_query_len
        if len(query_lens) > self._max_num_seqs or num_tokens > self._max_tokens:
            raise RuntimeError(f"a batch of {len(query_lens)} requests and {num_tokens} tokens is over the limits")
        if not has_prefill and all(length == query_len for length in query_lens):
            bucket = next(bucket for bucket in self._decode if bucket.num_reqs >= len(query_lens))
        else:
            bucket = next(bucket for bucket in self._mixed if bucket.num_input_tokens >= num_tokens)
        return Dispatch(bucket, self.mode, num_tokens)

    def dispatch_together(self, batches: Sequence[ScheduledBatch]) -> Dispatch:
        """Chooses the bucket that the busiest replica needs, which all run. It is mixed if any is prefilling."""
        largest = batches[0] if len(batches) == 1 else max(batches, key=lambda batch: sum(batch.query_lens))
        return self.dispatch(largest.query_lens, any(batch.has_prefill for batch in batches))

    def dispatch_dummy(self, bucket: Bucket) -> Dispatch:
        """Dispatches padding alone. A program's work space is fixed, so a dummy batch needs no made-up requests."""
        return Dispatch(bucket, self.mode, 0)

    def buckets_from(self, bucket: Bucket) -> list[Bucket]:
        """Returns the bucket, and then every other that can take all of its batches, from the cheapest."""
        others = self._mixed if bucket.kind == "mixed" else self.buckets
        return [other for other in others if other.num_attn_tokens >= bucket.num_attn_tokens]

    def token_budget(self, num_decode_tokens: int, num_prefill_tokens: int, num_taps: int = 0) -> int:
        """Returns the most tokens for the next step: a mixed bucket's size, if the padding saved is worth a step.

        `num_taps` is the number of layers whose hidden states the step may be asked for.
        """
        most = self.most_tapped_tokens(num_taps) if num_taps else self._max_tokens
        edges = [bucket.num_input_tokens for bucket in self._mixed]
        wanted = num_decode_tokens + num_prefill_tokens
        above = bisect.bisect_left(edges, wanted)
        if 0 < above < len(edges) and edges[above] > wanted and (edge := edges[above - 1]) > num_decode_tokens:
            rest = wanted - edge + num_decode_tokens
            padding_later = edges[bisect.bisect_left(edges, rest)] - rest
            if edges[above] - wanted > padding_later + self._step_overhead:
                return min(edge, most)
        return most

    def most_tapped_tokens(self, num_taps: int) -> int:
        """Returns the most tokens of a step that returns this many layers' states, which could take gigabytes."""
        edges = [bucket.num_input_tokens for bucket in self._mixed]
        # The step must still hold every decode and some prefill, or a whole prompt.
        needed = self._longest_whole_prompt or self._max_num_seqs * self.decode_query_len + 1
        least = next((edge for edge in edges if edge >= needed), edges[-1])
        return max([least, *(edge for edge in edges if edge * num_taps <= _FULL_SIZE_TAPS * self._max_tokens)])

    def sampler_rows_for(self, num_rows: int) -> int:
        return self.sampler_rows[bisect.bisect_left(self.sampler_rows, num_rows)]

    def _decode_buckets(self, sizes: Sequence[int]) -> list[Bucket]:
        buckets: list[Bucket] = []
        for size in sizes if self._decodes else ():
            num_reqs = min(size // self.decode_query_len, self._max_num_seqs)
            if num_reqs > (buckets[-1].num_reqs if buckets else 0):
                buckets.append(Bucket(size, num_reqs, self.decode_query_len))
        return buckets

    def _mixed_buckets(self, sizes: Sequence[int]) -> list[Bucket]:
        return [Bucket(size, min(size, self._max_num_seqs), None) for size in sizes]


def _sharing_scorers(mixed: Sequence[Bucket]) -> list[Bucket]:
    """Pads the buckets' returned states to a few sizes, so that only those need a program for prompt logprobs."""
    sizes = [bucket.num_input_tokens for bucket in mixed]
    scored = [sizes[bisect.bisect_left(sizes, sizes[-1] // 4**step)] for step in range(_SCORED_SIZES)]
    return [
        dataclasses.replace(bucket, num_returned_tokens=min(size for size in scored if size >= bucket.num_input_tokens))
        for bucket in mixed
    ]


def doubling_sizes(sizes: Sequence[int], limit: int) -> list[int]:
    """Returns the sizes under the limit, doubling past the last one, and then the limit itself."""
    return _up_to([*sizes, *(sizes[-1] << exponent for exponent in range(limit.bit_length()))], limit)


def _up_to(sizes: Sequence[int], limit: int) -> list[int]:
    return sorted({size for size in sizes if size < limit} | {limit})
