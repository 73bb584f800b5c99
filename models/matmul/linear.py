"""A dense layer with quantized weights."""

import functools

import jax
import jax.numpy as jnp

from ..quantization.array import QuantizedArray
from .backend import get_kernels
from .config import MatmulBackend


# Jitted, so that unrolled layers are traced and lowered once.
@functools.partial(jax.jit, static_argnames="backend")
def apply_linear(
    backend: MatmulBackend,
    inputs: jax.Array,  # [tokens, in]
    weights: QuantizedArray,  # [layers, out, in]
    layer: jax.Array | int,
) -> jax.Array:
    """[tokens, out] in the inputs' type, summed in float32. One token's NaN reaches no other."""
    if inputs.ndim != 2 or len(weights.shape) != 3 or inputs.shape[1] != weights.shape[2]:
        raise ValueError(f"inputs of {inputs.shape} don't fit a stack of weights of {weights.shape}")
    return get_kernels(backend.name).multiply_dense(backend, inputs, weights, jnp.asarray(layer, jnp.int32))
