"""Presents a dense layer to the grouped kernels: all tiles take the same matrix, and blocks may split its inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...attention.kernels.pallas import divisors, largest_divisor, round_up
from .config import MatrixShape
from .tiling import LEAST_TILE_ROWS, MAX_TILE_ROWS, ExpertTiles

_MAX_SPLITS = 8
_MIN_STEPS = 2  # of a split
_MAX_BAND = 16
# None of these has been timed.
_SATURATING_FRACTION = 0.7  # of the blocks that a GPU runs at once; fewer take as long as this many
_GOOD_EFFICIENCY = 0.85


class DenseTiles(NamedTuple):
    layer: jax.Array  # [1] the layer's place in the stack


type Tiles = ExpertTiles | DenseTiles


class TaskOrder(NamedTuple):
    """The numbering of a product's tasks. Neighbours run at the same time, so they share operands in the L2 cache."""

    num_tiles: int
    num_column_runs: int
    num_splits: int = 1  # parts of the inputs, each with float32 sums of its own
    band: int = 1  # tiles that take the same weights before any takes the next

    @property
    def tasks_per_tile(self) -> int:
        return self.num_column_runs * self.num_splits

    def count_tasks(self, tiles: Tiles) -> jax.Array | int:
        return (self.num_tiles if isinstance(tiles, DenseTiles) else tiles.num_used[0]) * self.tasks_per_tile

    def locate(self, task: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns a task's tile, its run of columns and its split."""
        rest, tile_in_band = divide(task, self.band)
        rest, split = divide(rest, self.num_splits)
        band, column_run = divide(rest, self.num_column_runs)
        return band * self.band + tile_in_band, column_run, split


def divide(value: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """Divides a value that is never negative, without the correction that `//` makes. Also returns the remainder."""
    if divisor == 1:
        return value, jnp.int32(0)
    return jax.lax.div(value, jnp.int32(divisor)), jax.lax.rem(value, jnp.int32(divisor))


def matrix_of(tiles: Tiles, tile: jax.Array) -> jax.Array:
    """Returns the place of a tile's matrix in the stack."""
    return tiles.layer[0] if isinstance(tiles, DenseTiles) else tiles.experts[tile]


def kernel_name(tiles: Tiles, is_gated: bool) -> str:
    return f"{'dense' if isinstance(tiles, DenseTiles) else 'gated' if is_gated else 'grouped'}_matmul_kernel"


def cut_into_tiles(inputs: jax.Array) -> jax.Array:
    """Pads [tokens, in] inputs and cuts them into the fewest [tiles, tile rows, in], which are as low as can be."""
    num_tiles = -(-len(inputs) // MAX_TILE_ROWS)
    tile_rows = round_up(-(-len(inputs) // num_tiles), LEAST_TILE_ROWS)
    return jnp.pad(inputs, [(0, -len(inputs) % tile_rows), (0, 0)]).reshape(-1, tile_rows, inputs.shape[1])


def join_tiles(outputs: jax.Array, inputs: jax.Array) -> jax.Array:
    """Joins [splits * tiles, tile rows, out] results into [tokens, out].

    The splits are added in order, and unrolled, so that results are deterministic and XLA can fuse the sum.
    """
    _, tile_rows, out_size = outputs.shape
    first, *others = outputs.reshape(-1, len(inputs) + -len(inputs) % tile_rows, out_size)
    return sum(others, first)[: len(inputs)].astype(inputs.dtype)


def order_dense_tasks(rows: jax.Array, matrix: MatrixShape, width: int, depth: int, num_resident: int) -> TaskOrder:
    """Orders the tasks, with the fewest splits that keep a GPU busy that runs `num_resident` blocks at once."""
    assert matrix.scheme is not None
    num_tiles, tile_rows, _ = rows.shape
    num_column_runs = -(-matrix.out_size // width)
    num_steps = -(-matrix.in_size // depth)

    def efficiency(num_splits: int) -> float:
        waves, last = divmod(num_tiles * num_column_runs * num_splits / num_resident, 1)
        return min((waves + last) / (waves + (max(last, _SATURATING_FRACTION) if last else 0)), _GOOD_EFFICIENCY)

    # Writing the splits' sums and reading them back must not move more bits than the weights have.
    affordable = matrix.in_size * matrix.scheme.bits // (2 * 32 * num_tiles * tile_rows)
    most = 1 if matrix.out_size % width else min(_MAX_SPLITS, num_steps // _MIN_STEPS, affordable)
    num_splits = max(divisors(num_steps, most), key=efficiency)
    return TaskOrder(num_tiles, num_column_runs, num_splits, band=largest_divisor(num_tiles, _MAX_BAND))
