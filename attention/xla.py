"""The backend in plain JAX, for any device, dtype and shape.

Queries are cut into blocks of one request each. A few blocks at a time walk their contexts tile by tile with an
online softmax, so work follows the real lengths and the gathered pages stay in the processor's cache.
"""

import dataclasses

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jax.typing import DTypeLike

from .cache import PagedCache
from .metadata import NO_SLOT, AttentionMetadata, owners
from .rope import Rope

_CONTEXT_TILE = 64
_PREFILL_BLOCK_LEN = 64
_PREFILL_BLOCKS_AT_ONCE = 2
_DECODE_BLOCKS_AT_ONCE = 32
# Finite, so that a row with nothing to see yet gets no NaN from inf - inf.
_MASKED = -1e30


def unsupported(head_dim: int, rope: Rope, dtype: DTypeLike, device: jax.Device) -> str | None:
    return None


def rope_and_write(
    qkv: jax.Array, cache: PagedCache, metadata: AttentionMetadata, layer: jax.Array, rope: Rope, interpret: bool
) -> tuple[jax.Array, PagedCache]:
    kv_heads, half = cache.num_kv_heads, len(rope.frequencies)
    is_long = metadata.prompt_lens[metadata.token_reqs] > rope.longest_short_prompt
    frequencies = jnp.asarray(rope.table())[is_long.astype(jnp.int32)]
    angles = (metadata.positions.astype(jnp.float32)[:, None] * frequencies)[:, None]  # [tokens, 1, half]
    cos, sin = jnp.cos(angles) * rope.scale, jnp.sin(angles) * rope.scale
    first, second, rest = jnp.split(qkv[:, :-kv_heads].astype(jnp.float32), [half, 2 * half], axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1).astype(qkv.dtype)

    slots = metadata.cache_slots[:, None]
    pages = jnp.where(slots == NO_SLOT, len(cache.keys), cache.first_page(layer) + slots // cache.page_size)
    where = pages, jnp.arange(kv_heads)[None], slots % cache.page_size
    keys = cache.keys.at[where].set(rotated[:, -kv_heads:], mode="drop")
    values = cache.values.at[where].set(qkv[:, -kv_heads:], mode="drop")
    return rotated[:, :-kv_heads], dataclasses.replace(cache, keys=keys, values=values)


def prefill(
    queries: jax.Array, cache: PagedCache, metadata: AttentionMetadata, layer: jax.Array, interpret: bool
) -> jax.Array:
    block_len = min(_PREFILL_BLOCK_LEN, metadata.num_tokens)
    max_blocks = metadata.num_tokens // block_len + metadata.num_reqs
    blocks = _cut_into_blocks(metadata, metadata.is_prefilling, block_len, max_blocks)
    return _attend(queries, cache, metadata, layer, blocks, block_len, _PREFILL_BLOCKS_AT_ONCE)


def decode(
    queries: jax.Array, cache: PagedCache, metadata: AttentionMetadata, layer: jax.Array, interpret: bool
) -> jax.Array:
    block_len = metadata.decode_query_len
    blocks = _cut_into_blocks(metadata, ~metadata.is_prefilling, block_len, metadata.num_reqs)
    return _attend(queries, cache, metadata, layer, blocks, block_len, min(_DECODE_BLOCKS_AT_ONCE, metadata.num_reqs))


def _cut_into_blocks(metadata: AttentionMetadata, chosen: jax.Array, block_len: int, max_blocks: int) -> jax.Array:
    """[max_blocks, 4] the context length, table row, first token and token count of the chosen requests' blocks.

    Long contexts come first, so that blocks which run together end together. Unused blocks come last, and are empty.
    """
    query_lens = jnp.where(chosen, jnp.diff(metadata.query_starts), 0)
    block_starts = jnp.cumulative_sum(-(-query_lens // block_len), include_initial=True, dtype=jnp.int32)
    block = jnp.arange(max_blocks, dtype=jnp.int32)
    req = owners(block_starts, block)
    offset = (block - block_starts[req]) * block_len
    count = jnp.clip(query_lens[req] - offset, 0, block_len)
    context_len = jnp.where(count > 0, metadata.seq_lens[req] - query_lens[req] + offset + count, 0)
    blocks = jnp.stack([context_len, metadata.table_rows[req], metadata.query_starts[req] + offset, count], axis=1)
    return blocks[jnp.argsort(-context_len)]


def _attend(
    queries: jax.Array,  # [tokens, heads, head_dim]
    cache: PagedCache,
    metadata: AttentionMetadata,
    layer: jax.Array,
    blocks: jax.Array,
    block_len: int,
    at_once: int,
) -> jax.Array:
    blocks = jnp.pad(blocks, ((0, -len(blocks) % at_once), (0, 0))).reshape(-1, at_once, 4)

    def attend_blocks(index: jax.Array, rows: jax.Array) -> jax.Array:
        context_lens, table_rows, first_tokens, counts = blocks[index].T
        within = jnp.arange(block_len, dtype=jnp.int32)[None]
        tokens = jnp.where(within < counts[:, None], first_tokens[:, None] + within, len(rows))  # [blocks, block_len]
        positions = (context_lens - counts)[:, None] + within
        block_queries = rows.at[tokens].get(mode="clip")
        results = _walk_contexts(block_queries, positions, context_lens, table_rows, cache, metadata, layer)
        return rows.at[tokens].set(results.astype(rows.dtype), mode="drop")

    return lax.fori_loop(0, jnp.count_nonzero(blocks[:, 0, 0]), attend_blocks, queries)


def _walk_contexts(
    queries: jax.Array,  # [blocks, block_len, heads, head_dim]
    positions: jax.Array,  # [blocks, block_len]
    context_lens: jax.Array,  # [blocks]
    table_rows: jax.Array,  # [blocks]
    cache: PagedCache,
    metadata: AttentionMetadata,
    layer: jax.Array,
) -> jax.Array:
    (num_blocks, block_len, heads, head_dim), kv_heads = queries.shape, cache.num_kv_heads
    pages_per_tile = max(1, _CONTEXT_TILE // cache.page_size)
    tile_len = pages_per_tile * cache.page_size
    # Products this small are faster in float32 than in 16 bits on a CPU.
    queries = rearrange(queries.astype(jnp.float32) * head_dim**-0.5, "b q (h g) d -> b h (q g) d", h=kv_heads)
    positions = jnp.repeat(positions, heads // kv_heads, axis=1)[:, None, :, None]
    precision = lax.Precision.HIGHEST if cache.keys.dtype == jnp.float32 else None

    def gather(pool: jax.Array, pages: jax.Array) -> jax.Array:
        found = pool.at[pages[:, None], jnp.arange(kv_heads)[None, :, None]].get(mode="clip")
        return found.reshape(num_blocks, kv_heads, tile_len, head_dim).astype(jnp.float32)

    def add_tile(tile: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        weighted, peak, total = carry
        entries = tile * pages_per_tile + jnp.arange(pages_per_tile)
        pages = cache.first_page(layer) + metadata.page_table.at[table_rows[:, None], entries[None]].get(mode="clip")
        key_positions = tile * tile_len + jnp.arange(tile_len)
        scores = jnp.einsum("bhqd,bhkd->bhqk", queries, gather(cache.keys, pages), precision=precision)
        scores = jnp.where(key_positions[None, None, None] <= positions, scores, _MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        # A weight of zero is not enough for slots past the end: they may hold NaN.
        is_written = key_positions[None] < context_lens[:, None]
        values = jnp.where(is_written[:, None, :, None], gather(cache.values, pages), 0)
        weighted = weighted * decay + jnp.einsum("bhqk,bhkd->bhqd", weights, values, precision=precision)
        return weighted, new_peak, total * decay + weights.sum(-1, keepdims=True)

    per_row = jnp.zeros_like(queries[..., :1])
    start: tuple[jax.Array, ...] = jnp.zeros_like(queries), per_row + _MASKED, per_row
    weighted, _, total = lax.fori_loop(0, -(-context_lens.max() // tile_len), add_tile, start)
    return rearrange(weighted / total, "b h (q g) d -> b q (h g) d", q=block_len)
