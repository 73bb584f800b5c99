"""The short causal convolution that recurrent mixers start with. It keeps its last inputs in the state "conv"."""

import jax
from einops import rearrange

from ...attention.recurrent.mamba2 import convolve
from ..context import Context, RecurrentBatch
from .axes import Axis, ModuleWithAxes, axis
from .spec import BuildOptions


class Convolution(ModuleWithAxes):
    def __init__(self, channels: Axis, conv_len: int, options: BuildOptions, *, bias: bool = False) -> None:
        axes = channels, axis("in_channels", 1), axis("taps", conv_len)
        self.weight = self.declare("weight", axes, options.dtype, options.stack)
        self.bias = self.declare("bias", (channels,), options.dtype, options.stack) if bias else None

    def __call__(self, inputs: jax.Array, context: Context, layer: int) -> jax.Array:
        taps = rearrange(self.weight[...], "channel 1 tap -> tap channel")

        def update(pool: jax.Array, batch: RecurrentBatch) -> tuple[jax.Array, jax.Array]:
            return convolve(inputs, taps, pool, batch.metadata, batch.first_row, batch.positions)

        outputs = context.with_state(layer, "conv", update)
        return outputs if self.bias is None else outputs + self.bias[None]
