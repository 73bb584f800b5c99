"""The shape of a decoder, whatever family it comes from."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from ..attention import AttentionConfig
from .cache_spec import CacheSpec, CrossCacheSpec, EncoderOnlyCacheSpec, PagedCacheSpec, SharedCacheSpec
from .layers.attention import AttentionSpec
from .layers.mlp import MLPSpec
from .layers.moe import MoESpec
from .layers.pooler import PoolerSpec
from .layers.quantized import QuantizedSpec
from .layers.routers import RouterSpec
from .layers.spec import FeedForwardSpec, LayerSpec, MixerSpec, NormKind, PerLayerInputSpec, ResidualSpec


class Grouping[Kind: Hashable]:
    """Sorts layers into groups of equal ones, in the order of their first layers."""

    def __init__(self, layers: Sequence[Kind]) -> None:
        members: dict[Kind, list[int]] = {}
        for layer, kind in enumerate(layers):
            members.setdefault(kind, []).append(layer)
        self.kinds = tuple(members)
        self.members = tuple(map(tuple, members.values()))
        self._places = {
            layer: (group, index) for group, own in enumerate(self.members) for index, layer in enumerate(own)
        }

    def place_of(self, layer: int) -> tuple[int, int]:
        """Returns a layer's group, and its index there."""
        if layer not in self._places:
            raise ValueError(f"layer must be between 0 and {len(self._places) - 1}, not {layer}")
        return self._places[layer]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's sizes and settings. Give a new setting of a layer to a spec in layers/, and not to this class."""

    vocab_size: int
    hidden_size: int
    max_positions: int | None  # None: nothing in the model limits the context
    dtype: str
    layers: tuple[AttentionConfig | MixerSpec, ...]  # each layer's mixer; the engine sets page size and backend
    architecture: str | None = None  # of the family that names the tensors; None: there was no checkpoint
    # A loaded model's `Origin`, for saving it. Models of one shape share programs whatever their origins.
    origin: Any = dataclasses.field(default=None, compare=False, repr=False)
    pooler: PoolerSpec | None = None  # None: the model gives no embeddings and no classes
    generates: bool = True  # False: the model only pools, and has no output head

    # Only the built-in decoder reads the rest.
    feed_forwards: tuple[FeedForwardSpec | None, ...] | None = None  # by layer; None: all have the MLP below
    intermediate_size: int | None = None  # None: layers have no MLP
    activation: str = "silu"
    gated_mlp: bool = True
    norm: NormKind = "rms"
    norm_eps: float = 1e-6
    qk_norm: bool = False  # each head's queries and keys are normalised before RoPE
    output_norms: bool = False  # what a layer adds to the residual stream is normalised
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = False
    learned_positions: bool = False
    position_padding_id: int | None = None  # RoBERTa's: positions count on from this id, and skip its tokens
    num_token_types: int = 0  # BERT's embeddings for the two texts of a pair
    post_norm: bool = False  # each norm follows its part's sum, and the model's own follows the embeddings
    encoder: "ModelConfig | None" = None  # every layer attends to its output; None: there is none
    num_mel_bins: int | None = None  # of an encoder, which reads these in place of tokens
    float32_residual: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what a layer adds
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap); None: they stay
    per_layer_inputs: PerLayerInputSpec | None = None  # None: layers have no inputs of their own
    layer_scalars: bool = False  # each layer ends by scaling the whole residual stream
    quantized: tuple[tuple[QuantizedSpec, ...], ...] | None = None  # by layer; None: no weight is quantized
    has_cache_scales: bool = False  # attention layers hold the checkpoint's scales for an FP8 cache
    prefers_fp8_cache: bool = False  # kv_cache_dtype="auto" gives an FP8 cache
    num_shards: int = 1  # above 1, the layers have the sizes of one device

    def __post_init__(self) -> None:
        # A config must be hashable.
        object.__setattr__(self, "layers", tuple(self.layers))
        if self.feed_forwards is not None:
            object.__setattr__(self, "feed_forwards", tuple(self.feed_forwards))
            if len(self.feed_forwards) != len(self.layers):
                raise ValueError(f"feed_forwards has {len(self.feed_forwards)} entries for {len(self.layers)} layers")
        if not self.layers or not all(isinstance(layer, AttentionConfig | MixerSpec) for layer in self.layers):
            raise ValueError("layers must hold an AttentionConfig for each layer, and at least one")
        if any(layer.mixer != layer.mixer.with_dtype(self.dtype) for layer in self.stacks.kinds):
            raise ValueError(f"each layer must have the model's dtype, {self.dtype!r}")
        if len(self._long_thresholds) > 1:
            raise ValueError("all layers with LongRoPE need the same long_threshold")
        if (self.is_bidirectional or self.encoder is not None) and len(set(self.layers)) > 1:
            raise ValueError("a bidirectional model, or one with an encoder, needs the same attention in all layers")
        if self.is_bidirectional and self.generates:
            raise ValueError("a model whose attention isn't causal needs generates=False")

    @functools.cached_property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        """Each layer's spec. Layers are built from these, and read none of the fields that they are made from."""
        residual = ResidualSpec(
            post_norm=self.post_norm,
            output_norms=self.output_norms,
            scale=self.residual_scale,
            is_float32=self.float32_residual,
            has_layer_scalar=self.layer_scalars,
        )
        return tuple(
            LayerSpec(
                mixer=mixer,
                cross_attention=self._cross_spec(mixer),
                feed_forward=self._mlp_spec() if self.feed_forwards is None else self.feed_forwards[layer],
                own_input=self.per_layer_inputs,
                residual=residual,
                quantized=self.quantized[layer] if self.quantized else (),
            )
            for layer, mixer in enumerate(map(self._mixer_spec, self.layers))
        )

    @functools.cached_property
    def stacks(self) -> Grouping[LayerSpec]:
        """The layers, grouped by their specs. Each group shares one stack of weights."""
        return Grouping(self.layer_specs)

    @functools.cached_property
    def cache_groups(self) -> Grouping[CacheSpec]:
        """The layers, grouped by their cache specs. Layer i's cross-attention counts as layer `len(layers) + i`."""
        mixers = [layer.mixer.cache for layer in self.layer_specs]
        return Grouping([*mixers, *filter(None, (layer.cross_attention for layer in self.layer_specs))])

    @property
    def is_bidirectional(self) -> bool:
        return any(isinstance(cache, EncoderOnlyCacheSpec) for cache in self.cache_groups.kinds)

    @property
    def routers(self) -> list[RouterSpec]:
        """The router of each stack that has experts."""
        return [layer.feed_forward.router for layer in self.stacks.kinds if isinstance(layer.feed_forward, MoESpec)]

    @property
    def long_threshold(self) -> int | None:
        """The length above which LongRoPE takes its long factors, or None for a model without LongRoPE."""
        return next(iter(self._long_thresholds), None)

    def kv_source_of(self, layer: int) -> int | None:
        """Returns the earlier layer whose keys and values this one reads, or None if it has its own."""
        group, _ = self.cache_groups.place_of(layer)
        spec = self.cache_groups.kinds[group]
        return spec.source if isinstance(spec, SharedCacheSpec) else None

    def with_dtype(self, dtype: str) -> "ModelConfig":
        layers = [
            layer.with_dtype(dtype) if isinstance(layer, MixerSpec) else dataclasses.replace(layer, dtype=dtype)
            for layer in self.layers
        ]
        encoder = self.encoder and self.encoder.with_dtype(dtype)
        return dataclasses.replace(self, dtype=dtype, layers=tuple(layers), encoder=encoder)

    def shard(self, num_shards: int, by_expert: bool = False) -> "ModelConfig":
        """Returns the config of the smaller model that each device runs under tensor parallelism."""

        def shard_feed_forward(spec: FeedForwardSpec) -> FeedForwardSpec:
            return spec.shard_by_expert(num_shards) if by_expert else spec.shard(num_shards)

        specs = self.layer_specs
        return dataclasses.replace(
            self,
            layers=tuple(layer.mixer.shard(num_shards) for layer in specs),
            feed_forwards=tuple(layer.feed_forward and shard_feed_forward(layer.feed_forward) for layer in specs),
            encoder=self.encoder and self.encoder.shard(num_shards),
            num_shards=num_shards,
        )

    @property
    def _long_thresholds(self) -> set[int]:
        ropes = [cache.attention.rope for cache in self.cache_groups.kinds if isinstance(cache, PagedCacheSpec)]
        return {rope.long_threshold for rope in ropes if rope.long_threshold is not None}

    def _mixer_spec(self, layer: AttentionConfig | MixerSpec) -> MixerSpec:
        if isinstance(layer, MixerSpec):
            return layer
        return AttentionSpec(config=layer, qk_norm=self.qk_norm, qkv_bias=self.qkv_bias, out_bias=self.out_bias)

    def _cross_spec(self, mixer: MixerSpec) -> CrossCacheSpec | None:
        """Returns a cross-attention with the heads of the layer's own attention, so that their pages are alike."""
        if self.encoder is None or not isinstance(mixer, AttentionSpec):
            return None
        return CrossCacheSpec(dataclasses.replace(mixer.config, is_causal=False), self.encoder.max_positions or 0)

    def _mlp_spec(self) -> MLPSpec | None:
        if self.intermediate_size is None:
            return None
        return MLPSpec(
            intermediate_size=self.intermediate_size,
            activation=self.activation,
            is_gated=self.gated_mlp,
            bias=self.mlp_bias,
        )
