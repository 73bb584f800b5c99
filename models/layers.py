"""The layers that decoders are made of.

`stack` is the leading shape of a layer's weights. A decoder holds one block whose weights are stacked over its depth,
and calls it one slice at a time, so a program takes a dozen arrays rather than hundreds.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

type Stack = tuple[int, ...]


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


class Linear(nnx.Module):
    def __init__(self, in_size: int, out_size: int, dtype: str, stack: Stack = (), bias: bool = False) -> None:
        # [out, in] is how checkpoints store it, and is twice as fast as [in, out] for few tokens on a CPU.
        self.weight = nnx.Param(jnp.zeros((*stack, out_size, in_size), dtype))
        self.bias = nnx.Param(jnp.zeros((*stack, out_size), dtype)) if bias else None

    def __call__(self, inputs: jax.Array) -> jax.Array:
        outputs = _product(inputs, self.weight[...])
        return outputs if self.bias is None else outputs + jnp.broadcast_to(self.bias[...], outputs.shape)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, dtype: str, stack: Stack = ()) -> None:
        self.weight = nnx.Param(jnp.ones((*stack, size), dtype))
        self.eps = eps

    def __call__(self, inputs: jax.Array) -> jax.Array:
        wide = inputs.astype(jnp.float32)
        normalised = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return normalised.astype(inputs.dtype) * jnp.broadcast_to(self.weight[...], inputs.shape)


class GatedMLP(nnx.Module):
    def __init__(self, size: int, intermediate_size: int, dtype: str, stack: Stack = (), bias: bool = False) -> None:
        self.gate_up = Linear(size, 2 * intermediate_size, dtype, stack, bias)
        self.down = Linear(intermediate_size, size, dtype, stack, bias)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        gate, up = jnp.split(self.gate_up(inputs).astype(jnp.float32), 2, axis=-1)
        return self.down((jax.nn.silu(gate) * up).astype(inputs.dtype))
