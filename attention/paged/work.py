"""Cuts a ragged batch into lists of work. A step does this once, on the device, for all its layers.

A list has a fixed length, with its used entries first. The kernels are persistent: a few blocks for each SM take the
used entries in turn, so the others cost nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..metadata import AttentionMetadata
from ..ragged import expand_counts, segment_ids
from .config import AttentionConfig

WHOLE = -1  # in place of a partial result's index: the split is its request's whole context
_TILES_PER_UNIT = 2  # contexts are divided in units; a shorter split costs more to start and merge than it saves


class QueryBlocks(NamedTuple):
    """Runs of one request's tokens. Long contexts come first, so that no long one starts last."""

    reqs: jax.Array  # [blocks]
    offsets: jax.Array  # [blocks] among the request's tokens in this step
    counts: jax.Array  # [blocks] tokens; 0 if unused


class PrefillWork(NamedTuple):
    blocks: QueryBlocks
    num_used: jax.Array  # [1]


class DecodeWork(NamedTuple):
    """The contexts, laid end to end and cut into equal partitions. A split is one context's part of a partition."""

    reqs: jax.Array  # [splits]
    starts: jax.Array  # [splits] positions
    ends: jax.Array  # [splits] positions
    partials: jax.Array  # [splits] where the result goes among the partial ones, or WHOLE
    first_splits: jax.Array  # [partitions + 1] of each partition; the last entry counts the used splits


class Merges(NamedTuple):
    """The requests that have several splits."""

    reqs: jax.Array  # [merges]
    first_partials: jax.Array  # [merges]
    counts: jax.Array  # [merges] partial results; 0 if unused


class KernelWork(NamedTuple):
    prefill: PrefillWork | None  # None in a batch without prefills
    decode: DecodeWork | None  # None in a batch of only prefills
    merges: Merges | None  # None in a batch of only prefills
    is_prefilling: jax.Array  # [reqs] the metadata's, as int32: kernels can't load booleans


def plan_kernel_work(
    config: AttentionConfig, metadata: AttentionMetadata, prefill_block_len: int, num_partitions: int
) -> KernelWork:
    prefill = decode = merges = None
    if metadata.mixed:
        query_lens = jnp.where(metadata.is_prefilling, metadata.attending_lens(), 0)
        blocks = cut_queries(config, metadata, query_lens, prefill_block_len)
        prefill = PrefillWork(blocks, (blocks.counts > 0).sum(dtype=jnp.int32, keepdims=True))
    if metadata.decode_query_len:
        decode, merges = partition_contexts(config, metadata, num_partitions)
    return KernelWork(prefill, decode, merges, metadata.is_prefilling.astype(jnp.int32))


def cut_queries(
    config: AttentionConfig,
    metadata: AttentionMetadata,
    query_lens: jax.Array,
    block_len: int,
    max_blocks: int | None = None,
) -> QueryBlocks:
    """Cuts each request's tokens into blocks, and leaves out a request whose `query_lens` is 0.

    With no `max_blocks`, there is room for any batch.
    """
    if max_blocks is None:
        max_blocks = metadata.num_reqs + max(0, metadata.num_tokens - metadata.num_reqs) // block_len
    reqs, index = expand_counts(-(-query_lens // block_len), max_blocks)
    offsets = index * block_len
    counts = jnp.clip(query_lens[reqs] - offsets, 0, block_len)
    is_used = counts > 0
    context_lens = metadata.context_lens[reqs]
    if config.is_causal:
        context_lens = context_lens - query_lens[reqs] + offsets + counts
    context_lens = jnp.where(is_used, context_lens, 0)
    order = jnp.argsort(-context_lens)
    return QueryBlocks(reqs[order], offsets[order], counts[order])


def max_partials(metadata: AttentionMetadata, num_partitions: int) -> int:
    # Each boundary between partitions adds at most one split, and each request that is cut has one more.
    return num_partitions + min(metadata.num_reqs, num_partitions)


def partition_contexts(
    config: AttentionConfig, metadata: AttentionMetadata, num_partitions: int
) -> tuple[DecodeWork, Merges]:
    """Divides the decoding requests' tiles into partitions whose sizes differ by at most one unit."""
    tile_len = config.chosen_tiles.decode.context
    unit_len = _TILES_PER_UNIT * tile_len
    query_lens = metadata.attending_lens()
    is_decoding = ~metadata.is_prefilling & (query_lens > 0)
    context_starts = window_start(config, metadata.seq_lens - query_lens)
    origins = context_starts // tile_len * tile_len  # of each request's units
    num_units = jnp.where(is_decoding, -(-(metadata.context_lens - origins) // unit_len), 0)

    # [reqs + 1] and [partitions + 1], in units of all the contexts laid end to end.
    req_bounds = jnp.cumulative_sum(num_units, include_initial=True, dtype=jnp.int32)
    units_each, units_over = jnp.divmod(req_bounds[-1], num_partitions)
    partitions = jnp.arange(num_partitions + 1, dtype=jnp.int32)
    partition_bounds = partitions * units_each + jnp.minimum(partitions, units_over)

    first_partitions = segment_ids(partition_bounds, req_bounds[:-1])
    last_partitions = segment_ids(partition_bounds, req_bounds[1:] - 1)
    num_splits = jnp.where(is_decoding, last_partitions - first_partitions + 1, 0)
    reqs, index = expand_counts(num_splits, metadata.num_reqs + num_partitions - 1)
    split_partitions = jnp.where(index < num_splits[reqs], first_partitions[reqs] + index, num_partitions)

    def position_of(bound: jax.Array) -> jax.Array:
        units = partition_bounds.at[bound].get(mode="clip") - req_bounds[reqs]
        units = jnp.clip(units, 0, num_units[reqs])
        return jnp.clip(origins[reqs] + units * unit_len, context_starts[reqs], metadata.context_lens[reqs])

    is_cut = num_splits > 1
    num_partials = jnp.where(is_cut, num_splits, 0)
    first_partials = jnp.cumsum(num_partials, dtype=jnp.int32) - num_partials
    work = DecodeWork(
        reqs=reqs,
        starts=position_of(split_partitions),
        ends=position_of(split_partitions + 1),
        partials=jnp.where(is_cut[reqs], first_partials[reqs] + index, WHOLE),
        first_splits=(split_partitions[None] < partitions[:, None]).sum(axis=1, dtype=jnp.int32),
    )
    merged, rank = expand_counts(is_cut.astype(jnp.int32), min(metadata.num_reqs, num_partitions))
    return work, Merges(merged, first_partials[merged], jnp.where(rank == 0, num_partials[merged], 0))


def window_start(config: AttentionConfig, position: jax.Array) -> jax.Array:
    """Returns the first position that a query sees. Pages before it may have been freed."""
    if config.sliding_window is None:
        return jnp.zeros_like(position)
    return jnp.maximum(position - (config.sliding_window - 1), 0)
