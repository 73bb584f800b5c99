"""Deals a list of work out among a kernel's persistent blocks.

A block takes its entries in turns. Each entry is taken once for each group of heads, by neighbouring blocks at about
the same time, so that they find each other's pages in the L2 cache.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .work import DecodeWork, PrefillWork

MAX_BLOCKS_PER_SM = 2


class PrefillGrid(NamedTuple):
    """Blocks take entries in rounds, which go back and forth. The list is sorted by cost, so that evens them out."""

    num_blocks: int
    num_head_groups: int

    @classmethod
    def fit(cls, max_blocks: int, num_head_groups: int, work: PrefillWork) -> "PrefillGrid":
        return cls(min(max_blocks, len(work.blocks.reqs) * num_head_groups), num_head_groups)

    def turns(self, work: PrefillWork, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The block's first turn, and the end of its turns."""
        num_full_rounds, num_left = _divmod(work.num_used[0] * self.num_head_groups, self.num_blocks)
        has_last_turn = self._place(block, num_full_rounds) < num_left
        return jnp.int32(0), jnp.where(has_last_turn, num_full_rounds + 1, num_full_rounds)

    def take(self, block: jax.Array, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An entry of the list, and a group of heads."""
        return _divmod(turn * self.num_blocks + self._place(block, turn), self.num_head_groups)

    def _place(self, block: jax.Array, turn: jax.Array) -> jax.Array:
        return jnp.where((turn & 1) == 0, block, self.num_blocks - 1 - block)


class DecodeGrid(NamedTuple):
    """Each share of the contexts has its own blocks, which divide the groups of heads among them."""

    num_shares: int
    blocks_per_share: int
    groups_per_block: int

    @classmethod
    def fit(cls, max_blocks: int, num_head_groups: int) -> "DecodeGrid":
        blocks_per_share = largest_divisor(num_head_groups, max_blocks)
        return cls(max_blocks // blocks_per_share, blocks_per_share, num_head_groups // blocks_per_share)

    @property
    def num_blocks(self) -> int:
        return self.num_shares * self.blocks_per_share

    def turns(self, work: DecodeWork, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The block's first turn, and the end of its turns."""
        share, _ = _divmod(block, self.blocks_per_share)
        return work.first_splits[share] * self.groups_per_block, work.first_splits[share + 1] * self.groups_per_block

    def take(self, block: jax.Array, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An entry of the list, and a group of heads."""
        _, place = _divmod(block, self.blocks_per_share)
        split, own_group = _divmod(turn, self.groups_per_block)
        return split, own_group * self.blocks_per_share + place


type Grid = PrefillGrid | DecodeGrid


def largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)


def _divmod(count: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """Without the corrections for negative numbers that `//` and `%` would put in a kernel."""
    return lax.div(count, jnp.int32(divisor)), lax.rem(count, jnp.int32(divisor))
