"""The prefill and decode kernels. They are one body, with different rows and lists of work.

A prefill block takes a run of one request's tokens, for one head. One or two warpgroups compute, and one fetches.
A decode block takes a split of one request's context, for all its tokens and a whole query group, so each key and
value is read once for the group. With one compute warpgroup it fetches for itself, and two blocks fit an SM.

Barriers: ring.py has those of keys and values, and staging.py those of the rows. Each compute warpgroup has its own
query tiles, and commits the swizzled one before its first wgmma. One whose rows are all past the last token still takes
every step, so that the producer's counts hold. Blocks share nothing that is written: a split request's blocks only
read its queries, and the merge kernel replaces them.
"""

import dataclasses
import functools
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
from .layouts import ROWS, row_addressable, swizzled
from .merge_kernel import merge, partial_capacity
from .ring import Buffers, Ring, fetch_steps, ring_scratch
from .softmax import attend
from .staging import RowShape, Staging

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
    # Heads of 256 leave no registers for fetching, and no shared memory for a second block.
    has_producer = can_specialise(config.interpret) and (consumers > 1 or config.head_dim > 128)
    return Layout("decode_kernel", tile, RowShape(pl.cdiv(query_len, consumers), heads), consumers, has_producer)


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

        # Or the boxes' predicates and addresses would be kept from the load, in registers that the loop needs.
        num_tokens, first_token = lax.optimization_barrier((num_tokens, block.first_token + skipped))
        staging = dataclasses.replace(staging, num_tokens=num_tokens)

        def store_whole() -> None:
            staging.store(rows.values, rows.lse, first_token)

        def store_partial() -> None:
            staging.store(partials[0].at[block.partial], partials[1].at[block.partial], skipped)

        staging.put(results, lse if partials or rows.lse is not None else None)
        if partials:
            lax.cond(block.partial == WHOLE, store_whole, store_partial)
        else:
            store_whole()

    def kernel(batch: Batch, *partials: Ref, rings: tuple[Buffers, Buffers], own: list[Ref]) -> None:
        group = lax.axis_index("warpgroup")

        def act(fetches: bool, computes: bool) -> None:
            if layout.consumers > 1:
                # Before anything else: values that two roles shared would have to fit the smaller share, and spill.
                registers = _COMPUTE_REGISTERS if computes else _PRODUCER_REGISTERS
                plgpu.set_max_registers(registers, action="increase" if computes else "decrease")
            block = locate(config, batch, lax.axis_index("item"))

            @pl.when(block.is_active)
            def take_block() -> None:
                tiles = tile_range(config, block, layout.tile.context)
                kv_head = lax.div(lax.axis_index("heads") * layout.rows.heads, jnp.int32(config.group_size))
                keys = Ring(batch.keys, rings[0], batch, block, tiles, kv_head)
                values = Ring(batch.values, rings[1], batch, block, tiles, kv_head)
                if fetches:
                    steps = tiles.end - tiles.start
                    fetch_steps(keys, values, jnp.minimum(steps, layout.tile.stages) if computes else steps)
                if computes:
                    compute(group, block, keys, values, list(partials), own)

        if layout.has_producer:
            consume = functools.partial(act, fetches=False, computes=True)
            lax.cond(group < layout.consumers, consume, functools.partial(act, fetches=True, computes=False))
        else:
            act(fetches=True, computes=True)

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
            "own": [
                row_addressable(*tile),
                row_addressable((layout.consumers, ROWS), jnp.float32),
                loaded,
                swizzled(*tile),
            ],
        },
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpreter(config.interpret),
    )(batch)
