"""Finds what followed an earlier copy of each request's last tokens."""

import jax
import jax.numpy as jnp

from ..attention.ragged import expand_counts

TILE_LEN = 128


def look_up(
    history: jax.Array,  # [slots, max_model_len]
    slots: jax.Array,  # [rows]
    lengths: jax.Array,  # [rows] 0 on padding
    sizes: range,  # the values of n to try
    num_drafts: int,
    num_tiles: int,  # at least as many as the rows' histories fill, each in tiles of its own
) -> tuple[jax.Array, jax.Array]:
    """[rows, num_drafts] what followed the longest, then latest, earlier copy of each row's last n-gram.

    Also returns [rows] whether there was one. Only the tiles are read, so the cost follows the real lengths.
    """
    width = history.shape[1]
    longest = sizes[-1]

    def tokens_at(rows: jax.Array, positions: jax.Array) -> jax.Array:
        """Positions before the start match no token."""
        return history.at[slots[rows, None], positions].get(mode="fill", fill_value=-1, wrap_negative_indices=False)

    all_rows = jnp.arange(len(slots))
    rows, index = expand_counts(-(-lengths // TILE_LEN), num_tiles)
    # [tiles, TILE_LEN] each position at which a copy could end, and [tiles, longest + TILE_LEN] the tokens before those
    ends = index[:, None] * TILE_LEN + jnp.arange(TILE_LEN, dtype=jnp.int32)[None]
    tokens = tokens_at(rows, ends[:, :1] + jnp.arange(-longest, TILE_LEN, dtype=jnp.int32)[None])
    last_tokens = tokens_at(all_rows, lengths[:, None] - jnp.arange(1, longest + 1, dtype=jnp.int32)[None])[rows]

    matches = ends < lengths[rows, None]
    scores = jnp.zeros_like(ends)
    for size in range(1, longest + 1):
        matches &= tokens[:, longest - size : longest - size + TILE_LEN] == last_tokens[:, size - 1, None]
        if size in sizes:
            scores = jnp.where(matches, size * width + ends, scores)
    best = jnp.zeros_like(lengths).at[rows].max(scores.max(axis=1))

    end = (best % width)[:, None]
    # A copy that runs into the present goes round again.
    positions = end + jnp.arange(num_drafts, dtype=jnp.int32)[None] % jnp.maximum(lengths[:, None] - end, 1)
    return tokens_at(all_rows, positions), best > 0
