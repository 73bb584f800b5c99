"""Gates other than SwiGLU, in JAX and in float64."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

LIMIT = 1.0  # low enough to clamp many of a sample's values


class Gate(NamedTuple):
    function: Callable
    reference: Callable


def clamped_swiglu(gate, up):
    gate = jnp.minimum(gate, LIMIT)
    return gate * jax.nn.sigmoid(1.702 * gate) * (jnp.clip(up, -LIMIT, LIMIT) + 1)


def _clamped_swiglu_reference(gate, up):
    gate = np.minimum(gate, LIMIT)
    return gate / (1 + np.exp(-1.702 * gate)) * (up.clip(-LIMIT, LIMIT) + 1)


def _tanh_gelu_reference(gate, up):
    return gate / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) * up


def _exact_gelu_reference(gate, up):
    return gate / 2 * (1 + np.vectorize(math.erf, otypes=[float])(gate / math.sqrt(2))) * up


GATES = {
    "clamped swiglu": Gate(clamped_swiglu, _clamped_swiglu_reference),
    "tanh gelu": Gate(lambda gate, up: jax.nn.gelu(gate, approximate=True) * up, _tanh_gelu_reference),
    "exact gelu": Gate(lambda gate, up: jax.nn.gelu(gate, approximate=False) * up, _exact_gelu_reference),
}
