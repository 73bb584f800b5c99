"""Cuts a ragged batch into blocks of work. A step does this once, on the device, for all its layers.

The lists have a fixed length, as a kernel's grid must. Their unused entries are empty, and cost an early exit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .config import AttentionConfig
from .metadata import AttentionMetadata, owners

WHOLE = -1  # in place of a partial result's index: the block has its request's whole context
_BLOCKS_PER_SM = 2
_MIN_TILES_PER_SPLIT = 2  # a shorter split costs more to start and merge than it saves


class QueryBlocks(NamedTuple):
    """Runs of one request's tokens. Long contexts come first, so that no long block starts last."""

    reqs: jax.Array  # [blocks]
    offsets: jax.Array  # [blocks] among the request's tokens in this step
    counts: jax.Array  # [blocks] tokens; 0 if unused


class ContextSplits(NamedTuple):
    """Runs of one request's context, all of a similar length."""

    reqs: jax.Array  # [splits]
    starts: jax.Array  # [splits] positions
    ends: jax.Array  # [splits] equal to the start if unused
    partials: jax.Array  # [splits] where the result goes among the partial ones, or WHOLE


class Merges(NamedTuple):
    """The requests that were split."""

    reqs: jax.Array  # [merges]
    first_partials: jax.Array  # [merges]
    counts: jax.Array  # [merges] partial results; 0 if unused


class KernelWork(NamedTuple):
    """Every real request is in both lists. The kernels read `is_prefilling`, and leave the other's requests alone."""

    prefill: QueryBlocks | None  # None in a batch without prefills
    decode: ContextSplits
    merges: Merges
    is_prefilling: jax.Array  # [reqs] the metadata's, as int32: kernels can't load booleans


def plan_kernel_work(config: AttentionConfig, metadata: AttentionMetadata, prefill_block_len: int) -> KernelWork:
    blocks = cut_queries(metadata, jnp.diff(metadata.query_starts), prefill_block_len) if metadata.mixed else None
    return KernelWork(blocks, *split_contexts(config, metadata), metadata.is_prefilling.astype(jnp.int32))


def cut_queries(
    metadata: AttentionMetadata, query_lens: jax.Array, block_len: int, max_blocks: int | None = None
) -> QueryBlocks:
    """`query_lens` is 0 for a request to leave out. With no `max_blocks`, there is room for any batch."""
    if max_blocks is None:
        max_blocks = metadata.num_reqs + max(0, metadata.num_tokens - metadata.num_reqs) // block_len
    reqs, index = spread(-(-query_lens // block_len), max_blocks)
    offsets = index * block_len
    counts = jnp.clip(query_lens[reqs] - offsets, 0, block_len)
    context_lens = jnp.where(counts > 0, metadata.seq_lens[reqs] - query_lens[reqs] + offsets + counts, 0)
    order = jnp.argsort(-context_lens)
    return QueryBlocks(reqs[order], offsets[order], counts[order])


def max_splits(config: AttentionConfig) -> int:
    """How many splits it takes to fill the GPU, at a block for each KV head. No request is cut into more."""
    return -(-_BLOCKS_PER_SM * config.num_sms // config.num_kv_heads)


def max_partials(config: AttentionConfig, metadata: AttentionMetadata) -> int:
    # Only a request's last split can be short of the batch's share, so each split request adds at most one.
    return max_splits(config) + min(metadata.num_reqs, max_splits(config))


def split_contexts(config: AttentionConfig, metadata: AttentionMetadata) -> tuple[ContextSplits, Merges]:
    """Splits the decoding requests that hold more than a block's share of the batch's context, and only those."""
    tile, wanted = config.chosen_tiles.decode.context, max_splits(config)
    query_lens, ends = jnp.diff(metadata.query_starts), metadata.seq_lens
    starts = window_start(config, ends - query_lens)
    tiles = jnp.where(metadata.is_prefilling | (query_lens == 0), 0, -(-ends // tile) - starts // tile)
    share = jnp.maximum(-(-tiles.sum(dtype=jnp.int32) // wanted), _MIN_TILES_PER_SPLIT)
    counts = jnp.where(query_lens > 0, jnp.maximum(-(-tiles // share), 1), 0)

    reqs, index = spread(counts, metadata.num_reqs + wanted)
    is_split = counts > 1
    partial_counts = jnp.where(is_split, counts, 0)
    first_partials = jnp.cumsum(partial_counts, dtype=jnp.int32) - partial_counts

    def boundary(index: jax.Array) -> jax.Array:
        tiles_before = starts[reqs] // tile + index * tiles[reqs] // jnp.maximum(counts[reqs], 1)
        return jnp.where(index < counts[reqs], jnp.maximum(tiles_before * tile, starts[reqs]), ends[reqs])

    partials = jnp.where(is_split[reqs], first_partials[reqs] + index, WHOLE)
    merged, rank = spread(is_split.astype(jnp.int32), min(metadata.num_reqs, wanted))
    return (
        ContextSplits(reqs, boundary(index), boundary(index + 1), partials),
        Merges(merged, first_partials[merged], jnp.where(rank == 0, partial_counts[merged], 0)),
    )


def window_start(config: AttentionConfig, position: jax.Array) -> jax.Array:
    """The first position that a query sees. Pages before it may have been given back."""
    if config.sliding_window is None:
        return jnp.zeros_like(position)
    return jnp.maximum(position - (config.sliding_window - 1), 0)


def spread(counts: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """[length] each item's request and its index there. Past the end, the index is at least that request's count."""
    starts = jnp.cumulative_sum(counts, include_initial=True, dtype=jnp.int32)
    items = jnp.arange(length, dtype=jnp.int32)
    reqs = owners(starts, items)
    return reqs, items - starts[reqs]
