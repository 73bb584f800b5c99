"""The prefill and decode kernels. They are one persistent body, with different rows and lists of work.

A prefill task is a run of one request's tokens, for one head. One or two warpgroups compute, and one fetches.
A decode task is a split of one request's context, for all its tokens and a whole query group, so each key and value is
read once for the group. With one compute warpgroup it fetches for itself, and two blocks fit an SM.

Barriers: ring.py has those of keys and values, and staging.py those of the rows. All of a block's warpgroups go through
the same tasks, each at its own pace. Each compute warpgroup has its own query tiles. It fills the swizzled one after
the last task's wgmmas have finished, and commits it before this task's first. One whose rows are all past the last
token still takes every step, so that the producer's counts hold. Tasks share nothing that is written: a request's
splits only read its queries, and the merge kernel replaces them.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...metadata import AttentionMetadata
from ..backend import AttentionPlan, QueryBuffer
from ..cache import PagedCache
from ..config import AttentionConfig
from ..grids import MAX_BLOCKS_PER_SM, DecodeGrid, Grid, PrefillGrid, largest_divisor
from ..tasks import KernelInputs, Ref, Task, for_each_task, tile_range
from ..tiles import Tile
from ..work import WHOLE, KernelWork, plan_kernel_work
from .compat import await_prior_kernel, can_specialise, interpreter, start_next_kernel
from .layouts import ROWS, row_addressable, swizzled
from .merge_kernel import merge, partial_shapes
from .ring import Ring, RingBuffers, close_ring, fetch_steps, open_ring, ring_scratch
from .softmax import attend
from .staging import RowShape, Staging, await_stores


class Registers(NamedTuple):
    """Per thread, when three warpgroups share an SM's 65,536.

    They can only divide what they were launched with, so ptxas must give the kernel the mean of the three, 168: with
    fewer, an increase would wait for ever.
    """

    compute: int
    producer: int

    @classmethod
    def for_heads(cls, head_dim: int) -> "Registers":
        # Smaller heads leave registers over, and their producer would spill with 40 on JAX 0.11.2.
        return cls(compute=224, producer=56) if head_dim < 128 else cls(compute=232, producer=40)


class BlockLayout(NamedTuple):
    """How a block is organised."""

    name: str
    tile: Tile
    rows: RowShape  # of each compute warpgroup
    consumers: int  # compute warpgroups
    has_producer: bool

    @property
    def blocks_per_sm(self) -> int:
        return 1 if self.has_producer else MAX_BLOCKS_PER_SM


def plan_work(config: AttentionConfig, metadata: AttentionMetadata) -> KernelWork:
    layout = _prefill_layout(config, metadata)
    grid = _decode_grid(config, _decode_layout(config, metadata))
    return plan_kernel_work(config, metadata, layout.consumers * layout.rows.tokens, grid.num_shares)


def prefill(
    config: AttentionConfig,
    buffer: QueryBuffer,
    cache: PagedCache,
    plan: AttentionPlan,
    first_page: jax.Array,
    sinks: jax.Array | None = None,
) -> QueryBuffer:
    layout = _prefill_layout(config, plan.metadata)
    grid = PrefillGrid.fit(layout.blocks_per_sm * config.num_sms, config.num_heads, plan.work.prefill)
    refs = jax.tree.map(jax.new_ref, buffer)
    _launch(config, layout, grid, KernelInputs.of(cache, plan, first_page, plan.work.prefill), refs, ())
    return jax.tree.map(jax.freeze, refs)


def decode(
    config: AttentionConfig,
    buffer: QueryBuffer,
    cache: PagedCache,
    plan: AttentionPlan,
    first_page: jax.Array,
    sinks: jax.Array | None = None,
) -> QueryBuffer:
    layout = _decode_layout(config, plan.metadata)
    grid = _decode_grid(config, layout)
    refs = jax.tree.map(jax.new_ref, buffer)
    batch = KernelInputs.of(cache, plan, first_page, plan.work.decode)
    partials = _launch(config, layout, grid, batch, refs, partial_shapes(config, plan.metadata, grid.num_shares))
    merge(config, refs, QueryBuffer(*partials), plan, grid.num_shares)
    return jax.tree.map(jax.freeze, refs)


def _prefill_layout(config: AttentionConfig, metadata: AttentionMetadata) -> BlockLayout:
    tile = config.chosen_tiles.prefill
    has_producer = can_specialise(config.interpret)
    consumers = min(tile.rows // ROWS, pl.cdiv(metadata.num_tokens, ROWS)) if has_producer else 1
    return BlockLayout("prefill_kernel", tile, RowShape(min(ROWS, metadata.num_tokens), 1), consumers, has_producer)


def _decode_layout(config: AttentionConfig, metadata: AttentionMetadata) -> BlockLayout:
    tile = config.chosen_tiles.decode
    query_len = min(metadata.decode_query_len, metadata.num_tokens)
    tokens_if_shared = pl.cdiv(query_len, tile.rows // ROWS if can_specialise(config.interpret) else 1)
    heads = largest_divisor(config.group_size, max(1, ROWS // tokens_if_shared // 2 * 2))
    consumers = pl.cdiv(query_len, ROWS // RowShape(1, heads).rows_per_token)
    # Heads of 256 leave no registers for fetching, and no shared memory for a second block.
    has_producer = can_specialise(config.interpret) and (consumers > 1 or config.head_dim > 128)
    return BlockLayout("decode_kernel", tile, RowShape(pl.cdiv(query_len, consumers), heads), consumers, has_producer)


def _decode_grid(config: AttentionConfig, layout: BlockLayout) -> DecodeGrid:
    return DecodeGrid.fit(layout.blocks_per_sm * config.num_sms, config.num_heads // layout.rows.heads)


def _launch(
    config: AttentionConfig,
    layout: BlockLayout,
    grid: Grid,
    batch: KernelInputs,
    buffer: QueryBuffer,  # refs, updated in place
    partial_types: tuple[jax.ShapeDtypeStruct, ...],  # empty: no context is split
) -> tuple[jax.Array, ...]:
    """Returns the partial results."""
    registers = Registers.for_heads(config.head_dim)

    def compute(group: jax.Array, task: Task, keys: Ring, values: Ring, partials: list[Ref], own: list[Ref]) -> None:
        # Addresses in these tiles would be computed once for all tasks, in registers that the loop needs. The barrier
        # stops that, and with one consumer the remainder makes them constants.
        group = lax.rem(lax.optimization_barrier(group), jnp.int32(layout.consumers))
        staging_smem, lse_smem, loaded, queries_smem = (ref.at[group] for ref in own)
        skipped = group * layout.rows.tokens
        num_tokens = jnp.minimum(jnp.maximum(task.num_tokens - skipped, 0), layout.rows.tokens)
        staging = Staging(layout.rows, staging_smem, lse_smem, loaded, num_tokens, task.head_group * layout.rows.heads)
        queries_smem[...] = staging.load(buffer.data, task.first_token + skipped)
        plgpu.commit_smem()

        first_position = task.first_position + skipped
        # Decode waits for memory, so masking every tile costs it nothing, and one loop needs fewer registers.
        results, lse = attend(
            config, queries_smem, first_position, layout.rows.rows_per_token, keys, values, masks_all=bool(partials)
        )

        # Or the boxes' predicates and addresses would be kept from the load, in registers that the loop needs.
        place = num_tokens, task.first_token + skipped, staging.first_head, jnp.int32(task.partial)
        num_tokens, first_token, first_head, partial = lax.optimization_barrier(place)
        staging = dataclasses.replace(staging, num_tokens=num_tokens, first_head=first_head)

        def store_whole() -> None:
            staging.store(buffer.data, buffer.lse, first_token)

        def store_partial() -> None:
            staging.store(partials[0].at[partial], partials[1].at[partial], skipped)

        staging.put(results, lse if partials or buffer.lse is not None else None)
        if partials:
            lax.cond(partial == WHOLE, store_whole, store_partial)
        else:
            store_whole()

    def kernel(batch: KernelInputs, *partials: Ref, rings: tuple[RingBuffers, RingBuffers], own: list[Ref]) -> None:
        group = lax.axis_index("warpgroup")

        def perform(task: Task, fetches: bool, computes: bool) -> None:
            tiles = tile_range(config, task, layout.tile.context)
            kv_head = lax.div(task.head_group * layout.rows.heads, jnp.int32(config.group_size))
            keys = Ring(batch.keys, rings[0], batch, task, tiles, kv_head)
            values = Ring(batch.values, rings[1], batch, task, tiles, kv_head)
            if fetches:
                steps = keys.num_steps
                fetch_steps(keys, values, jnp.minimum(steps, layout.tile.stages) if computes else steps)
            if computes:
                compute(group, task, keys, values, list(partials), own)

        def take_tasks(fetches: bool, computes: bool) -> None:
            perform_role = functools.partial(perform, fetches=fetches, computes=computes)
            for_each_task(config, batch, grid, lax.axis_index("block"), perform_role)
            if computes:
                await_stores()

        # Each role sets its registers before anything else: values that both shared would have to fit the smaller
        # share, and spill.
        def consume() -> None:
            if layout.consumers > 1:
                plgpu.set_max_registers(registers.compute, action="increase")
            for ring in rings:
                open_ring(ring)
            take_tasks(fetches=False, computes=True)

        def produce() -> None:
            if layout.consumers > 1:
                plgpu.set_max_registers(registers.producer, action="decrease")
            take_tasks(fetches=True, computes=False)
            for ring in rings:
                close_ring(ring)

        await_prior_kernel(config.interpret)
        start_next_kernel(config.interpret)  # decode follows prefill, and merge follows decode
        if layout.has_producer:
            lax.cond(group < layout.consumers, consume, produce)
        else:
            take_tasks(fetches=True, computes=True)

    tile = (layout.consumers, ROWS, config.head_dim), config.dtype
    loaded = plgpu.Barrier(num_arrivals=layout.rows.num_boxes, num_barriers=layout.consumers)
    return plgpu.kernel(
        kernel,
        out_type=partial_types,
        grid=(grid.num_blocks,),
        grid_names=("block",),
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
