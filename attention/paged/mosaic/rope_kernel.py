"""Rotates queries and keys by the factors that `prompt_lens` selects, and writes keys and values into the pages.

One block takes one token, with its heads as the rows of a tile, so every copy is a whole TMA box wherever the
token's cache slot is.

Barriers: the three loads arrive on `loaded`, which is awaited before any read. `commit_smem` orders the rotation
before the three stores, and the block waits for those before it gives up its shared memory.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...metadata import NO_CACHE_SLOT
from ..backend import AttentionPlan
from ..cache import PagedCache
from ..config import AttentionConfig
from ..tasks import Ref
from .compat import await_prior_kernel, interpreter, store_any
from .layouts import PER_COLUMN, ROWS, across_rows, load_any, round_up, row_addressable


def rope_and_write(
    config: AttentionConfig, qkv: jax.Array, cache: PagedCache, plan: AttentionPlan, first_page: jax.Array
) -> tuple[jax.Array, PagedCache]:
    heads = config.num_heads
    kv_heads = config.num_kv_heads
    head_dim = config.head_dim
    pairs = config.rope.num_pairs
    first_key_row = round_up(heads, 2)
    rotated_rows = round_up(first_key_row + kv_heads, ROWS)  # the surplus rows are computed and never stored
    keys_ref = jax.new_ref(cache.keys)
    values_ref = jax.new_ref(cache.values)
    metadata = plan.metadata

    def rope_and_write_kernel(
        qkv_ref: Ref,
        cos_sin_ref: Ref,
        token_reqs_ref: Ref,
        prompt_lens_ref: Ref,
        cache_slots_ref: Ref,
        first_page_ref: Ref,
        queries_ref: Ref,
        qk_smem: Ref,
        v_smem: Ref,
        loaded: Ref,
    ) -> None:
        await_prior_kernel(config.interpret)
        token = lax.axis_index("token")
        q_smem = qk_smem.at[pl.ds(0, heads)]
        k_smem = qk_smem.at[pl.ds(first_key_row, kv_heads)]
        for first_head, smem in ((0, q_smem), (heads, k_smem), (heads + kv_heads, v_smem)):
            plgpu.copy_gmem_to_smem(qkv_ref.at[token, pl.ds(first_head, smem.shape[0])], smem, loaded)
        is_long = prompt_lens_ref[token_reqs_ref[token]] > config.rope.longest_short_prompt
        cos_sin = cos_sin_ref.at[is_long.astype(jnp.int32), token]
        cache_slot = cache_slots_ref[token]

        plgpu.barrier_wait(loaded)
        for row in range(0, rotated_rows if pairs else 0, ROWS):
            cos, sin = (across_rows(load_any(cos_sin.at[which], PER_COLUMN), (ROWS, pairs)) for which in range(2))
            piece = qk_smem.at[pl.ds(row, ROWS)]
            rows = load_any(piece).astype(jnp.float32)  # whole: see `row_addressable`
            first = rows[:, :pairs]
            second = rows[:, pairs : 2 * pairs]
            rest = [rows[:, 2 * pairs :]] if 2 * pairs < head_dim else []
            rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=1)
            store_any(piece, rotated.astype(qkv.dtype))
        plgpu.commit_smem()

        plgpu.copy_smem_to_gmem(q_smem, queries_ref.at[token])

        @pl.when(cache_slot != NO_CACHE_SLOT)
        def write_cache() -> None:
            page = first_page_ref[0] + cache_slot // config.page_size
            offset = cache_slot % config.page_size
            plgpu.copy_smem_to_gmem(k_smem, keys_ref.at[page, :, offset])
            plgpu.copy_smem_to_gmem(v_smem, values_ref.at[page, :, offset])

        plgpu.wait_smem_to_gmem(0)

    queries = plgpu.kernel(
        rope_and_write_kernel,
        out_type=jax.ShapeDtypeStruct((len(qkv), heads, head_dim), qkv.dtype),
        grid=(len(qkv),),
        grid_names=("token",),
        scratch_types=[
            row_addressable((rotated_rows, head_dim), qkv.dtype),
            row_addressable((kv_heads, head_dim), qkv.dtype),
            plgpu.Barrier(num_arrivals=3),
        ],
        interpret=interpreter(config.interpret),
    )(qkv, plan.cos_sin, metadata.token_reqs, metadata.prompt_lens, metadata.cache_slots, first_page[None])
    return queries, dataclasses.replace(cache, keys=jax.freeze(keys_ref), values=jax.freeze(values_ref))
