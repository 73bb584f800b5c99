"""The prefill and decode kernels. They are one body, with different rows and lists of work.

A prefill block takes a run of one request's tokens, for one head. Two warpgroups compute while a third fetches.
A decode block takes a split of one request's context, for all its tokens and a whole query group, so each key and
value is read once for the group. With one compute warpgroup it fetches for itself, and two blocks fit an SM.

Barriers: ring.py has those of keys and values, and staging.py those of the rows. Each compute warpgroup has its own
query tiles, and commits the swizzled one before its first wgmma. One whose rows are all past the last token still takes
every step, so that the producer's counts hold. Blocks share nothing that is written: a split request's blocks only
read its queries, and the merge kernel replaces them.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..backend import Plan, Rows
from ..blocks import Batch, Block, Ref, largest_divisor, locate, tile_range
from ..cache import PagedCache
from ..config import AttentionConfig
from ..metadata import AttentionMetadata
from ..tiles import Tile
from ..work import WHOLE, KernelWork, plan_kernel_work
from .compat import can_specialise, interpreter
from .layouts import ROWS, swizzled, untiled
from .merge_kernel import merge, partial_capacity
from .ring import Buffers, Ring, ring_scratch
from .softmax import attend
from .staging import RowShape, Staging

_SHARED_BYTES = 224 * 1024  # of a block's 227 KiB; the rest is for barriers and log-sum-exps
# Per thread, when three warpgroups share an SM's 65,536.
_COMPUTE_REGISTERS, _PRODUCER_REGISTERS = 232, 40


class Layout(NamedTuple):
    """How a block is organised."""

    name: str
    tile: Tile
    rows: RowShape  # of each compute warpgroup
    consumers: int  # compute warpgroups
    has_producer: bool


def plan_work(config: AttentionConfig, metadata: AttentionMetadata) -> KernelWork:
    layout = _prefill_layout(config, metadata)
    return plan_kernel_work(config, metadata, layout.consumers * layout.rows.tokens)


def prefill(config: AttentionConfig, rows: Rows, cache: PagedCache, plan: Plan, first_page: jax.Array) -> Rows:
    refs, batch = jax.tree.map(jax.new_ref, rows), Batch.of(cache, plan, first_page, plan.work.prefill)
    _launch(config, _prefill_layout(config, plan.metadata), batch, refs, None)
    return jax.tree.map(jax.freeze, refs)


def decode(config: AttentionConfig, rows: Rows, cache: PagedCache, plan: Plan, first_page: jax.Array) -> Rows:
    refs, batch = jax.tree.map(jax.new_ref, rows), Batch.of(cache, plan, first_page, plan.work.decode)
    shape = partial_capacity(config, plan.metadata), plan.metadata.decode_query_len, config.num_heads
    partials = jax.ShapeDtypeStruct((*shape, config.head_dim), config.dtype), jax.ShapeDtypeStruct(shape, jnp.float32)
    merge(config, refs, Rows(*_launch(config, _decode_layout(config, plan.metadata), batch, refs, partials)), plan)
    return jax.tree.map(jax.freeze, refs)


def _prefill_layout(config: AttentionConfig, metadata: AttentionMetadata) -> Layout:
    tile, has_producer = config.chosen_tiles.prefill, can_specialise(config.interpret)
    consumers = min(tile.rows // ROWS, pl.cdiv(metadata.num_tokens, ROWS)) if has_producer else 1
    return Layout("prefill_kernel", tile, RowShape(min(ROWS, metadata.num_tokens), 1), consumers, has_producer)


def _decode_layout(config: AttentionConfig, metadata: AttentionMetadata) -> Layout:
    tile, query_len = config.chosen_tiles.decode, min(metadata.decode_query_len, metadata.num_tokens)
    tokens_if_shared = pl.cdiv(query_len, tile.rows // ROWS if can_specialise(config.interpret) else 1)
    heads = largest_divisor(config.group_size, max(1, ROWS // tokens_if_shared // 2 * 2))
    consumers = pl.cdiv(query_len, ROWS // RowShape(1, heads).rows_per_token)
    row_bytes = 2 * config.head_dim
    room = (_SHARED_BYTES - consumers * 2 * ROWS * row_bytes) // (2 * tile.context * row_bytes)
    tile = dataclasses.replace(tile, stages=min(tile.stages, room))
    return Layout("decode_kernel", tile, RowShape(pl.cdiv(query_len, consumers), heads), consumers, consumers > 1)


def _launch(
    config: AttentionConfig,
    layout: Layout,
    batch: Batch,
    rows: Rows,  # refs, updated in place
    partial_shapes: tuple[jax.ShapeDtypeStruct, ...] | None,  # None: no context is split
) -> tuple[jax.Array, ...]:
    """Returns the partial results."""

    def compute(group: jax.Array, block: Block, keys: Ring, values: Ring, partials: list[Ref], own: list[Ref]) -> None:
        staging_smem, lse_smem, loaded, queries_smem = (ref.at[group] for ref in own)
        skipped, first_head = group * layout.rows.tokens, lax.axis_index("heads") * layout.rows.heads
        num_tokens = jnp.minimum(jnp.maximum(block.num_tokens - skipped, 0), layout.rows.tokens)
        staging = Staging(layout.rows, staging_smem, lse_smem, loaded, num_tokens, first_head)
        queries_smem[...] = staging.load(rows.values, block.first_token + skipped)
        plgpu.commit_smem()

        first_position = block.first_position + skipped
        results, lse = attend(config, queries_smem, first_position, layout.rows.rows_per_token, keys, values)

        def store_whole() -> None:
            staging.store(rows.values, rows.lse, block.first_token + skipped)

        def store_partial() -> None:
            staging.store(partials[0].at[block.partial], partials[1].at[block.partial], skipped)

        staging.put(results, lse if partials or rows.lse is not None else None)
        if partials:
            lax.cond(block.partial == WHOLE, store_whole, store_partial)
        else:
            store_whole()

    def kernel(batch: Batch, *partials: Ref, rings: tuple[Buffers, Buffers], own: list[Ref]) -> None:
        block = locate(config, batch, lax.axis_index("item"))
        tiles = tile_range(config, block, layout.tile.context)
        kv_head = lax.div(lax.axis_index("heads") * layout.rows.heads, jnp.int32(config.group_size))
        keys = Ring(batch.keys, rings[0], batch, block, tiles, kv_head)
        values = Ring(batch.values, rings[1], batch, block, tiles, kv_head)

        def fetch_steps(count: jax.Array) -> None:
            @pl.loop(0, count)
            def fetch(step: jax.Array) -> None:
                keys.fetch(step)
                values.fetch(step)

        group = lax.axis_index("warpgroup")
        if not layout.has_producer:

            @pl.when(block.is_active)
            def fetch_and_compute() -> None:
                fetch_steps(jnp.minimum(tiles.end - tiles.start, layout.tile.stages))
                compute(group, block, keys, values, list(partials), own)

            return

        @pl.when(block.is_active & (group < layout.consumers))
        def consume() -> None:
            if layout.consumers > 1:
                plgpu.set_max_registers(_COMPUTE_REGISTERS, action="increase")
            compute(group, block, keys, values, list(partials), own)

        @pl.when(block.is_active & (group == layout.consumers))
        def produce() -> None:
            if layout.consumers > 1:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            fetch_steps(tiles.end - tiles.start)

    tile = (layout.consumers, ROWS, config.head_dim), config.dtype
    loaded = plgpu.Barrier(num_arrivals=layout.rows.num_boxes, num_barriers=layout.consumers)
    return plgpu.kernel(
        kernel,
        out_type=partial_shapes or (),
        grid=(len(batch.work.reqs), config.num_heads // layout.rows.heads),
        grid_names=("item", "heads"),
        num_threads=layout.consumers + layout.has_producer,
        thread_name="warpgroup",
        kernel_name=layout.name,
        scratch_types={
            "rings": ring_scratch(config, layout.tile, layout.consumers, layout.has_producer),
            "own": [untiled(*tile), untiled((layout.consumers, ROWS), jnp.float32), loaded, swizzled(*tile)],
        },
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpreter(config.interpret),
    )(batch)
