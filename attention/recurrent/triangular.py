"""Inverts the triangular system that the delta rule makes of a chunk, in XLA or inside a kernel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def invert_unit_lower(lower: jax.Array, matmul: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
    """The inverse of the identity plus `lower`, [..., size, size], which is zero on and above its diagonal.

    Each round joins pairs of diagonal blocks whose inverses are known. Every intermediate is a part of the result, so
    none is larger. The shorter series in powers of `lower` is not stable: they reach 1e17 when 64 keys are alike.
    """
    row = lax.broadcasted_iota(jnp.int32, lower.shape, lower.ndim - 2)
    column = lax.broadcasted_iota(jnp.int32, lower.shape, lower.ndim - 1)

    def between_blocks(level: jax.Array | int) -> jax.Array:
        """The entries that join two blocks of `2**level` rows: there, that is the highest bit to differ."""
        return jnp.where((row ^ column) >> level == 1, lower, 0.0)

    def join(level: jax.Array, inverse: jax.Array) -> jax.Array:
        return inverse - matmul(inverse, matmul(between_blocks(level), inverse))

    num_levels = (lower.shape[-1] - 1).bit_length()
    return lax.fori_loop(1, max(1, num_levels), join, jnp.where(row == column, 1.0, -between_blocks(0)))
