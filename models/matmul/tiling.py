"""Sorts assignments into tiles of rows, each of which belongs to one expert.

An assignment is one of a token's choices. The sort counts instead of exchanging, which takes few launches and no loop.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .config import MatmulBackend

# Up to this many assignments are compared with each other at once. More are counted in chunks.
_MAX_COMPARED = 512
_CHUNK = 128
# The heights of the Mosaic kernels' tiles.
LEAST_TILE_ROWS = 8
MAX_TILE_ROWS = 128


class ExpertTiles(NamedTuple):
    """The expert of each tile. The tiles in use come first, in the order of their experts."""

    experts: jax.Array  # [tiles] each one's place in the stack of weights; anything for an unused tile
    num_used: jax.Array  # [1] or [tiles] how many are in use, in every entry


class SortedAssignments(NamedTuple):
    tiles: ExpertTiles
    # [tiles, tile rows] the token in each row, or one past the last in an empty row. None: row i always has token i.
    row_tokens: jax.Array | None
    rows: jax.Array  # [tokens, k] each assignment's row, counted through all tiles; -1 if it reaches no expert


def fitting_rows(num_tokens: int, rows_per_expert: float, least: int, most: int) -> int:
    """Returns a power of two with room for twice the average, since an expert's second tile rereads its weights."""
    wanted = min(num_tokens, math.ceil(2 * rows_per_expert))
    return min(max(least, 1 << (wanted - 1).bit_length()), most)


def kernel_tile_rows(backend: MatmulBackend, num_tokens: int, rows_per_expert: float) -> int:
    """Implements `MatmulKernels.tile_rows` for the Mosaic kernels."""
    return fitting_rows(num_tokens, rows_per_expert, LEAST_TILE_ROWS, MAX_TILE_ROWS)


def max_tiles(num_assignments: int, num_experts: int, tile_rows: int) -> int:
    """Returns enough tiles for any routing: at worst, every expert's last tile holds one row."""
    num_chosen = min(num_assignments, num_experts)
    return num_chosen + (num_assignments - num_chosen) // tile_rows


def list_chosen_experts(
    expert_ids: jax.Array, num_experts: int, tile_rows: int, first_expert: jax.Array | int
) -> SortedAssignments:
    """Gives each chosen expert a tile of all the tokens, which must fit one. So no row is placed or copied."""
    ids = expert_ids.ravel()
    is_real = (ids >= 0) & (ids < num_experts)
    opens_tile = is_real & (_count_earlier_equals(ids) == 0)
    tile = _count(opens_tile[None, :] & (ids[None, :] < ids[:, None]))

    all_tiles = jnp.arange(min(len(ids), num_experts), dtype=jnp.int32)
    is_in_tile = opens_tile[None, :] & (tile[None, :] == all_tiles[:, None])  # [tiles, assignments]
    # One sum of two arrays is one launch. That is why every tile gets the count.
    own_expert = jnp.where(is_in_tile, first_expert + ids[None, :], 0)
    all_openers = jnp.broadcast_to(opens_tile.astype(jnp.int32), own_expert.shape)
    experts, count = lax.reduce((own_expert, all_openers), (0, 0), _add_pairs, (1,))

    tokens = lax.broadcasted_iota(jnp.int32, expert_ids.shape, 0).ravel()
    rows = jnp.where(is_real, tile * tile_rows + tokens, -1).reshape(expert_ids.shape)
    return SortedAssignments(ExpertTiles(experts, count), None, rows)


def sort_assignments(
    expert_ids: jax.Array, num_experts: int, tile_rows: int, first_expert: jax.Array | int
) -> SortedAssignments:
    """Sorts [tokens, k] `expert_ids` into tiles. An id outside the experts gets no row."""
    num_tokens, top_k = expert_ids.shape
    ids = expert_ids.ravel()
    ids = jnp.where((ids >= 0) & (ids < num_experts), ids, num_experts)
    num_tiles = max_tiles(len(ids), num_experts, tile_rows)
    sort = _sort_by_comparing if len(ids) <= _MAX_COMPARED else _sort_by_counting
    rows, row_assignments, experts, count = sort(ids, num_experts, num_tiles, tile_rows)
    return SortedAssignments(
        tiles=ExpertTiles(first_expert + experts, count.reshape(1)),
        row_tokens=lax.div(row_assignments, jnp.int32(top_k)).reshape(num_tiles, tile_rows),
        rows=rows.reshape(num_tokens, top_k),
    )


# Each assignment's row, each row's assignment, each tile's expert, and the number of tiles in use.
type Sorted = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def _sort_by_comparing(ids: jax.Array, num_experts: int, num_tiles: int, tile_rows: int) -> Sorted:
    """Sorts with three reductions in a row, none of which grows with the number of experts."""
    is_real = ids < num_experts
    index = jnp.arange(len(ids), dtype=jnp.int32)
    place_in_tile = _count_earlier_equals(ids) % tile_rows
    opens_tile = is_real & (place_in_tile == 0)

    order = ids * len(ids) + index
    tile = _count(opens_tile[None, :] & (order[None, :] <= order[:, None])) - 1
    rows = jnp.where(is_real, tile * tile_rows + place_in_tile, -1)

    all_rows = jnp.arange(num_tiles * tile_rows, dtype=jnp.int32)
    is_in_row = rows[None, :] == all_rows[:, None]  # [rows, assignments]
    row_assignments = jnp.where(is_in_row, index[None, :], len(ids)).min(axis=1)
    experts = jnp.where(is_in_row[::tile_rows], ids[None, :], 0).max(axis=1)
    return rows, row_assignments, experts, _count(opens_tile)


def _sort_by_counting(ids: jax.Array, num_experts: int, num_tiles: int, tile_rows: int) -> Sorted:
    chunks = jnp.pad(ids, (0, -len(ids) % _CHUNK), constant_values=num_experts).reshape(-1, _CHUNK)
    all_experts = jnp.arange(num_experts, dtype=jnp.int32)
    counts = _count(chunks[:, None, :] == all_experts[None, :, None])  # [chunks, experts]
    counts_so_far = jnp.cumsum(counts, axis=0)
    tile_counts = (counts_so_far[-1] + tile_rows - 1) // tile_rows  # [experts]
    tile_ends = jnp.cumsum(tile_counts)

    first_rows = (tile_ends - tile_counts)[None, :] * tile_rows + counts_so_far - counts  # [chunks, experts]
    rows = jnp.take_along_axis(first_rows, chunks, axis=1, mode="clip") + _count_earlier_equals(chunks)
    rows = jnp.where(chunks < num_experts, rows, -1).ravel()[: len(ids)]

    index = jnp.arange(len(ids), dtype=jnp.int32)
    empty = jnp.full(num_tiles * tile_rows, len(ids), jnp.int32)
    row_assignments = empty.at[rows].set(index, mode="drop", wrap_negative_indices=False)
    experts = _count(tile_ends[None, :] <= jnp.arange(num_tiles, dtype=jnp.int32)[:, None])
    return rows, row_assignments, experts, tile_ends[-1]


def _count_earlier_equals(ids: jax.Array) -> jax.Array:
    """Counts the equal ids in front of each id, along the last axis."""
    is_equal = ids[..., :, None] == ids[..., None, :]
    return _count(jnp.tril(is_equal, -1))


def _add_pairs(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return left[0] + right[0], left[1] + right[1]


def _count(mask: jax.Array) -> jax.Array:
    return mask.sum(axis=-1, dtype=jnp.int32)
