"""Moves a ragged run of query rows between global memory and a warpgroup's staging tile.

TMA fills the memory that wgmma reads only in aligned groups of 8 rows, and its boxes have fixed sizes. So rows pass
through another tile in a few predicated boxes. Nothing is padded in global memory, and no neighbour's row is touched.
The tile may be narrower than a head, whose columns then pass through it piece by piece.

Barriers: in each load, each possible box arrives on `loaded` once, by its copy or else by hand, and the warpgroup waits
there before it reads. The caller commits before the next load. `commit_smem` orders results before their stores.
Whatever fills the tile next, the next piece's results or the next task's load, first waits until those have read it
(`await_tile`). `await_stores` waits for the last task's.
"""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....kernels.mosaic import load_any, store_any
from ....kernels.pallas import Ref, round_up


@dataclasses.dataclass(frozen=True)
class RowShape:
    """The rows of a warpgroup: token after token, each with the same heads."""

    tokens: int  # at most
    heads: int

    @property
    def rows_per_token(self) -> int:
        return 1 if self.heads == 1 else round_up(self.heads, 2)

    @property
    def num_boxes(self) -> int:
        return self.tokens.bit_length() if self.heads == 1 else self.tokens


@dataclasses.dataclass(frozen=True)
class Staging:
    shape: RowShape
    tile: Ref  # [ROWS, columns of a piece]
    lse: Ref  # [ROWS]
    loaded: Ref
    num_tokens: jax.Array  # from 0 to shape.tokens
    first_head: jax.Array
    first_column: jax.Array | int

    def load(self, source: Ref, first_token: jax.Array) -> jax.Array:
        """Loads the rows into registers. Rows past the last token hold anything."""
        await_tile()
        for is_used, in_global, in_shared in self._boxes(source, first_token):
            copy = functools.partial(plgpu.copy_gmem_to_smem, in_global, in_shared, self.loaded)
            lax.cond(is_used, copy, lambda: plgpu.barrier_arrive(self.loaded))
        plgpu.barrier_wait(self.loaded)
        return load_any(self.tile)

    def put(self, results: jax.Array, lse: jax.Array | None) -> None:
        store_any(self.tile, results.astype(self.tile.dtype))
        if lse is not None:
            store_any(self.lse, lse)
        plgpu.commit_smem()

    def store(self, target: Ref, lse_target: Ref | None, first_token: jax.Array | int) -> None:
        """Starts the stores of the rows. Of the warpgroups that share a row, the first stores its log-sum-exp."""
        for is_used, in_global, in_shared in self._boxes(target, first_token):
            pl.when(is_used)(functools.partial(plgpu.copy_smem_to_gmem, in_shared, in_global))
        if lse_target is not None:
            # One value at a time: a TMA box is at least 16 bytes wide.
            @pl.loop(0, jnp.where(self.first_column == 0, self.num_tokens * self.shape.heads, 0))
            def store_lse(index: jax.Array) -> None:
                token = index // self.shape.heads
                head = index % self.shape.heads
                lse_target[first_token + token, self.first_head + head] = self.lse[
                    token * self.shape.rows_per_token + head
                ]

    def _boxes(self, rows: Ref, first_token: jax.Array | int) -> Iterator[tuple[jax.Array, Ref, Ref]]:
        """Yields whether each box is used, and its place in global memory and, from an even row, in shared memory."""
        columns = pl.ds(self.first_column, self.tile.shape[1])
        for box in range(self.shape.num_boxes):
            if self.shape.heads == 1:  # a box per bit of the count, the largest first
                size = 1 << box
                offset = self.num_tokens & jnp.int32(-2 * size)
                in_global = rows.at[pl.ds(first_token + offset, size), self.first_head, columns]
                yield (self.num_tokens & size) != 0, in_global, self.tile.at[pl.ds(offset, size)]
            else:  # a box per token
                in_global = rows.at[first_token + box, pl.ds(self.first_head, self.shape.heads), columns]
                in_shared = self.tile.at[pl.ds(box * self.shape.rows_per_token, self.shape.heads)]
                yield box < self.num_tokens, in_global, in_shared


def await_tile() -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def await_stores() -> None:
    plgpu.wait_smem_to_gmem(0)
