"""The layer spec: a mixer, which lets tokens see each other, and a feed-forward part, which takes each token alone.

A spec is a frozen description that builds a module. docs/architecture.md shows how to add a kind.
"""

import abc
import dataclasses
from typing import Any, ClassVar, Literal, Self

from ..cache_spec import CacheSpec, CrossCacheSpec
from .axes import Axis, axis
from .quantized import QuantizedSpec

type NormKind = Literal["rms", "rms_float32", "rms_plus_one", "layer"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """What all the modules of a decoder have in common."""

    hidden_size: int
    dtype: str
    norm: NormKind
    norm_eps: float
    num_shards: int  # above 1, specs have the sizes of one device
    has_cache_scales: bool = False  # attention layers have the checkpoint's, for an FP8 cache
    # The leading shape of every weight. Layers with equal specs are stacked in one module, which is called a slice at
    # a time, so that a program takes a dozen arrays rather than hundreds.
    stack: tuple[int, ...] = ()

    @property
    def hidden_axis(self) -> Axis:
        return axis("hidden", self.hidden_size)


class ModuleSpec(abc.ABC):
    name: ClassVar[str]  # of the module in its layer, and so a part of its weights' paths

    @abc.abstractmethod
    def build(self, options: BuildOptions) -> Any: ...

    @abc.abstractmethod
    def shard(self, num_shards: int) -> Self:
        """One device's part under tensor parallelism."""


class MixerSpec(ModuleSpec):
    """Its module is called with [tokens, hidden] inputs, the context, and a `layer` to hand to the context's methods.

    That is not the module's own depth: equal layers in a row share one trace, and all get the index of the first.
    """

    @property
    @abc.abstractmethod
    def cache(self) -> CacheSpec: ...

    @abc.abstractmethod
    def with_dtype(self, dtype: str) -> Self: ...


class FeedForwardSpec(ModuleSpec):
    """Its module is called with [tokens, hidden] inputs and the context."""

    normalises_inputs: ClassVar[bool] = False  # so it is given the residual stream itself

    def shard_by_expert(self, num_shards: int) -> Self:
        """One device's part under expert parallelism."""
        return self.shard(num_shards)


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: FeedForwardSpec | None  # None: the layer is its mixer alone
    quantized: tuple[QuantizedSpec, ...] = ()
    cross_attention: CrossCacheSpec | None = None  # between the two; None: the model has no encoder
