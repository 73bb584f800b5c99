"""Decides whether an activation can run inside a Pallas kernel."""

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from .config import Activation

# What both dialects lower in every JAX that is supported. The exact GELU, for one, needs more.
_FUSABLE = {"add", "convert_element_type", "integer_pow", "jit", "logistic", "max", "min", "mul", "neg", "sub", "tanh"}


def is_fusable(activation: Activation) -> bool:
    values = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    traced = jax.make_jaxpr(activation)(values, values)
    return not traced.consts and _primitives(traced.jaxpr) <= _FUSABLE


def _primitives(jaxpr: Jaxpr) -> set[str]:
    names = set()
    for equation in jaxpr.eqns:
        names.add(equation.primitive.name)
        for inner in jaxprs_in_params(equation.params):
            names |= _primitives(inner)
    return names
