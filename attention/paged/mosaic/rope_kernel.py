"""Rotates queries and keys by the factors that `prompt_lens` selects, and writes keys and values into the pages.

One block takes one token, with its heads as the rows of a tile, so every copy is a whole TMA box wherever the
token's cache slot is. A tile of wide heads would not fit the registers. Each of those is long enough to be spread over
the threads, so it goes from global memory to registers and back.

Barriers: the tile's loads, one for each of queries, keys and values that `qkv` holds, arrive on `loaded`, which is
awaited before any read. `commit_smem` orders the rotation before the stores, and the block waits for those before it
gives up its shared memory. Wide heads need no barrier.
"""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...kernels.mosaic import (
    MAX_COLUMNS,
    PER_COLUMN,
    ROWS,
    across_rows,
    await_prior_kernel,
    indices,
    interpreter,
    load_any,
    row_addressable,
    store_any,
    strided,
)
from ...kernels.pallas import Ref, round_up
from ...metadata import NO_CACHE_SLOT
from .. import fp8
from ..backend import AttentionPlan
from ..cache import PagedCache
from ..config import AttentionConfig

_WIDE_HEADS_AT_ONCE = 16  # their loads all come before their stores, so that the latencies overlap


class Inputs(NamedTuple):
    """The kernel's inputs: arrays outside it, and refs to global memory inside."""

    qkv: Ref
    cos_sin: Ref
    token_reqs: Ref
    prompt_lens: Ref
    cache_slots: Ref
    first_page: Ref | None  # None if nothing is written

    def cos_sin_of(self, config: AttentionConfig, token: jax.Array) -> Ref:
        """Returns the token's [2, pairs] cos and sin."""
        is_long = self.prompt_lens[self.token_reqs[token]] > config.rope.longest_short_prompt
        return self.cos_sin.at[is_long.astype(jnp.int32), token]

    def slot_in(self, pool: Ref, cache_slot: jax.Array) -> Ref:
        """Returns the [kv_heads, head_dim] of a cache slot."""
        assert self.first_page is not None
        page_size = pool.shape[2]
        return pool.at[self.first_page[0] + cache_slot // page_size, :, cache_slot % page_size]


class TileBuffers(NamedTuple):
    rotated: Ref  # [a multiple of ROWS, head_dim] queries, then keys; the surplus rows are computed and never stored
    values: Ref | None  # [kv_heads, head_dim]; None for an FP8 cache, whose values follow the keys in `rotated`
    codes: Ref | None  # the shape of `rotated`, in uint8; None unless an FP8 cache is written
    loaded: Ref


def rope_and_write(
    config: AttentionConfig, qkv: jax.Array, cache: PagedCache, plan: AttentionPlan, first_page: jax.Array
) -> tuple[jax.Array, PagedCache]:
    keys = jax.new_ref(cache.keys)
    values = jax.new_ref(cache.values)
    queries = _launch(config, qkv, plan, (keys, values), first_page[None])
    return queries, dataclasses.replace(cache, keys=jax.freeze(keys), values=jax.freeze(values))


def rotate_queries(config: AttentionConfig, queries: jax.Array, plan: AttentionPlan) -> jax.Array:
    return _launch(config, queries, plan, (), None)


def _launch(
    config: AttentionConfig,
    qkv: jax.Array,
    plan: AttentionPlan,
    pools: tuple[Ref, ...],  # keys and values, updated in place; empty: `qkv` holds only queries
    first_page: jax.Array | None,
) -> jax.Array:
    """Launches the kernel, and returns the rotated queries."""

    def rope_and_write_kernel(inputs: Inputs, queries: Ref, buffers: TileBuffers | None = None) -> None:
        await_prior_kernel(config.interpret)
        if buffers is None:
            _move_wide_heads(config, inputs, lax.axis_index("token"), queries, pools)
        else:
            _move_tile(config, inputs, lax.axis_index("token"), queries, pools, buffers)

    encodes = config.has_fp8_cache and bool(pools)
    key_rows, value_rows = _kv_rows(config)
    last_rows = value_rows if encodes else key_rows
    shape = round_up(last_rows.stop if pools else config.num_heads, ROWS), config.head_dim
    buffers = TileBuffers(
        rotated=row_addressable(shape, qkv.dtype),
        values=None if encodes else row_addressable((config.num_kv_heads, config.head_dim), qkv.dtype),
        codes=row_addressable(shape, jnp.uint8) if encodes else None,
        loaded=plgpu.Barrier(num_arrivals=1 + len(pools)),
    )
    metadata = plan.metadata
    return plgpu.kernel(
        rope_and_write_kernel,
        out_type=jax.ShapeDtypeStruct((len(qkv), config.num_heads, config.head_dim), qkv.dtype),
        grid=(len(qkv),),
        grid_names=("token",),
        scratch_types=[] if config.head_dim > MAX_COLUMNS else [buffers],
        interpret=interpreter(config.interpret),
    )(Inputs(qkv, plan.cos_sin, metadata.token_reqs, metadata.prompt_lens, metadata.cache_slots, first_page))


def _kv_rows(config: AttentionConfig) -> tuple[slice, slice]:
    """Returns the tile's rows for the keys, and those for the values of an FP8 cache."""
    multiple = 8 if config.has_fp8_cache else 2  # see `row_addressable`
    first_key = round_up(config.num_heads, multiple)
    first_value = round_up(first_key + config.num_kv_heads, multiple)
    return slice(first_key, first_key + config.num_kv_heads), slice(first_value, first_value + config.num_kv_heads)


def _move_tile(
    config: AttentionConfig,
    inputs: Inputs,
    token: jax.Array,
    queries: Ref,
    pools: tuple[Ref, ...],
    buffers: TileBuffers,
) -> None:
    pairs = config.rope.num_pairs
    q_smem = buffers.rotated.at[pl.ds(0, config.num_heads)]
    key_rows, value_rows = _kv_rows(config)
    kv_smem = []
    if pools:
        values = buffers.rotated.at[value_rows] if buffers.values is None else buffers.values
        kv_smem = [buffers.rotated.at[key_rows], values]
    first_head = 0
    for smem in (q_smem, *kv_smem):
        plgpu.copy_gmem_to_smem(inputs.qkv.at[token, pl.ds(first_head, smem.shape[0])], smem, buffers.loaded)
        first_head += smem.shape[0]
    cos_sin = inputs.cos_sin_of(config, token)
    cache_slot = inputs.cache_slots[token]

    plgpu.barrier_wait(buffers.loaded)
    for row in range(0, buffers.rotated.shape[0], ROWS):
        piece = buffers.rotated.at[pl.ds(row, ROWS)]
        if pairs:
            cos, sin = (across_rows(load_any(cos_sin.at[which], PER_COLUMN), (ROWS, pairs)) for which in range(2))
            rows = load_any(piece).astype(jnp.float32)  # whole: see `row_addressable`
            rest = [rows[:, 2 * pairs :]] if 2 * pairs < config.head_dim else []
            rotated = jnp.concatenate(
                [*_rotate_pairs(rows[:, :pairs], rows[:, pairs : 2 * pairs], cos, sin), *rest], axis=1
            )
            store_any(piece, rotated.astype(config.dtype))
        if buffers.codes is not None and row + ROWS > key_rows.start:
            if pairs:
                rows = jnp.where(indices(rows.shape, 0) + row < value_rows.start, rotated, rows)
            else:
                rows = load_any(piece).astype(jnp.float32)
            store_any(buffers.codes.at[pl.ds(row, ROWS)], _encode(config, rows))
    plgpu.commit_smem()

    def write_cache() -> None:
        sources = kv_smem if buffers.codes is None else [buffers.codes.at[key_rows], buffers.codes.at[value_rows]]
        for smem, pool in zip(sources, pools, strict=True):
            plgpu.copy_smem_to_gmem(smem, inputs.slot_in(pool, cache_slot))

    plgpu.copy_smem_to_gmem(q_smem, queries.at[token])
    if pools:
        pl.when(cache_slot != NO_CACHE_SLOT)(write_cache)
    plgpu.wait_smem_to_gmem(0)


def _move_wide_heads(
    config: AttentionConfig, inputs: Inputs, token: jax.Array, queries: Ref, pools: tuple[Ref, ...]
) -> None:
    pairs = config.rope.num_pairs
    width = pairs or MAX_COLUMNS  # of a run of columns; the first two runs of a head are rotated
    columns = [pl.ds(start, width) for start in range(0, config.head_dim, width)]
    cos_sin = [load_any(inputs.cos_sin_of(config, token).at[which], strided(width)) for which in range(2) if pairs]
    cache_slot = inputs.cache_slots[token]

    def move(first_head: int, target: Ref, rotates: bool) -> None:
        """Copies the token's heads from `first_head` on to [heads, head_dim] `target`."""
        for heads in itertools.batched(range(target.shape[0]), _WIDE_HEADS_AT_ONCE):
            sources = [inputs.qkv.at[token, first_head + head] for head in heads]
            loaded = [[load_any(source.at[run], strided(width)) for run in columns] for source in sources]
            for head, runs in zip(heads, loaded, strict=True):
                if rotates and pairs:
                    runs[:2] = _rotate_pairs(runs[0].astype(jnp.float32), runs[1].astype(jnp.float32), *cos_sin)
                for run, value in zip(columns, runs, strict=True):
                    is_code = target.dtype == jnp.uint8
                    target[head, run] = _encode(config, value) if is_code else value.astype(config.dtype)

    def write_cache() -> None:
        keys, values = (inputs.slot_in(pool, cache_slot) for pool in pools)
        move(config.num_heads, keys, rotates=True)
        move(config.num_heads + config.num_kv_heads, values, rotates=False)

    move(0, queries.at[token], rotates=True)
    if pools:
        pl.when(cache_slot != NO_CACHE_SLOT)(write_cache)


def _encode(config: AttentionConfig, values: jax.Array) -> jax.Array:
    """Returns the codes of an FP8 cache. The GPU's conversion saturates, and the interpreter's doesn't."""
    if config.interpret:
        return fp8.encode(values)
    return lax.bitcast_convert_type(values.astype(jnp.float32).astype(jnp.float8_e4m3fn), jnp.uint8)


def _rotate_pairs(first: jax.Array, second: jax.Array, cos: jax.Array, sin: jax.Array) -> tuple[jax.Array, jax.Array]:
    return first * cos - second * sin, second * cos + first * sin
