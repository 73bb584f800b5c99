"""The chunked form of the scan, which prefill takes, and the inverse that it needs under the delta rule.

`ScanTokens` gives the recurrence. Within a chunk, tokens are the rows of Q, K and V, and S is the state at its start.
The vector d holds the decays from the start through each token. D[t, s] is the decay from token s to token t, or zero
if s is the later one. With * for an elementwise product:

    updates    U = V                                            in Mamba-2
               U = (I + L)^-1 diag(beta) (V - diag(d) K S^T)    under the delta rule
               L = diag(beta) (D * K K^T), below its diagonal
    outputs    diag(d) Q S^T + (D * Q K^T) U
    next state d[last] S + U^T diag(D[last]) K

For a 16-bit model, the kernels multiply in bfloat16, and in float16 for the inverse. XLA on a GPU multiplies in TF32,
except for the inverse.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

LEAST_LOG_DECAY = -1e4  # as good as minus infinity, which a product with zero would turn into NaN


def invert_unit_triangle(
    triangle: jax.Array,  # [..., size, size] zero on the diagonal, and on one side of it
    row: jax.Array,  # each element's index
    column: jax.Array,
    times_triangle: Callable[[jax.Array], jax.Array],  # multiplies a matrix by `triangle`, which a kernel stores once
    matmul: Callable[[jax.Array, jax.Array], jax.Array],
) -> jax.Array:
    """Inverts the identity plus `triangle`.

    Each round joins pairs of diagonal blocks whose inverses are known. Every intermediate is a part of the result, so
    none is larger. The shorter series in powers of `triangle` is unstable: they reach 1e17 when 64 keys are alike.
    """

    def between_blocks(level: jax.Array | int, matrix: jax.Array) -> jax.Array:
        """Returns the entries that join two blocks of `2**level` rows, where bit `level` is the highest to differ."""
        return jnp.where((row >> level) ^ 1 == column >> level, matrix, 0.0)

    def join(level: jax.Array, inverse: jax.Array) -> jax.Array:
        return inverse - matmul(between_blocks(level, times_triangle(inverse)), inverse)

    num_levels = (triangle.shape[-1] - 1).bit_length()
    return lax.fori_loop(1, max(1, num_levels), join, jnp.where(row == column, 1.0, -between_blocks(0, triangle)))
