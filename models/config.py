"""The shape of a decoder, whatever family it comes from."""

import dataclasses
import functools
from typing import Literal

from ..attention import AttentionConfig
from ..attention.recurrent import RecurrentConfig

type LayerConfig = AttentionConfig | RecurrentConfig

# The mesh's axes that a model is split over. Devices that differ only in the second hold the same KV heads.
SHARD_AXES = ("tensor", "context")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    max_positions: int | None  # None: nothing in the model limits the context
    dtype: str
    layers: tuple[LayerConfig, ...]  # the engine sets the page size and the backend
    architecture: str | None = None  # of the family that names its tensors; None: it came from no checkpoint

    # Only the built-in decoder reads the rest.
    intermediate_size: int | None = None  # None: layers have no MLP
    activation: str = "silu"
    gated_mlp: bool = True
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    norm_eps: float = 1e-6
    qk_norm: bool = False  # each head's queries and keys are normalised before RoPE
    output_norms: bool = False  # so is what a layer adds to the residual stream
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = False
    learned_positions: bool = False
    float32_residual: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what a layer adds
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap); None: they stay
    num_shards: int = 1  # above 1, the heads and the MLP's size are those of one device; see shards.py

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))  # a config must be hashable
        if not self.layers or not all(isinstance(layer, AttentionConfig | RecurrentConfig) for layer in self.layers):
            raise ValueError("layers must hold an AttentionConfig for each layer, and at least one")
        if any(group.dtype != self.dtype for group in self.groups):
            raise ValueError(f"each layer must have the model's dtype, {self.dtype!r}")
        attending = [group for group in self.groups if isinstance(group, AttentionConfig)]
        if len({(group.num_kv_heads, group.head_dim) for group in attending}) > 1:
            raise ValueError("all attention layers share one pool, so they need the same num_kv_heads and head_dim")
        if len({group.rope.long_threshold for group in attending} - {None}) > 1:
            raise ValueError("all layers with LongRoPE need the same long_threshold")

    @functools.cached_property
    def groups(self) -> tuple[LayerConfig, ...]:
        """The different kinds of layer. Those of a kind share a stack of weights, and a cache group."""
        return tuple(dict.fromkeys(self.layers))

    @functools.cached_property
    def members(self) -> tuple[tuple[int, ...], ...]:
        """Each group's layers."""
        return tuple(tuple(at for at, layer in enumerate(self.layers) if layer == group) for group in self.groups)

    def place_of(self, layer: int) -> tuple[int, int]:
        """A layer's group, and its index there."""
        if not 0 <= layer < len(self.layers):
            raise ValueError(f"layer must be between 0 and {len(self.layers) - 1}, not {layer}")
        group = self.groups.index(self.layers[layer])
        return group, self.members[group].index(layer)

    @property
    def long_threshold(self) -> int | None:
        """LongRoPE's; None for a model without it."""
        found = (group.rope.long_threshold for group in self.groups if isinstance(group, AttentionConfig))
        return next(filter(None, found), None)
