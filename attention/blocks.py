"""How a Pallas block finds its work. Both dialects read scalars alike, so they share this."""

from typing import Any, NamedTuple

import jax

# Pallas would import this while it lowers its first kernel. That changes the key of every jit cache, so all that had
# been compiled until then would be compiled again.
import jax.experimental.pallas.fuser
import jax.numpy as jnp
from jax import lax

from .backend import Plan
from .cache import PagedCache
from .config import AttentionConfig
from .work import WHOLE, ContextSplits, QueryBlocks, window_start

type Ref = Any  # a buffer or barrier inside a kernel; Pallas has no one public type for these

NO_PEAK = -1e30  # a softmax's first peak: finite, so that a row with nothing to see gets no NaN from inf - inf


class Batch(NamedTuple):
    """An attention kernel's inputs: arrays outside it, and refs to global memory inside."""

    keys: Ref
    values: Ref
    first_page: Ref
    page_table: Ref
    table_rows: Ref
    query_starts: Ref
    seq_lens: Ref
    is_prefilling: Ref
    work: QueryBlocks | ContextSplits

    @classmethod
    def of(cls, cache: PagedCache, plan: Plan, first_page: jax.Array, work: QueryBlocks | ContextSplits) -> "Batch":
        metadata = plan.metadata
        return cls(
            cache.keys,
            cache.values,
            first_page[None],
            metadata.page_table,
            metadata.table_rows,
            metadata.query_starts,
            metadata.seq_lens,
            plan.work.is_prefilling,
            work,
        )


class Block(NamedTuple):
    """Some tokens of one request against some of its context. All fields are scalars."""

    is_active: jax.Array  # if false, the rest mean nothing
    table_row: jax.Array
    first_token: jax.Array
    num_tokens: jax.Array
    first_position: jax.Array
    context_start: jax.Array  # slots outside [context_start, context_end) may hold NaN, or have no page
    context_end: jax.Array
    partial: jax.Array | int  # or WHOLE


def locate(config: AttentionConfig, batch: Batch, item: jax.Array) -> Block:
    """Routes by `is_prefilling`: blocks of queries take the true requests, and splits of contexts the false ones."""
    work, req = batch.work, batch.work.reqs[item]
    start, end, is_prefilling = batch.query_starts[req], batch.query_starts[req + 1], batch.is_prefilling[req] != 0
    table_row, position = batch.table_rows[req], batch.seq_lens[req] - (end - start)
    if isinstance(work, ContextSplits):
        context = work.starts[item], work.ends[item]
        is_active = jnp.logical_not(is_prefilling) & (context[0] < context[1])
        return Block(is_active, table_row, start, end - start, position, *context, work.partials[item])
    offset, count = work.offsets[item], work.counts[item]
    context = window_start(config, position + offset), position + offset + count
    return Block(is_prefilling & (count > 0), table_row, start + offset, count, position + offset, *context, WHOLE)


class TileRange(NamedTuple):
    """The context's tiles that a block visits. Those in [clear_start, clear_end) need no mask."""

    start: jax.Array
    clear_start: jax.Array
    clear_end: jax.Array
    end: jax.Array


def tile_range(config: AttentionConfig, block: Block, tile_len: int) -> TileRange:
    def tiles_under(position: jax.Array, round_up: bool = False) -> jax.Array:
        return lax.div(position + (tile_len - 1) * round_up, jnp.int32(tile_len))

    start, end = tiles_under(block.context_start), tiles_under(block.context_end, round_up=True)
    latest_start = window_start(config, block.first_position + block.num_tokens - 1)
    clear_start = jnp.minimum(jnp.maximum(tiles_under(latest_start, round_up=True), start), end)
    clear_end = jnp.minimum(jnp.maximum(tiles_under(block.first_position + 1), clear_start), end)
    return TileRange(start, clear_start, clear_end, end)


def largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)
