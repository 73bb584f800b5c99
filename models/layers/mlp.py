"""The dense feed-forward part."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx

from ..context import Context
from .activations import ACTIVATIONS
from .axes import axis
from .linear import Linear
from .spec import BuildOptions, FeedForwardSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class MLPSpec(FeedForwardSpec):
    name = "mlp"

    intermediate_size: int
    activation: str = "silu"
    is_gated: bool = True
    bias: bool = False

    def build(self, options: BuildOptions) -> "MLP":
        return MLP(self, options)

    def shard(self, num_shards: int) -> Self:
        return dataclasses.replace(self, intermediate_size=self.intermediate_size // num_shards)


class MLP(nnx.Module):
    def __init__(self, spec: MLPSpec, options: BuildOptions) -> None:
        self.spec = spec
        inner = axis("mlp", spec.intermediate_size)
        gate_and_up = inner + inner if spec.is_gated else inner
        self.up = Linear(options.hidden_axis, gate_and_up, options, bias=spec.bias, takes_lora=True)
        self.down = Linear(inner, options.hidden_axis, options, bias=spec.bias, takes_lora=True)

    def __call__(self, inputs: jax.Array, context: Context, sums_shards: bool = True) -> jax.Array:
        activation = ACTIVATIONS[self.spec.activation]
        projected = self.up(inputs, context).astype(jnp.float32)
        if self.spec.is_gated:
            gate, up = jnp.split(projected, 2, axis=-1)
            activated = activation(gate) * up
        else:
            activated = activation(projected)
        return self.down(activated.astype(inputs.dtype), context, sums_shards)
