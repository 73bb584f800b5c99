"""Divides a list of work among a kernel's persistent blocks.

A block takes its entries in turns. Each entry is taken once for each group of heads, by neighbouring blocks at about
the same time, so that they find each other's pages in the L2 cache.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..kernels.pallas import largest_divisor
from .work import DecodeWork, PrefillWork

MAX_BLOCKS_PER_SM = 2


class PrefillGrid(NamedTuple):
    """Blocks that take entries in rounds, back and forth. The list is sorted by cost, so their loads even out."""

    num_blocks: int
    num_head_groups: int

    @classmethod
    def fit(cls, max_blocks: int, num_head_groups: int, work: PrefillWork) -> "PrefillGrid":
        return cls(min(max_blocks, len(work.blocks.reqs) * num_head_groups), num_head_groups)

    def turns(self, work: PrefillWork, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the start and the end of the block's turns."""
        num_full_rounds, num_left = _divmod(work.num_used[0] * self.num_head_groups, self.num_blocks)
        has_last_turn = self._place(block, num_full_rounds) < num_left
        return jnp.int32(0), jnp.where(has_last_turn, num_full_rounds + 1, num_full_rounds)

    def take(self, block: jax.Array, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the entry of the list and the group of heads that the block takes in this turn."""
        return _divmod(turn * self.num_blocks + self._place(block, turn), self.num_head_groups)

    def _place(self, block: jax.Array, turn: jax.Array) -> jax.Array:
        return jnp.where((turn & 1) == 0, block, self.num_blocks - 1 - block)


class DecodeGrid(NamedTuple):
    """Blocks for each partition of the contexts, which divide the groups of heads among them."""

    num_partitions: int
    blocks_per_partition: int
    groups_per_block: int

    @classmethod
    def fit(cls, max_blocks: int, num_head_groups: int) -> "DecodeGrid":
        blocks_per_partition = largest_divisor(num_head_groups, max_blocks)
        return cls(max_blocks // blocks_per_partition, blocks_per_partition, num_head_groups // blocks_per_partition)

    @property
    def num_blocks(self) -> int:
        return self.num_partitions * self.blocks_per_partition

    def turns(self, work: DecodeWork, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the start and the end of the block's turns."""
        partition, _ = _divmod(block, self.blocks_per_partition)
        start = work.first_splits[partition] * self.groups_per_block
        end = work.first_splits[partition + 1] * self.groups_per_block
        return start, end

    def take(self, block: jax.Array, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the entry of the list and the group of heads that the block takes in this turn."""
        _, place = _divmod(block, self.blocks_per_partition)
        split, own_group = _divmod(turn, self.groups_per_block)
        return split, own_group * self.blocks_per_partition + place


type Grid = PrefillGrid | DecodeGrid


def _divmod(count: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """Divides without the corrections for negative numbers that `//` and `%` would put in a kernel."""
    return lax.div(count, jnp.int32(divisor)), lax.rem(count, jnp.int32(divisor))
