"""Types and integer arithmetic for Pallas kernels."""

from typing import Any

import jax

# Pallas would import this while it lowers its first kernel. That changes the key of every jit cache, so all that had
# been compiled until then would be compiled again.
import jax.experimental.pallas.fuser
import jax.numpy as jnp

type Ref = Any  # a buffer or barrier inside a kernel; Pallas has no one public type for these


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def divisors(number: int, most: int) -> list[int]:
    """Returns the number's divisors up to `most` in rising order, and always 1."""
    return [1] + [divisor for divisor in range(2, most + 1) if number % divisor == 0]


def largest_divisor(number: int, most: int) -> int:
    return divisors(number, most)[-1]


def opaque_zero(count: jax.Array) -> jax.Array:
    """Returns zero for a count that is never negative. Added to a value, it keeps that from being computed earlier."""
    return jnp.minimum(jax.lax.optimization_barrier(count), 0)
