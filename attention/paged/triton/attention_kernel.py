"""The prefill, decode and merge kernels.

Prefill and decode are one persistent body with different lists of work. A task's rows are some tokens of one request
times the heads of a query group, so each key and value is read once for the group. Loads are masked to the context, so
no stale slot is ever read.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from ...kernels.backends import full_precision
from ...kernels.pallas import Ref, largest_divisor
from ...kernels.triton import MIN_DOT_SIZE, lanes, launch
from ...metadata import AttentionMetadata
from ..backend import AttentionPlan, QueryBuffer
from ..cache import PagedCache
from ..config import AttentionConfig
from ..grids import MAX_BLOCKS_PER_SM, DecodeGrid, Grid, PrefillGrid
from ..tasks import INITIAL_ROW_MAX, LOG2_E, KernelInputs, Task, cap_scores, for_each_task, tile_range
from ..tiles import Tile
from ..work import WHOLE, KernelWork, Merges, max_partials, plan_kernel_work
from .dequantize import dequantize

_PARTIALS_AT_ONCE = 32


def plan_work(config: AttentionConfig, metadata: AttentionMetadata) -> KernelWork:
    block_len, _ = _prefill_shape(config, metadata)
    num_partitions = _decode_grid(config, metadata).num_partitions if metadata.decode_query_len else 0
    return plan_kernel_work(config, metadata, block_len, num_partitions)


def prefill(
    config: AttentionConfig,
    buffer: QueryBuffer,
    cache: PagedCache,
    plan: AttentionPlan,
    first_page: jax.Array,
    sinks: jax.Array | None = None,
) -> QueryBuffer:
    tokens, heads = _prefill_shape(config, plan.metadata)
    grid = PrefillGrid.fit(MAX_BLOCKS_PER_SM * config.num_sms, config.num_heads // heads, plan.work.prefill)
    batch = KernelInputs.of(cache, plan, first_page, plan.work.prefill, sinks)
    return _attend(config, config.chosen_tiles.prefill, grid, tokens, heads, batch, buffer, None)[0]


def decode(
    config: AttentionConfig,
    buffer: QueryBuffer,
    cache: PagedCache,
    plan: AttentionPlan,
    first_page: jax.Array,
    sinks: jax.Array | None = None,
) -> QueryBuffer:
    tokens, heads = _decode_shape(config, plan.metadata)
    grid = _decode_grid(config, plan.metadata)
    shape = max_partials(plan.metadata, grid.num_partitions), tokens, config.num_heads
    shapes = QueryBuffer(
        jax.ShapeDtypeStruct((*shape, config.head_dim), config.dtype), jax.ShapeDtypeStruct(shape, "float32")
    )
    batch = KernelInputs.of(cache, plan, first_page, plan.work.decode, sinks)
    buffer, partials = _attend(config, config.chosen_tiles.decode, grid, tokens, heads, batch, buffer, shapes)
    return _merge(config, buffer, partials, plan)


def _prefill_shape(config: AttentionConfig, metadata: AttentionMetadata) -> tuple[int, int]:
    """Returns the numbers of tokens and of heads in a prefill task."""
    rows = config.chosen_tiles.prefill.rows
    heads = largest_divisor(config.group_size, rows)
    return min(rows // heads, metadata.num_tokens), heads


def _decode_shape(config: AttentionConfig, metadata: AttentionMetadata) -> tuple[int, int]:
    """Returns the numbers of tokens and of heads in a decode task."""
    tokens = metadata.decode_query_len
    return tokens, largest_divisor(config.group_size, max(1, config.chosen_tiles.decode.rows // tokens))


def _decode_grid(config: AttentionConfig, metadata: AttentionMetadata) -> DecodeGrid:
    _, heads = _decode_shape(config, metadata)
    return DecodeGrid.fit(MAX_BLOCKS_PER_SM * config.num_sms, config.num_heads // heads)


def _attend(
    config: AttentionConfig,
    tile: Tile,
    grid: Grid,
    tokens: int,
    heads: int,
    batch: KernelInputs,
    buffer: QueryBuffer,
    partial_shapes: QueryBuffer | None,
) -> tuple[QueryBuffer, QueryBuffer]:
    """Launches the prefill or the decode kernel. Returns the buffer, and any partial results."""

    def kernel(buffer: QueryBuffer, batch: KernelInputs, partials: QueryBuffer | None) -> None:
        def perform(task: Task) -> None:
            first_head = task.head_group * heads
            # Otherwise the rows' addresses would be computed once for all tasks, in registers that the loop needs.
            opaque_zero = jnp.minimum(task.num_tokens, 0)
            row = lanes(tokens * heads, MIN_DOT_SIZE) + opaque_zero
            column = lanes(config.head_dim)[None]
            token = lax.div(row, jnp.int32(heads))
            head = first_head + lax.rem(row, jnp.int32(heads))
            is_real = token < task.num_tokens
            mask = is_real[:, None] & (column < config.head_dim)
            queries = plt.load(
                buffer.data.at[task.first_token + token[:, None], head[:, None], column], mask=mask, other=0
            )
            kv_head = lax.div(first_head, jnp.int32(config.group_size))
            results, lse = _walk(config, tile, queries, task.first_position + token, head, batch, task, kv_head)

            def store(target: QueryBuffer, *index: jax.Array | int, first_token: jax.Array | int) -> None:
                where = *index, first_token + token[:, None], head[:, None], column
                plt.store(target.data.at[where], results.astype(config.dtype), mask=mask)
                if target.lse is not None:
                    plt.store(target.lse.at[*index, first_token + token, head], lse, mask=is_real)

            pl.when(task.partial == WHOLE)(lambda: store(buffer, first_token=task.first_token))
            if partials is not None:
                pl.when(task.partial != WHOLE)(lambda: store(partials, task.partial, first_token=0))

        for_each_task(config, batch, grid, pl.program_id(0), perform)

    kernel.__name__ = "prefill_kernel" if partial_shapes is None else "decode_kernel"
    # Many drafts of a large group make a decode task as large as a prefill's.
    warps = max(tile.warps, 8 if pl.next_power_of_2(tokens * heads) * config.head_dim > 4096 else 0)
    return launch(
        kernel,
        (grid.num_blocks,),
        buffer,
        batch,
        partial_shapes,
        interpret=config.interpret,
        warps=warps,
        stages=tile.stages,
    )


def _walk(
    config: AttentionConfig,
    tile: Tile,
    queries: jax.Array,  # [rows, columns]
    positions: jax.Array,  # [rows]
    heads: jax.Array,  # [rows]
    batch: KernelInputs,
    task: Task,
    kv_head: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Attends to a task's context. Returns the results and their log-sum-exp, or 0 and -inf for a row with no keys."""
    tile_len = max(tile.context // 2, MIN_DOT_SIZE) if config.dtype == "float32" else tile.context  # the same bytes
    tiles = tile_range(config, task, tile_len)
    first_page = batch.first_page[0]
    column = lanes(config.head_dim)[None]
    page_size = jnp.int32(config.page_size)
    precision = full_precision(config.dtype)

    def dot(left: jax.Array, right: jax.Array, right_axis: int) -> jax.Array:
        axes = ((1,), (right_axis,)), ((), ())
        return lax.dot_general(left, right, axes, precision=precision, preferred_element_type=jnp.float32)

    def add_tile(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        weighted, row_max, row_sum = carry
        key_position = index * tile_len + lanes(tile_len)
        in_context = (key_position >= task.context_start) & (key_position < task.context_end)
        entry: Ref = batch.page_table.at[task.table_row, lax.div(key_position, page_size)]
        page = first_page + plt.load(entry, mask=in_context, other=0)
        where = page[:, None], kv_head, lax.rem(key_position, page_size)[:, None], column
        mask = in_context[:, None] & (column < config.head_dim)

        def load(pool: Ref) -> jax.Array:
            stored = plt.load(pool.at[where], mask=mask, other=0)
            return dequantize(config, stored) if config.has_fp8_cache else stored

        scores, scale = cap_scores(config, dot(queries, load(batch.keys), 1))
        is_visible = key_position[None] <= positions[:, None] if config.is_causal else in_context[None]
        if config.sliding_window is not None:
            is_visible &= key_position[None] + config.sliding_window > positions[:, None]
        scores = jnp.where(is_visible, scores * scale, -jnp.inf)
        new_row_max = jnp.maximum(row_max, scores.max(axis=1))
        weights = jnp.exp2(scores - new_row_max[:, None])
        decay = jnp.exp2(row_max - new_row_max)
        values = load(batch.values)
        weighted = weighted * decay[:, None] + dot(weights.astype(config.dtype), values, 0)
        return weighted, new_row_max, row_sum * decay + weights.sum(axis=1)

    row_max = jnp.full(len(queries), INITIAL_ROW_MAX, jnp.float32)
    row_sum = jnp.zeros(len(queries), jnp.float32)
    if batch.sinks is not None:  # a score that has been seen already, with a value of zero
        sinks = plt.load(batch.sinks.at[heads]).astype(jnp.float32) * LOG2_E
        row_max = jnp.where(task.counts_sinks, jnp.maximum(sinks, row_max), row_max)
        row_sum = jnp.where(task.counts_sinks, 1, row_sum)
    start: tuple[jax.Array, ...] = jnp.zeros(queries.shape, jnp.float32), row_max, row_sum
    weighted, row_max, row_sum = lax.fori_loop(tiles.start, tiles.end, add_tile, start)
    return weighted * (1 / jnp.maximum(row_sum, 1e-30))[:, None], row_max * math.log(2) + jnp.log(row_sum)


def _merge(config: AttentionConfig, buffer: QueryBuffer, partials: QueryBuffer, plan: AttentionPlan) -> QueryBuffer:
    """Joins the partial results of each split context. One block takes one head of one request."""

    def merge_kernel(buffer: QueryBuffer, inputs: tuple[QueryBuffer, Merges, Ref], _: None) -> None:
        partials, merges, query_starts = inputs
        head = pl.program_id(1)
        column = lanes(config.head_dim)
        req, first, count = (field[pl.program_id(0)] for field in merges)
        start = query_starts[req]

        @pl.loop(0, jnp.where(count > 0, query_starts[req + 1] - start, 0))
        def merge_token(token: jax.Array) -> None:
            def add_partials(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
                weighted, row_max, row_sum = carry
                partial = first + index * _PARTIALS_AT_ONCE + lanes(_PARTIALS_AT_ONCE)
                is_ours = partial < first + count
                assert partials.lse is not None
                lse = plt.load(partials.lse.at[partial, token, head], mask=is_ours, other=-jnp.inf)
                mask = is_ours[:, None] & (column[None] < config.head_dim)
                values = plt.load(partials.data.at[partial[:, None], token, head, column[None]], mask=mask, other=0)
                new_row_max = jnp.maximum(row_max, lse.max())
                weights = jnp.exp(lse - new_row_max)
                decay = jnp.exp(row_max - new_row_max)
                weighted = weighted * decay + (values.astype(jnp.float32) * weights[:, None]).sum(axis=0)
                return weighted, new_row_max, row_sum * decay + weights.sum()

            empty: tuple[jax.Array, ...] = (
                jnp.zeros(len(column), jnp.float32),
                jnp.float32(INITIAL_ROW_MAX),
                jnp.float32(0),
            )
            weighted, row_max, row_sum = lax.fori_loop(0, pl.cdiv(count, _PARTIALS_AT_ONCE), add_partials, empty)
            merged = (weighted / row_sum).astype(config.dtype)
            plt.store(buffer.data.at[start + token, head, column], merged, mask=column < config.head_dim)
            if buffer.lse is not None:
                buffer.lse[start + token, head] = row_max + jnp.log(row_sum)

    merges = plan.work.merges
    inputs = partials, merges, plan.metadata.query_starts
    return launch(merge_kernel, (len(merges.reqs), config.num_heads), buffer, inputs, interpret=config.interpret)[0]
