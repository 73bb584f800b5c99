"""One matrix product, in the form that XLA runs best."""

import jax
import jax.numpy as jnp
from jax import lax


def product(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """[rows, in] times [out, in], in float32."""
    if len(rows) == 1:
        # This reads the matrix where it lies in the stack, and a dot would copy it first.
        return (rows.astype(jnp.float32) * matrix.astype(jnp.float32)).sum(axis=1)[None]
    # Left alone, a GPU rounds float32 operands to ten bits.
    precision = lax.Precision.HIGHEST if rows.dtype == jnp.float32 else None
    matrix = matrix.astype(rows.dtype)
    return jnp.einsum("ri,oi->ro", rows, matrix, precision=precision, preferred_element_type=jnp.float32)
