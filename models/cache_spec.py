"""What a layer keeps between steps. The runner allocates and places caches from these alone."""

import dataclasses
from typing import NamedTuple

from ..attention import AttentionConfig


@dataclasses.dataclass(frozen=True)
class PagedCacheSpec:
    """Keys and values in pages. A request holds those of its whole context, or only those of a sliding window."""

    attention: AttentionConfig  # the engine sets its page size and its backend

    @property
    def sliding_window(self) -> int | None:
        return self.attention.sliding_window

    @property
    def page_shape(self) -> tuple[int, int, int]:
        """Of one layer's keys, and of its values."""
        return self.attention.num_kv_heads, self.attention.page_size, self.attention.head_dim


@dataclasses.dataclass(frozen=True)
class SharedCacheSpec:
    """The layer keeps nothing. It reads the pages of an earlier one, with that one's heads, RoPE and window."""

    source: int  # that layer


@dataclasses.dataclass(frozen=True)
class CrossCacheSpec:
    """An encoder's keys and values in pages. They are written once for a request, and its steps only read them."""

    attention: AttentionConfig
    encoder_len: int


@dataclasses.dataclass(frozen=True)
class EncoderOnlyCacheSpec:
    """The layer is bidirectional. It sees a whole sequence in one step, and so keeps nothing."""

    attention: AttentionConfig


class StateSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]  # for one request in one layer
    dtype: str


@dataclasses.dataclass(frozen=True)
class RecurrentCacheSpec:
    """Arrays of a fixed size, which a request has for as long as it has a slot."""

    states: tuple[StateSpec, ...]


type CacheSpec = PagedCacheSpec | SharedCacheSpec | CrossCacheSpec | EncoderOnlyCacheSpec | RecurrentCacheSpec
