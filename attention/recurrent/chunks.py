"""The chunked form of the scan, which prefill takes, and the inverse that it needs under the delta rule.

`ScanTokens` gives the recurrence. Within a chunk, tokens are the rows of Q, K and V, and S is the state at its start.
The vector d holds the decays from the start through each token. D[t, s] is the decay from token s to token t, or zero
if s is the later one. With * for an elementwise product:

    updates    U = V                                            in Mamba-2
               U = (I + L)^-1 diag(beta) (V - diag(d) K S^T)    under the delta rule
               L = diag(beta) (D * K K^T), below its diagonal
    outputs    diag(d) Q S^T + (D * Q K^T) U
    next state d[last] S + U^T diag(D[last]) K

On a GPU, a 16-bit model's products are in TF32, except those of the inverse.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def invert_unit_lower(lower: jax.Array, matmul: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
    """Inverts the identity plus [..., size, size] `lower`, which is zero on and above its diagonal.

    Each round joins pairs of diagonal blocks whose inverses are known. Every intermediate is a part of the result, so
    none is larger. The shorter series in powers of `lower` is not stable: they reach 1e17 when 64 keys are alike.
    """
    row = lax.broadcasted_iota(jnp.int32, lower.shape, lower.ndim - 2)
    column = lax.broadcasted_iota(jnp.int32, lower.shape, lower.ndim - 1)

    def between_blocks(level: jax.Array | int) -> jax.Array:
        """Returns the entries that join two blocks of `2**level` rows, where bit `level` is the highest to differ."""
        return jnp.where((row ^ column) >> level == 1, lower, 0.0)

    def join(level: jax.Array, inverse: jax.Array) -> jax.Array:
        return inverse - matmul(inverse, matmul(between_blocks(level), inverse))

    num_levels = (lower.shape[-1] - 1).bit_length()
    return lax.fori_loop(1, max(1, num_levels), join, jnp.where(row == column, 1.0, -between_blocks(0)))
