"""The attention mixer: projections around the context's paged attention."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx

from ...attention import AttentionConfig
from ..cache_spec import PagedCacheSpec
from ..context import Context
from .axes import axis
from .linear import Linear
from .norm import Norm
from .spec import BuildOptions, MixerSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
    name = "attention"

    config: AttentionConfig
    qk_norm: bool = False  # each head's queries and keys are normalised before RoPE
    qkv_bias: bool = False
    out_bias: bool = False

    @property
    def cache(self) -> PagedCacheSpec:
        return PagedCacheSpec(self.config)

    def build(self, options: BuildOptions) -> "Attention":
        return Attention(self, options)

    def shard(self, num_shards: int) -> Self:
        num_heads = self.config.num_heads // num_shards
        num_kv_heads = max(1, self.config.num_kv_heads // num_shards)
        config = dataclasses.replace(self.config, num_heads=num_heads, num_kv_heads=num_kv_heads)
        return dataclasses.replace(self, config=config)

    def with_dtype(self, dtype: str) -> Self:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, dtype=dtype))


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, options: BuildOptions) -> None:
        self.num_heads = spec.config.num_heads
        self.num_kv_heads = spec.config.num_kv_heads
        self.head_dim = spec.config.head_dim
        heads = axis("heads", self.num_heads, self.head_dim)
        kv_heads = axis("kv_heads", self.num_kv_heads, self.head_dim)
        one_head = axis("head_dim", self.head_dim)
        hidden = options.hidden_axis
        self.qkv = Linear(hidden, heads + kv_heads + kv_heads, options, bias=spec.qkv_bias, takes_lora=True)
        self.q_norm = Norm(one_head, options) if spec.qk_norm else None
        self.k_norm = Norm(one_head, options) if spec.qk_norm else None
        self.out = Linear(heads, hidden, options, bias=spec.out_bias, takes_lora=True)

    def __call__(self, inputs: jax.Array, context: Context, layer: int) -> jax.Array:
        qkv = rearrange(self.qkv(inputs, context.lora_mask), "token (head dim) -> token head dim", dim=self.head_dim)
        if self.q_norm is not None and self.k_norm is not None:
            # Choosing by head is one kernel on a GPU, where splitting and joining would be three.
            head = jnp.arange(qkv.shape[1])[None, :, None]
            normalised = jnp.where(head < self.num_heads, self.q_norm(qkv), self.k_norm(qkv))
            qkv = jnp.where(head < self.num_heads + self.num_kv_heads, normalised, qkv)
        attended = context.attend(qkv, layer)
        return self.out(rearrange(attended, "token head dim -> token (head dim)"), context.lora_mask)
