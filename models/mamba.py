"""The Mamba-2 layer. Its parts have the names that checkpoints give them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ..attention.recurrent import RecurrentConfig, ScanInputs
from .config import SHARD_AXES, ModelConfig
from .context import Context
from .layers import ACTIVATIONS, Linear, Stack


class Convolution(nnx.Module):
    def __init__(self, shape: RecurrentConfig, stack: Stack) -> None:
        self.weight = nnx.Param(jnp.zeros((*stack, shape.conv_channels, 1, shape.conv_len), shape.dtype))
        self.bias = nnx.Param(jnp.zeros((*stack, shape.conv_channels), shape.dtype)) if shape.conv_bias else None

    def __call__(self, inputs: jax.Array, context: Context, layer: int) -> jax.Array:
        outputs = context.convolve(inputs, self.weight[:, 0].T, layer)
        return outputs if self.bias is None else outputs + self.bias[None]


class GatedNorm(nnx.Module):
    def __init__(self, shape: RecurrentConfig, eps: float, stack: Stack) -> None:
        self.num_groups, self.shards_per_group, self.eps = shape.num_groups, shape.shards_per_group, eps
        self.weight = nnx.Param(jnp.ones((*stack, shape.num_heads * shape.head_dim), shape.dtype))

    def __call__(self, inputs: jax.Array, gate: jax.Array) -> jax.Array:
        groups = (inputs * jax.nn.silu(gate.astype(jnp.float32))).reshape(len(inputs), self.num_groups, -1)
        squares = jnp.mean(groups * groups, axis=-1, keepdims=True)
        if self.shards_per_group > 1:
            by_group = lax.all_gather(squares, SHARD_AXES).reshape(-1, self.shards_per_group, *squares.shape)
            squares = by_group.mean(axis=1)[lax.axis_index(SHARD_AXES) // self.shards_per_group]
        return (groups * lax.rsqrt(squares + self.eps)).reshape(inputs.shape).astype(gate.dtype) * self.weight[None]


class Mamba(nnx.Module):
    def __init__(self, shape: RecurrentConfig, config: ModelConfig, stack: Stack = ()) -> None:
        size, inner, heads = config.hidden_size, shape.num_heads * shape.head_dim, shape.num_heads
        self.shape, self.activation = shape, config.activation
        self.in_proj = Linear(size, inner + shape.conv_channels + heads, config.dtype, stack, shape.projection_bias)
        self.conv1d = Convolution(shape, stack)
        # These end up in an exponent, so they stay in float32.
        self.A_log = nnx.Param(jnp.zeros((*stack, heads), jnp.float32))
        self.dt_bias = nnx.Param(jnp.zeros((*stack, heads), jnp.float32))
        self.D = nnx.Param(jnp.ones((*stack, heads), config.dtype))
        self.norm = GatedNorm(shape, config.norm_eps, stack)
        self.out_proj = Linear(inner, size, config.dtype, stack, shape.projection_bias, config.num_shards)

    def __call__(self, inputs: jax.Array, context: Context, layer: int) -> jax.Array:
        shape, tokens = self.shape, len(inputs)
        inner = shape.num_heads * shape.head_dim
        gate, mixed, step = jnp.split(self.in_proj(inputs), [inner, inner + shape.conv_channels], axis=-1)
        mixed = ACTIVATIONS[self.activation](self.conv1d(mixed, context, layer))
        values = mixed[:, :inner].reshape(tokens, shape.num_heads, shape.head_dim)
        keys, queries = jnp.unstack(mixed[:, inner:].reshape(tokens, 2, shape.num_groups, shape.state_size), axis=1)
        step = jnp.clip(jax.nn.softplus(step + self.dt_bias[None]), *shape.time_step_limits)
        log_decay = -jnp.exp(self.A_log[None]) * step
        scanned = context.scan(ScanInputs(values * step[..., None], log_decay, keys, queries), layer)
        return self.out_proj(self.norm((scanned + values * self.D[None, :, None]).reshape(tokens, inner), gate))
