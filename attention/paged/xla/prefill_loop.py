"""Prefill: a few blocks of queries, whose contexts have similar lengths, go through their tiles side by side."""

import operator

import jax
import jax.numpy as jnp
from jax import lax

from ...metadata import AttentionMetadata
from ..backend import QueryBuffer
from ..cache import PagedCache
from ..config import AttentionConfig
from ..work import QueryBlocks, cut_queries
from .online_softmax import OnlineSoftmax, count_tiles, read_queries, score_tiles, weigh_values, write_results

_BLOCK_LEN = 32
_BLOCKS_AT_ONCE = 8


def plan_prefills(config: AttentionConfig, metadata: AttentionMetadata) -> QueryBlocks:
    """[rounds, blocks at once]."""
    block_len = _block_len(metadata)
    at_once = min(_BLOCKS_AT_ONCE, -(-metadata.num_tokens // block_len))
    query_lens = jnp.where(metadata.is_prefilling, metadata.attending_lens(), 0)
    blocks = cut_queries(config, metadata, query_lens, block_len)
    return jax.tree.map(lambda field: jnp.pad(field, (0, -len(field) % at_once)).reshape(-1, at_once), blocks)


def attend_prefills(
    config: AttentionConfig,
    buffer: QueryBuffer,
    cache: PagedCache,
    metadata: AttentionMetadata,
    rounds: QueryBlocks,
    first_page: jax.Array,
    sinks: jax.Array | None,
) -> QueryBuffer:
    def attend_round(index: jax.Array, buffer: QueryBuffer) -> QueryBuffer:
        blocks = jax.tree.map(operator.itemgetter(index), rounds)
        queries = read_queries(config, buffer, metadata, blocks, _block_len(metadata))

        def add_tile(tile: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            scores, values = score_tiles(config, queries, tile, cache, metadata.page_table, first_page)
            row_max = jnp.maximum(softmax.row_max, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - row_max)
            decay = jnp.exp(softmax.row_max - row_max)
            return OnlineSoftmax(
                weighted=softmax.weighted * decay + weigh_values(config, weights, values),
                row_max=row_max,
                row_sum=softmax.row_sum * decay + weights.sum(-1, keepdims=True),
            )

        start = OnlineSoftmax.start(queries, sinks)
        softmax = lax.fori_loop(0, count_tiles(config, queries).max(), add_tile, start)
        return write_results(config, buffer, queries, softmax)

    return lax.fori_loop(0, jnp.count_nonzero(rounds.counts[:, 0]), attend_round, buffer)


def _block_len(metadata: AttentionMetadata) -> int:
    return min(_BLOCK_LEN, metadata.num_tokens)
