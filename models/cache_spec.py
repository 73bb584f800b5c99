"""What a layer keeps between steps. The runner allocates and places caches from these alone."""

import dataclasses
from typing import NamedTuple

from ..attention import AttentionConfig


class StateSpec(NamedTuple):
    """One of the arrays that a layer keeps: a part of its cache."""

    name: str
    shape: tuple[int, ...]  # for one layer, of one page or of one request's recurrent state
    dtype: str


@dataclasses.dataclass(frozen=True)
class PagedCacheSpec:
    """Keys and values in pages. A request holds those of its whole context, or only those of a sliding window."""

    attention: AttentionConfig  # the engine sets its page size and backend

    @property
    def sliding_window(self) -> int | None:
        return self.attention.sliding_window

    @property
    def parts(self) -> tuple[StateSpec, ...]:
        """The arrays of one page. A subclass may give them different shapes, or name others, such as one latent."""
        config = self.attention
        shape = config.num_kv_heads, config.page_size, config.head_dim
        return StateSpec("keys", shape, config.cache_dtype), StateSpec("values", shape, config.cache_dtype)


@dataclasses.dataclass(frozen=True)
class SharedCacheSpec:
    """No cache. The layer reads the pages of an earlier layer, whose heads, RoPE and window it has."""

    source: int  # the earlier layer


@dataclasses.dataclass(frozen=True)
class CrossCacheSpec:
    """An encoder's keys and values in pages. They are written once for a request, and its steps only read them."""

    attention: AttentionConfig
    encoder_len: int


@dataclasses.dataclass(frozen=True)
class EncoderOnlyCacheSpec:
    """No cache. The layer is bidirectional, and sees a whole sequence in one step."""

    attention: AttentionConfig


@dataclasses.dataclass(frozen=True)
class RecurrentCacheSpec:
    """Arrays of a fixed size, which a request has for as long as it has a slot."""

    states: tuple[StateSpec, ...]


type CacheSpec = PagedCacheSpec | SharedCacheSpec | CrossCacheSpec | EncoderOnlyCacheSpec | RecurrentCacheSpec
