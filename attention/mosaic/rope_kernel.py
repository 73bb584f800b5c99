"""Rotates queries and keys by the factors that `prompt_lens` selects, and writes keys and values into the pages.

One block takes one token, with its heads as the rows of a tile, so every copy is a whole TMA box wherever the
token's slot is.

Barriers: the three loads arrive on `loaded`, which is awaited before any read. `commit_smem` orders the rotation
before the three stores, and the block waits for those before it gives up its shared memory.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..backend import Plan
from ..blocks import Ref
from ..cache import PagedCache
from ..config import AttentionConfig
from ..metadata import NO_SLOT
from .compat import interpreter, store_untiled
from .layouts import PER_COLUMN, ROWS, across_rows, load_untiled, round_up, untiled


def rope_and_write(
    config: AttentionConfig, qkv: jax.Array, cache: PagedCache, plan: Plan, first_page: jax.Array
) -> tuple[jax.Array, PagedCache]:
    heads, kv_heads, head_dim, pairs = config.num_heads, config.num_kv_heads, config.head_dim, config.rope.num_pairs
    first_key_row = round_up(heads, 2)
    rotated_rows = round_up(first_key_row + kv_heads, ROWS)  # the surplus rows are computed and never stored
    width = math.gcd(pairs, 32)  # JAX 0.11.2 slices shared memory only in widths that divide a row
    keys_ref, values_ref, metadata = jax.new_ref(cache.keys), jax.new_ref(cache.values), plan.metadata

    def rope_and_write_kernel(
        qkv_ref: Ref,
        turns_ref: Ref,
        token_reqs_ref: Ref,
        prompt_lens_ref: Ref,
        slots_ref: Ref,
        first_page_ref: Ref,
        queries_ref: Ref,
        qk_smem: Ref,
        v_smem: Ref,
        loaded: Ref,
    ) -> None:
        token = lax.axis_index("token")
        q_smem, k_smem = qk_smem.at[pl.ds(0, heads)], qk_smem.at[pl.ds(first_key_row, kv_heads)]
        for first_head, smem in ((0, q_smem), (heads, k_smem), (heads + kv_heads, v_smem)):
            plgpu.copy_gmem_to_smem(qkv_ref.at[token, pl.ds(first_head, smem.shape[0])], smem, loaded)
        is_long = prompt_lens_ref[token_reqs_ref[token]] > config.rope.longest_short_prompt
        turns, slot = turns_ref.at[is_long.astype(jnp.int32), token], slots_ref[token]

        plgpu.barrier_wait(loaded)
        for column in range(0, pairs, width):
            cos, sin = (
                across_rows(load_untiled(turns.at[which, pl.ds(column, width)], PER_COLUMN), (rotated_rows, width))
                for which in range(2)
            )
            halves = qk_smem.at[:, pl.ds(column, width)], qk_smem.at[:, pl.ds(pairs + column, width)]
            first, second = (load_untiled(ref).astype(jnp.float32) for ref in halves)
            store_untiled(halves[0], (first * cos - second * sin).astype(qkv.dtype))
            store_untiled(halves[1], (second * cos + first * sin).astype(qkv.dtype))
        plgpu.commit_smem()

        plgpu.copy_smem_to_gmem(q_smem, queries_ref.at[token])

        @pl.when(slot != NO_SLOT)
        def write_cache() -> None:
            page, offset = first_page_ref[0] + slot // config.page_size, slot % config.page_size
            plgpu.copy_smem_to_gmem(k_smem, keys_ref.at[page, :, offset])
            plgpu.copy_smem_to_gmem(v_smem, values_ref.at[page, :, offset])

        plgpu.wait_smem_to_gmem(0)

    queries = plgpu.kernel(
        rope_and_write_kernel,
        out_type=jax.ShapeDtypeStruct((len(qkv), heads, head_dim), qkv.dtype),
        grid=(len(qkv),),
        grid_names=("token",),
        scratch_types=[
            untiled((rotated_rows, head_dim), qkv.dtype),
            untiled((kv_heads, head_dim), qkv.dtype),
            plgpu.Barrier(num_arrivals=3),
        ],
        interpret=interpreter(config.interpret),
    )(qkv, plan.turns, metadata.token_reqs, metadata.prompt_lens, metadata.cache_slots, first_page[None])
    return queries, dataclasses.replace(cache, keys=jax.freeze(keys_ref), values=jax.freeze(values_ref))
