"""Proposes tokens from a request's own history, and says how many drafts stand.

Drafts are verified by sampling. Each position is sampled as it would be without drafts, with the noise that its seed
and position give, and a draft is rejected unless it is the token that came out. So not only the distribution is the
target's: the tokens themselves are those of a run without drafts, wherever a preemption or a step's edge falls.
"""

import jax
import jax.numpy as jnp


def look_up(history: jax.Array, lengths: jax.Array, sizes: range, count: int) -> tuple[jax.Array, jax.Array]:
    """[rows, count] what followed the longest, then latest, earlier copy of each row's last n-gram; [rows] if any did.

    `history` is [rows, max_model_len], and `sizes` are the values of n to try.
    """
    width = history.shape[1]
    ends = jnp.arange(width, dtype=jnp.int32)[None]
    matches, best = ends < lengths[:, None], jnp.zeros(history.shape, jnp.int32)
    for size in range(1, sizes.stop):
        wanted = jnp.take_along_axis(history, lengths[:, None] - size, axis=1, mode="clip")
        matches &= jnp.pad(history, ((0, 0), (size, 0)), constant_values=-1)[:, :width] == wanted
        if size in sizes:
            best = jnp.where(matches, size * width + ends, best)
    best = best.max(axis=1)
    end = (best % width)[:, None]
    # A copy that runs into the present goes round again.
    positions = end + jnp.arange(count, dtype=jnp.int32)[None] % jnp.maximum(lengths[:, None] - end, 1)
    return jnp.take_along_axis(history, positions, axis=1, mode="clip"), best > 0


def count_kept(sampled: jax.Array, drafts: jax.Array, counts: jax.Array) -> jax.Array:
    """[rows] the accepted drafts, and the token that was sampled after them.

    `sampled` and `drafts` are [rows, 1 + k]. Of each row, `counts` were sampled, and all but the last had a draft.
    """
    is_accepted = (sampled == drafts) & (jnp.arange(1, sampled.shape[1] + 1)[None] < counts[:, None])
    return jnp.minimum(jnp.argmin(is_accepted, axis=1).astype(jnp.int32) + 1, counts)
