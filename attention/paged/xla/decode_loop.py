"""Decode: the tiles of all contexts lie in one flat list, so a short context never waits for a long one.

A request is one block of queries. Each round takes the next few tiles, and merges them into their requests' softmaxes.
"""

import operator

import jax
import jax.numpy as jnp
from jax import lax

from ...metadata import AttentionMetadata
from ...ragged import segment_ids
from ..backend import AttentionPlan, QueryBuffer
from ..cache import PagedCache
from ..config import AttentionConfig
from ..work import QueryBlocks, cut_queries
from .online_softmax import (
    OnlineSoftmax,
    count_tiles,
    read_queries,
    score_tiles,
    weigh_values,
    whole_pages,
    write_results,
)

_TILE_LEN = 64
_MIN_TILES_AT_ONCE = 4
_MAX_TILES_AT_ONCE = 32
_CROSS_KEYS_AT_ONCE = 1024


def plan_decodes(config: AttentionConfig, metadata: AttentionMetadata) -> QueryBlocks:
    """Returns [reqs] blocks of queries, with the used ones first."""
    query_lens = jnp.where(metadata.is_prefilling, 0, metadata.attending_lens())
    return cut_queries(config, metadata, query_lens, metadata.decode_query_len, metadata.num_reqs)


def decode(
    config: AttentionConfig,
    buffer: QueryBuffer,
    cache: PagedCache,
    plan: AttentionPlan,
    first_page: jax.Array,
    sinks: jax.Array | None = None,
) -> QueryBuffer:
    metadata = plan.metadata
    queries = read_queries(config, buffer, metadata, plan.work.decode, metadata.decode_query_len)
    tile_len, at_once = _round_size(config, metadata)
    tile_starts = jnp.cumulative_sum(count_tiles(config, queries, tile_len), include_initial=True, dtype=jnp.int32)
    num_tiles = tile_starts[-1]
    # Every used block has a tile, so a round reaches at most this many blocks, and they are neighbours.
    span = min(at_once, metadata.num_reqs)

    def attend_round(index: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
        tiles = index * at_once + jnp.arange(at_once, dtype=jnp.int32)
        owners = segment_ids(tile_starts, tiles)  # [at_once] each tile's block
        own_queries = jax.tree.map(operator.itemgetter(owners), queries)
        own_tiles = tiles - tile_starts[owners]
        scores, values = score_tiles(config, own_queries, own_tiles, tile_len, cache, metadata.page_table, first_page)

        first_block = jnp.minimum(owners[0], metadata.num_reqs - span)
        in_span = jnp.where(tiles < num_tiles, owners - first_block, span)
        before = jax.tree.map(lambda field: lax.dynamic_slice_in_dim(field, first_block, span), softmax)
        after = _merge_tiles(config, before, scores, values, in_span)
        return jax.tree.map(
            lambda field, part: lax.dynamic_update_slice_in_dim(field, part, first_block, 0), softmax, after
        )

    softmax = lax.fori_loop(0, -(-num_tiles // at_once), attend_round, OnlineSoftmax.start(queries, sinks))
    return write_results(config, buffer, queries, softmax)


def _round_size(config: AttentionConfig, metadata: AttentionMetadata) -> tuple[int, int]:
    """Returns a tile's length, and how many tiles a round takes."""
    if metadata.encoder_seq_lens is not None and metadata.decode_query_len * config.group_size == 1:
        # One row is bound by memory, and tiles of one page read that in order.
        return config.page_size, max(1, _CROSS_KEYS_AT_ONCE // config.page_size)
    return whole_pages(config, _TILE_LEN), min(max(2 * metadata.num_reqs, _MIN_TILES_AT_ONCE), _MAX_TILES_AT_ONCE)


def _merge_tiles(
    config: AttentionConfig, softmax: OnlineSoftmax, scores: jax.Array, values: jax.Array, owners: jax.Array
) -> OnlineSoftmax:
    """Adds each tile to the block of `softmax` that [tiles] `owners` names. An owner out of range drops its tile."""
    row_max = softmax.row_max.at[owners].max(scores.max(-1, keepdims=True), mode="drop")
    weights = jnp.exp(scores - row_max.at[owners].get(mode="clip"))
    decay = jnp.exp(softmax.row_max - row_max)
    return OnlineSoftmax(
        weighted=_add_to_owners(softmax.weighted * decay, weigh_values(config, weights, values), owners),
        row_max=row_max,
        row_sum=_add_to_owners(softmax.row_sum * decay, weights.sum(-1, keepdims=True), owners),
    )


def _add_to_owners(totals: jax.Array, terms: jax.Array, owners: jax.Array) -> jax.Array:
    # A GPU's scatter adds in any order, so two equal runs would round differently.
    return lax.platform_dependent(totals, terms, owners, cpu=add_by_scatter, default=add_by_mask)


def add_by_scatter(totals: jax.Array, terms: jax.Array, owners: jax.Array) -> jax.Array:
    return totals.at[owners].add(terms, mode="drop")


def add_by_mask(totals: jax.Array, terms: jax.Array, owners: jax.Array) -> jax.Array:
    is_own = owners[None] == jnp.arange(len(totals))[:, None]  # [blocks, tiles]
    return totals + jnp.where(is_own[..., None, None, None], terms[None], 0).sum(axis=1)
