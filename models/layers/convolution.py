"""The short causal convolution that recurrent mixers start with. It keeps its last inputs in the state "conv"."""

from collections.abc import Callable

import jax
from einops import rearrange

from ...attention.recurrent.config import RecurrentBackend, ScanShape
from ...attention.recurrent.convolution import Heads, convolve, convolve_heads
from ..context import Context, RecurrentBatch
from .axes import Axis, ModuleWithAxes, axis
from .spec import BuildOptions


class Convolution(ModuleWithAxes):
    def __init__(self, channels: Axis, conv_len: int, options: BuildOptions, *, bias: bool = False) -> None:
        axes = channels, axis("in_channels", 1), axis("taps", conv_len)
        self.weight = self.declare("weight", axes, options.dtype, options.stack)
        self.bias = self.declare("bias", (channels,), options.dtype, options.stack) if bias else None

    def __call__(self, inputs: jax.Array, context: Context, layer: int) -> jax.Array:
        def update(pool: jax.Array, batch: RecurrentBatch) -> tuple[jax.Array, jax.Array]:
            return convolve(inputs, self._taps(), pool, batch.metadata, batch.first_row, batch.positions)

        outputs = context.with_state(layer, "conv", update)
        return outputs if self.bias is None else outputs + self.bias[None]

    def into_heads(
        self,
        inputs: jax.Array,  # [tokens, channels or more]
        shape: ScanShape,
        activation: Callable[[jax.Array], jax.Array],
        backend: RecurrentBackend,
        context: Context,
        layer: int,
    ) -> Heads:
        """Returns a delta net's queries, keys and values. Its convolution has no bias."""

        def update(pool: jax.Array, batch: RecurrentBatch) -> tuple[Heads, jax.Array]:
            step = batch.metadata, batch.first_row, batch.positions
            return convolve_heads(shape, backend, activation, inputs, self._taps(), pool, *step)

        return context.with_state(layer, "conv", update)

    def _taps(self) -> jax.Array:
        return rearrange(self.weight[...], "channel 1 tap -> tap channel")
