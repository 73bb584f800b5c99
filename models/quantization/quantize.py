"""Makes quantized weights: FP8 ones from wider ones, and random ones in 4 bits."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax

from ...compilation.stored_jit import stored_jit
from .array import FP8, FP8_MAX, QuantizedArray
from .scheme import QuantScheme


@stored_jit(static=["scheme"])
def quantize_fp8(weight: jax.Array, scheme: QuantScheme) -> QuantizedArray:
    """Quantizes [..., out, in], with scales that take each group's largest value to FP8's largest."""
    if weight.ndim > 2:  # so that only one matrix is ever held in float32
        return lax.map(functools.partial(quantize_fp8, scheme=scheme), weight)
    in_size = weight.shape[1]
    group_size = scheme.group_size or in_size
    padded = jnp.pad(weight.astype(jnp.float32), [(0, 0), (0, -in_size % group_size)])
    groups = rearrange(padded, "out (group member) -> out group member", member=group_size)
    scales = jnp.maximum(jnp.abs(groups).max(axis=2, keepdims=True) / FP8_MAX, jnp.finfo(jnp.float32).tiny)
    values = jnp.clip(groups / scales, -FP8_MAX, FP8_MAX).astype(FP8)
    return QuantizedArray(lax.collapse(values, 1, 3)[:, :in_size], scales[:, :, 0].T, None, scheme)


@stored_jit(static=["scheme", "shape", "dtype"])
def random_4bit(seed: jax.Array, scheme: QuantScheme, shape: tuple[int, ...], dtype: Any) -> QuantizedArray:
    """Returns a random 4-bit weight, scaled so that activations stay near 1 at any width."""
    shapes = QuantizedArray.abstract(scheme, shape, dtype)
    exponent = -3 - round(math.log2(shape[-1]) / 2)
    scale = 127 + exponent if scheme.kind == "fp4" else 2.0**exponent
    return QuantizedArray(
        values=jax.random.bits(jax.random.key(seed), shapes.values.shape, jnp.uint8),
        scales=jnp.full_like(shapes.scales, scale),
        zeros=None if shapes.zeros is None else jnp.zeros_like(shapes.zeros),
        scheme=scheme,
    )
