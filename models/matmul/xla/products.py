"""One matrix product, in the form that XLA runs best."""

import jax
import jax.numpy as jnp
from jax import lax


def product(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """[rows, in] times [out, in], in float32."""
    return sum_of_products([rows], [matrix])


def sum_of_products(parts: list[jax.Array], matrices: list[jax.Array]) -> jax.Array:
    """`product`, with the inputs in several parts of one size."""
    pairs = list(zip(parts, matrices, strict=True))
    if len(parts[0]) == 1:
        # This reads a matrix where it lies in the stack, and a dot would copy it first.
        first, *others = [rows.astype(jnp.float32) * matrix.astype(jnp.float32) for rows, matrix in pairs]
        return sum(others, first).sum(axis=1)[None]
    first, *others = [_dot(rows, matrix.astype(rows.dtype)) for rows, matrix in pairs]
    return sum(others, first)


def _dot(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    # Left alone, a GPU rounds float32 operands to ten bits.
    precision = lax.Precision.HIGHEST if rows.dtype == jnp.float32 else None
    return jnp.einsum("ri,oi->ro", rows, matrix, precision=precision, preferred_element_type=jnp.float32)
