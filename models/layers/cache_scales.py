"""A checkpoint's scales for an FP8 cache. Attention is linear in each of its inputs, so the kernels need none."""

import jax
import jax.numpy as jnp

from ...attention import AttentionConfig
from .axes import ModuleWithAxes, axis
from .quantized import QuantizedVariable
from .spec import BuildOptions


class CacheScales(ModuleWithAxes):
    """The cache holds keys and values divided by them. A layer that reads another's cache has a copy of that one's."""

    def __init__(self, config: AttentionConfig, options: BuildOptions) -> None:
        self.group_size = config.group_size
        axes = (axis("kv_heads", config.num_kv_heads),)
        self.k_scale = self.declare("k_scale", axes, jnp.float32, options.stack, fill=1, kind=QuantizedVariable)
        self.v_scale = self.declare("v_scale", axes, jnp.float32, options.stack, fill=1, kind=QuantizedVariable)

    def scale_inputs(self, qkv: jax.Array) -> jax.Array:
        """`qkv` is [tokens, heads, head_dim], and may hold only the queries."""
        k_scale = self.k_scale[...]
        factors = jnp.concatenate([jnp.repeat(k_scale, self.group_size), 1 / k_scale, 1 / self.v_scale[...]])
        scaled = qkv.astype(jnp.float32) * factors[None, : qkv.shape[1], None]
        limit = float(jnp.finfo(qkv.dtype).max) / 4  # RoPE would make NaN of a key that overflowed float16
        return jnp.clip(scaled, -limit, limit).astype(qkv.dtype)

    def scale_outputs(self, attended: jax.Array) -> jax.Array:
        factors = jnp.repeat(self.v_scale[...], self.group_size)
        return (attended.astype(jnp.float32) * factors[None, :, None]).astype(attended.dtype)
