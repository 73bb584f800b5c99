"""The backend in plain JAX, for any device, dtype and shape.

Queries are cut into blocks of one request each. A few blocks at a time walk their contexts tile by tile with an
online softmax, so work follows the real lengths and the gathered pages stay in the processor's cache.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..metadata import NO_SLOT, AttentionMetadata
from .backend import AttentionPlan, Rows
from .cache import PagedCache
from .config import AttentionConfig
from .rope import rotate
from .work import QueryBlocks, cut_queries, window_start

_CONTEXT_TILE = 64
_PREFILL_BLOCK_LEN = 32
_PREFILL_BLOCKS_AT_ONCE = 8
_DECODE_BLOCKS_AT_ONCE = 32
_MASKED = -1e30  # finite, so that a row with nothing to see yet gets no NaN from inf - inf


class Work(NamedTuple):
    prefill: QueryBlocks | None  # [rounds, blocks at once]; None in a batch without prefills
    decode: QueryBlocks


def unsupported(config: AttentionConfig, capability: str | None) -> str | None:
    return None


def plan_work(config: AttentionConfig, metadata: AttentionMetadata) -> Work:
    def in_rounds(chosen: jax.Array, block_len: int, at_once: int, max_blocks: int | None) -> QueryBlocks:
        blocks = cut_queries(metadata, jnp.where(chosen, jnp.diff(metadata.query_starts), 0), block_len, max_blocks)
        return jax.tree.map(lambda field: jnp.pad(field, (0, -len(field) % at_once)).reshape(-1, at_once), blocks)

    mask = metadata.is_prefilling
    reqs = metadata.num_reqs
    block_len = _prefill_block_len(metadata)
    at_once = min(_PREFILL_BLOCKS_AT_ONCE, -(-metadata.num_tokens // block_len))
    return Work(
        in_rounds(mask, block_len, at_once, None) if metadata.mixed else None,
        in_rounds(~mask, metadata.decode_query_len, min(_DECODE_BLOCKS_AT_ONCE, reqs), reqs),
    )


def rope_and_write(
    config: AttentionConfig, qkv: jax.Array, cache: PagedCache, plan: AttentionPlan, first_page: jax.Array
) -> tuple[jax.Array, PagedCache]:
    metadata = plan.metadata
    kv_heads = config.num_kv_heads
    rotated = rotate(config.rope, qkv[:, :-kv_heads], plan.cos_sin, metadata.prompt_lens[metadata.token_reqs])

    slots = metadata.cache_slots[:, None]
    pages = jnp.where(slots == NO_SLOT, len(cache.keys), first_page + slots // config.page_size)
    where = pages, jnp.arange(kv_heads)[None], slots % config.page_size
    keys = cache.keys.at[where].set(rotated[:, -kv_heads:], mode="drop")
    values = cache.values.at[where].set(qkv[:, -kv_heads:], mode="drop")
    return rotated[:, :-kv_heads], dataclasses.replace(cache, keys=keys, values=values)


def prefill(config: AttentionConfig, rows: Rows, cache: PagedCache, plan: AttentionPlan, first_page: jax.Array) -> Rows:
    return _attend(config, rows, cache, plan.metadata, first_page, plan.work.prefill, _prefill_block_len(plan.metadata))


def decode(config: AttentionConfig, rows: Rows, cache: PagedCache, plan: AttentionPlan, first_page: jax.Array) -> Rows:
    return _attend(config, rows, cache, plan.metadata, first_page, plan.work.decode, plan.metadata.decode_query_len)


def _prefill_block_len(metadata: AttentionMetadata) -> int:
    return min(_PREFILL_BLOCK_LEN, metadata.num_tokens)


def _attend(
    config: AttentionConfig,
    rows: Rows,
    cache: PagedCache,
    metadata: AttentionMetadata,
    first_page: jax.Array,
    blocks: QueryBlocks,
    block_len: int,
) -> Rows:
    def attend_round(index: jax.Array, rows: Rows) -> Rows:
        reqs, offsets, counts = (field[index] for field in blocks)
        within = jnp.arange(block_len, dtype=jnp.int32)[None]
        first_tokens = metadata.query_starts[reqs] + offsets
        tokens = jnp.where(within < counts[:, None], first_tokens[:, None] + within, len(rows.values))
        first_positions = metadata.positions.at[first_tokens].get(mode="clip")
        context = _Context(
            starts=jnp.where(counts > 0, window_start(config, first_positions), 0),
            ends=jnp.where(counts > 0, first_positions + counts, 0),
            table_rows=metadata.table_rows[reqs],
        )
        queries = rows.values.at[tokens].get(mode="clip")
        positions = first_positions[:, None] + within
        results, lse = _walk(config, queries, positions, context, cache, metadata.page_table, first_page)
        return Rows(
            rows.values.at[tokens].set(results.astype(rows.values.dtype), mode="drop"),
            None if rows.lse is None else rows.lse.at[tokens].set(lse, mode="drop"),
        )

    return lax.fori_loop(0, jnp.count_nonzero(blocks.counts[:, 0]), attend_round, rows)


class _Context(NamedTuple):
    starts: jax.Array  # [blocks] positions
    ends: jax.Array  # [blocks]
    table_rows: jax.Array  # [blocks]


def _walk(
    config: AttentionConfig,
    queries: jax.Array,  # [blocks, block_len, heads, head_dim]
    positions: jax.Array,  # [blocks, block_len]
    context: _Context,
    cache: PagedCache,
    page_table: jax.Array,
    first_page: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The results and their log-sum-exp."""
    (num_blocks, block_len, heads, head_dim) = queries.shape
    kv_heads = config.num_kv_heads
    pages_per_tile = max(1, _CONTEXT_TILE // config.page_size)
    tile_len = pages_per_tile * config.page_size
    first_entries = context.starts // config.page_size
    # Products this small are faster in float32 than in 16 bits on a CPU.
    queries = (queries.astype(jnp.float32) * config.score_scale).reshape(num_blocks, block_len, kv_heads, -1)
    queries = queries.swapaxes(1, 2).reshape(num_blocks, kv_heads, -1, head_dim)  # a group's heads become rows
    positions = jnp.repeat(positions, config.group_size, axis=1)[:, None, :, None]
    precision = lax.Precision.HIGHEST if config.dtype == "float32" else None

    def gather(pool: jax.Array, pages: jax.Array) -> jax.Array:
        found = pool.at[pages[:, None], jnp.arange(kv_heads)[None, :, None]].get(mode="clip")
        return found.reshape(num_blocks, kv_heads, tile_len, head_dim).astype(jnp.float32)

    def add_tile(tile: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        weighted, row_max, row_sum = carry
        entries = (first_entries + tile * pages_per_tile)[:, None] + jnp.arange(pages_per_tile)[None]
        pages = first_page + page_table.at[context.table_rows[:, None], entries].get(mode="clip")
        key_positions = entries[:, :1] * config.page_size + jnp.arange(tile_len)[None]  # [blocks, tile_len]
        by_key = key_positions[:, None, None]
        is_visible = (by_key <= positions) & (by_key >= window_start(config, positions))
        scores = jnp.einsum("bhqd,bhkd->bhqk", queries, gather(cache.keys, pages), precision=precision)
        scores = jnp.where(is_visible, scores, _MASKED)
        new_row_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_row_max)
        decay = jnp.exp(row_max - new_row_max)
        # A weight of zero is not enough for slots outside the context: they may hold NaN.
        is_written = (key_positions >= context.starts[:, None]) & (key_positions < context.ends[:, None])
        values = jnp.where(is_written[:, None, :, None], gather(cache.values, pages), 0)
        weighted = weighted * decay + jnp.einsum("bhqk,bhkd->bhqd", weights, values, precision=precision)
        return weighted, new_row_max, row_sum * decay + weights.sum(-1, keepdims=True)

    def by_token(array: jax.Array) -> jax.Array:
        return (
            array.reshape(num_blocks, kv_heads, block_len, -1).swapaxes(1, 2).reshape(num_blocks, block_len, heads, -1)
        )

    per_row = jnp.zeros_like(queries[..., :1])
    start: tuple[jax.Array, ...] = jnp.zeros_like(queries), per_row + _MASKED, per_row
    num_tiles = -(-(context.ends - first_entries * config.page_size).max() // tile_len)
    weighted, row_max, row_sum = lax.fori_loop(0, num_tiles, add_tile, start)
    return by_token(weighted / row_sum), by_token(row_max + jnp.log(row_sum))[..., 0]
