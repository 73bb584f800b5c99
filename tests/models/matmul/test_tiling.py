"""The sort drops no assignment, gives padding no row, and lists only the chosen experts."""

import jax
import numpy as np
import pytest

from jax_runner.models.matmul.tiling import list_chosen_experts, max_tiles, sort_assignments

NUM_EXPERTS = 7
OFFSET = 21


def routings(num_tokens, top_k):
    rng = np.random.default_rng(0)
    shape = num_tokens, top_k
    yield rng.integers(-2, NUM_EXPERTS + 2, shape)
    yield rng.choice([-(2**31), 2**31 - 1, 3], shape)
    yield np.full(shape, -1)
    yield np.full(shape, NUM_EXPERTS - 1)
    # The most tiles: all experts but one have a single row.
    yield np.minimum(np.arange(num_tokens * top_k), NUM_EXPERTS - 1).reshape(shape)


@pytest.mark.parametrize(
    ("arrange", "num_tokens", "top_k", "tile_rows"),
    [(list_chosen_experts, 6, 3, 8), (sort_assignments, 21, 3, 4), (sort_assignments, 205, 3, 16)],
)
def test_every_assignment_has_a_row_of_its_token_in_a_tile_of_its_expert(arrange, num_tokens, top_k, tile_rows):
    for ids in routings(num_tokens, top_k):
        found = jax.jit(arrange, static_argnums=(1, 2))(ids.astype(np.int32), NUM_EXPERTS, tile_rows, OFFSET)
        (experts, count), row_tokens, rows = jax.tree.map(np.asarray, found)
        is_real = (ids >= 0) & (ids < NUM_EXPERTS)
        sizes = np.bincount(ids[is_real], minlength=NUM_EXPERTS)
        if row_tokens is None:
            row_tokens = np.tile(np.arange(tile_rows), len(experts))
            tile_counts = np.minimum(sizes, 1)
        else:
            assert (row_tokens < num_tokens).sum() == is_real.sum() == len(set(rows[is_real]))
            tile_counts = -(-sizes // tile_rows)
        assert (count == tile_counts.sum()).all()
        assert experts[: count[0]].tolist() == np.repeat(OFFSET + np.arange(NUM_EXPERTS), tile_counts).tolist()
        assert (rows[~is_real] == -1).all()
        assert (experts[rows[is_real] // tile_rows] == OFFSET + ids[is_real]).all()
        assert (row_tokens.ravel()[rows[is_real]] == np.nonzero(is_real)[0]).all()


def test_few_tokens_have_as_many_tiles_however_many_experts_there_are():
    assert max_tiles(8, 8, 1) == max_tiles(8, 512, 1) == 8
