"""The layers that decoders are made of.

`stack` is the leading shape of a layer's weights. A decoder holds one block per kind of layer, whose weights are
stacked, and calls it one slice at a time, so a program takes a dozen arrays rather than hundreds.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from ..attention import AttentionConfig
from .config import SHARD_AXES, ModelConfig
from .context import Context

type Stack = tuple[int, ...]

# By their names in transformers.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), functools.partial(jax.nn.gelu, approximate=True)),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}


def wide_product(inputs: jax.Array, weight: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """[..., in] times [out, in], summed in float32 and returned in `dtype`."""
    # Left alone, a GPU rounds float32 operands to ten bits.
    precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    return jnp.einsum("...i,oi->...o", inputs, weight, precision=precision, preferred_element_type=dtype)


@jax.jit
def _product(inputs: jax.Array, weight: jax.Array) -> jax.Array:
    # A CPU has fast 16-bit products only with float32 results. A GPU would pay to write those out.
    return lax.platform_dependent(
        cpu=lambda: wide_product(inputs, weight).astype(inputs.dtype),
        default=lambda: wide_product(inputs, weight, inputs.dtype),
    )


class LowRank(NamedTuple):
    """The adapters of all slots, side by side, so that two plain products serve any mix of them."""

    shrink: jax.Array  # [slots * width, in]
    expand: jax.Array  # [out, slots * width] scaled; a fused weight's parts each have their own columns

    def __call__(self, inputs: jax.Array, token_adapters: jax.Array) -> jax.Array:
        """`token_adapters` is [tokens, slots], and true at most once in a row."""
        is_own = jnp.repeat(token_adapters, len(self.shrink) // token_adapters.shape[1], axis=1)
        return _product(jnp.where(is_own, _product(inputs, self.shrink), 0), self.expand)


class Linear(nnx.Module):
    adapters: LowRank | None = None  # the engine sets it inside a step's program

    def __init__(
        self, in_size: int, out_size: int, dtype: str, stack: Stack = (), bias: bool = False, in_shards: int = 1
    ) -> None:
        # [out, in] is how checkpoints store it, and is twice as fast as [in, out] for few tokens on a CPU.
        self.weight = nnx.Param(jnp.zeros((*stack, out_size, in_size), dtype))
        self.bias = nnx.Param(jnp.zeros((*stack, out_size), dtype)) if bias else None
        self.in_shards = in_shards  # devices that each have a part of the inputs

    def __call__(self, inputs: jax.Array, token_adapters: jax.Array | None = None) -> jax.Array:
        outputs = _product(inputs, self.weight[...])
        if self.adapters is not None and token_adapters is not None:
            outputs += self.adapters(inputs, token_adapters)
        if self.in_shards > 1:
            outputs = lax.psum(outputs, SHARD_AXES)
        return outputs if self.bias is None else outputs + jnp.broadcast_to(self.bias[...], outputs.shape)


class Norm(nnx.Module):
    def __init__(self, size: int, config: ModelConfig, stack: Stack = ()) -> None:
        self.kind, self.eps = config.norm, config.norm_eps
        self.weight = nnx.Param(jnp.full((*stack, size), self.kind != "rms_plus_one", config.dtype))
        self.bias = nnx.Param(jnp.zeros((*stack, size), config.dtype)) if self.kind == "layer" else None

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Each kind rounds where transformers does."""
        wide, weight = inputs.astype(jnp.float32), jnp.broadcast_to(self.weight[...], inputs.shape)
        if self.bias is not None:
            centred = unit_rms(wide - wide.mean(axis=-1, keepdims=True), self.eps)
            return (centred * weight + jnp.broadcast_to(self.bias[...], inputs.shape)).astype(weight.dtype)
        if self.kind == "rms_plus_one":
            return (unit_rms(wide, self.eps) * (1 + weight.astype(jnp.float32))).astype(weight.dtype)
        return unit_rms(wide, self.eps).astype(weight.dtype) * weight


def unit_rms(values: jax.Array, eps: float) -> jax.Array:
    return values * lax.rsqrt(jnp.mean(values * values, axis=-1, keepdims=True) + eps)


class MLP(nnx.Module):
    def __init__(self, inner_size: int, config: ModelConfig, stack: Stack = ()) -> None:
        size, dtype, bias = config.hidden_size, config.dtype, config.mlp_bias
        self.activation, self.is_gated = config.activation, config.gated_mlp
        self.up = Linear(size, (1 + self.is_gated) * inner_size, dtype, stack, bias)  # the gate's rows come first
        self.down = Linear(inner_size, size, dtype, stack, bias, config.num_shards)

    def __call__(self, inputs: jax.Array, context: Context) -> jax.Array:
        raised = self.up(inputs, context.token_adapters)
        first, *gated = jnp.split(raised.astype(jnp.float32), 1 + self.is_gated, axis=-1)
        activated = math.prod(gated, start=ACTIVATIONS[self.activation](first))
        return self.down(activated.astype(inputs.dtype), context.token_adapters)


class Attention(nnx.Module):
    def __init__(self, shape: AttentionConfig, config: ModelConfig, stack: Stack = ()) -> None:
        size, head_dim, dtype = config.hidden_size, shape.head_dim, config.dtype
        self.num_heads, self.num_kv_heads, self.head_dim = shape.num_heads, shape.num_kv_heads, head_dim
        self.qkv = Linear(size, (shape.num_heads + 2 * shape.num_kv_heads) * head_dim, dtype, stack, config.qkv_bias)
        self.q_norm = Norm(head_dim, config, stack) if config.qk_norm else None
        self.k_norm = Norm(head_dim, config, stack) if config.qk_norm else None
        self.out = Linear(shape.num_heads * head_dim, size, dtype, stack, config.out_bias, config.num_shards)

    def __call__(self, inputs: jax.Array, context: Context, layer: int) -> jax.Array:
        qkv = self.qkv(inputs, context.token_adapters).reshape(len(inputs), -1, self.head_dim)
        if self.q_norm is not None and self.k_norm is not None:
            # Choosing by head is one kernel on a GPU, where splitting and joining would be three.
            head = jnp.arange(qkv.shape[1])[None, :, None]
            normalised = jnp.where(head < self.num_heads, self.q_norm(qkv), self.k_norm(qkv))
            qkv = jnp.where(head < self.num_heads + self.num_kv_heads, normalised, qkv)
        return self.out(context.attend(qkv, layer).reshape(len(inputs), -1), context.token_adapters)
