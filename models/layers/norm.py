"""RMSNorm and LayerNorm."""

import jax
import jax.numpy as jnp
from jax import lax

from .adapter import AdapterVectors, by_token
from .axes import Axis, ModuleWithAxes
from .spec import BuildOptions


class Norm(ModuleWithAxes):
    # The engine sets these inside a step's program.
    adapter_weight: AdapterVectors | None = None
    adapter_bias: AdapterVectors | None = None

    def __init__(self, features: Axis, options: BuildOptions) -> None:
        self.kind = options.norm
        self.eps = options.norm_eps
        identity = 0 if self.kind == "rms_plus_one" else 1
        self.weight = self.declare("weight", (features,), options.dtype, options.stack, fill=identity)
        self.bias = self.declare("bias", (features,), options.dtype, options.stack) if self.kind == "layer" else None

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Normalises [tokens, ..., features]. Each kind rounds where transformers does."""
        values = inputs.astype(jnp.float32)
        weight = by_token(self.weight[...], self.adapter_weight, inputs.shape)
        if self.bias is not None:
            bias = by_token(self.bias[...], self.adapter_bias, inputs.shape)
            centred = values - values.mean(axis=-1, keepdims=True)
            return (unit_rms(centred, self.eps) * weight + bias).astype(weight.dtype)
        if self.kind == "rms_plus_one":
            return (unit_rms(values, self.eps) * (1 + weight.astype(jnp.float32))).astype(weight.dtype)
        if self.kind == "rms_float32":
            return (unit_rms(values, self.eps) * weight.astype(jnp.float32)).astype(weight.dtype)
        return unit_rms(values, self.eps).astype(weight.dtype) * weight


def unit_rms(values: jax.Array, eps: float) -> jax.Array:
    return values * lax.rsqrt(jnp.mean(values * values, axis=-1, keepdims=True) + eps)
