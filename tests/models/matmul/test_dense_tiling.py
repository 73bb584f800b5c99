"""A dense layer's tasks cover it once, and its inputs are split only where the GPU would idle."""

import jax
import numpy as np
import pytest

from jax_runner.models.matmul.config import MatrixShape
from jax_runner.models.matmul.dense_tiling import TaskOrder, order_dense_tasks
from jax_runner.models.matmul.suite import INT4


@pytest.mark.parametrize(
    ("num_tiles", "tile_rows", "out_size", "in_size", "num_splits"),
    [
        (1, 8, 4096, 14336, 7),
        (1, 8, 6144, 4096, 4),
        (1, 8, 28672, 4096, 1),  # its columns fill the GPU
        (1, 128, 1024, 4096, 2),  # more sums would outweigh the weights
        (16, 128, 4096, 4096, 1),
        (1, 8, 4112, 4096, 1),  # its last slab overlaps another
    ],
)
def test_splits(num_tiles, tile_rows, out_size, in_size, num_splits):
    rows = jax.ShapeDtypeStruct((num_tiles, tile_rows, in_size), "bfloat16")
    order = order_dense_tasks(rows, MatrixShape(out_size, in_size, INT4), width=64, depth=256, num_resident=528)
    assert order.num_splits == num_splits


def test_every_part_has_one_task():
    order = TaskOrder(num_tiles=6, num_column_runs=5, num_splits=4, band=3)
    parts = np.stack(jax.jit(order.locate)(np.arange(120, dtype=np.int32)), axis=1)
    assert sorted(map(tuple, parts)) == list(np.ndindex(6, 5, 4))
    assert parts[:3].tolist() == [[0, 0, 0], [1, 0, 0], [2, 0, 0]]
