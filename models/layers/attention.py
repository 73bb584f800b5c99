"""The attention mixer: projections around the context's paged attention."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from einops import rearrange

from ...attention import AttentionConfig
from ..cache_spec import EncoderOnlyCacheSpec, PagedCacheSpec, SharedCacheSpec
from ..context import Context
from .axes import ModuleWithAxes, axis
from .cache_scales import CacheScales
from .linear import Linear
from .norm import Norm, unit_rms
from .spec import BuildOptions, MixerSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
    name = "attention"

    config: AttentionConfig
    qk_norm: bool = False  # each head's queries and keys are normalised before RoPE
    qkv_bias: bool = False
    out_bias: bool = False
    v_norm: bool = False  # with `qk_norm`, values are normalised too, with no weights
    keys_are_values: bool = False  # one projection gives both, before their norms
    has_output_gate: bool = False  # each head's queries are followed by a gate on its output
    kv_source: int | None = None  # the earlier layer whose keys and values it reads; None: it has its own

    @property
    def cache(self) -> PagedCacheSpec | SharedCacheSpec | EncoderOnlyCacheSpec:
        if not self.config.is_causal:
            return EncoderOnlyCacheSpec(self.config)
        return PagedCacheSpec(self.config) if self.kv_source is None else SharedCacheSpec(self.kv_source)

    @property
    def projection(self) -> str:
        if self.kv_source is not None:
            return "q"
        return "qk" if self.keys_are_values else "qkv"

    def build(self, options: BuildOptions) -> "Attention":
        return Attention(self, options)

    def shard(self, num_shards: int) -> Self:
        num_heads = self.config.num_heads // num_shards
        num_kv_heads = max(1, self.config.num_kv_heads // num_shards)
        config = dataclasses.replace(self.config, num_heads=num_heads, num_kv_heads=num_kv_heads)
        return dataclasses.replace(self, config=config)

    def with_dtype(self, dtype: str) -> Self:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, dtype=dtype))


class Attention(ModuleWithAxes):
    """Its first projection is named for what it gives: `qkv`, `qk` or `q`."""

    def __init__(self, spec: AttentionSpec, options: BuildOptions) -> None:
        self.spec = spec
        self.eps = options.norm_eps
        config = spec.config
        heads = axis("heads", config.num_heads, config.head_dim)
        queries = axis("heads", config.num_heads, 2 * config.head_dim) if spec.has_output_gate else heads
        kv_heads = axis("kv_heads", config.num_kv_heads, config.head_dim)
        one_head = axis("head_dim", config.head_dim)
        hidden = options.hidden_axis
        projected = queries + kv_heads * len(spec.projection.removeprefix("q"))
        setattr(self, spec.projection, Linear(hidden, projected, options, bias=spec.qkv_bias, takes_lora=True))
        self.q_norm = Norm(one_head, options) if spec.qk_norm else None
        self.k_norm = Norm(one_head, options) if spec.qk_norm and spec.kv_source is None else None
        self.out = Linear(heads, hidden, options, bias=spec.out_bias, takes_lora=True)
        self.cache_scales = CacheScales(config, options) if options.has_cache_scales else None
        if config.has_sinks:
            self.sinks = self.declare("sinks", (axis("heads", config.num_heads),), options.dtype, options.stack)

    def __call__(self, inputs: jax.Array, context: Context, layer: int) -> jax.Array:
        spec = self.spec
        config = spec.config
        projected = getattr(self, spec.projection)(inputs, context)
        qkv = rearrange(projected, "token (head dim) -> token head dim", dim=config.head_dim)
        gate = None
        if spec.has_output_gate:
            paired, others = jnp.split(qkv, [2 * config.num_heads], axis=1)
            queries, gate = rearrange(paired, "token (head kind) dim -> kind token head dim", kind=2)
            qkv = jnp.concatenate([queries, others], axis=1)
        if spec.projection == "qk":
            qkv = jnp.concatenate([qkv, qkv[:, config.num_heads :]], axis=1)
        qkv = self._normalise(qkv)
        if self.cache_scales is not None:
            qkv = self.cache_scales.scale_inputs(qkv)
        if config.has_sinks:
            attended = context.attend_with_sinks(qkv, layer, self.sinks[...])
        else:
            attended = context.attend(qkv, layer)
        if self.cache_scales is not None:
            attended = self.cache_scales.scale_outputs(attended)
        if gate is not None:
            attended = (attended * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(attended.dtype)
        return self.out(rearrange(attended, "token head dim -> token (head dim)"), context)

    def _normalise(self, qkv: jax.Array) -> jax.Array:
        if self.q_norm is None:
            return qkv
        if self.k_norm is None:
            return self.q_norm(qkv)
        config = self.spec.config
        values = unit_rms(qkv.astype(jnp.float32), self.eps).astype(qkv.dtype) if self.spec.v_norm else qkv
        # Choosing by head is one kernel on a GPU, where splitting and joining would be three.
        head = jnp.arange(qkv.shape[1])[None, :, None]
        normalised = jnp.where(head < config.num_heads, self.q_norm(qkv), self.k_norm(qkv))
        return jnp.where(head < config.num_heads + config.num_kv_heads, normalised, values)
