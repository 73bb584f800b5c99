"""Rotates queries and keys by the factors that `prompt_lens` selects, and writes keys and values into the pages.

One block takes one token, with its heads as the rows of a tile, so every copy is a whole TMA box wherever the
token's slot is.

Barriers: both loads arrive on `loaded`, which is awaited before any read. `commit_smem` orders the rotation before
the three stores, and the block waits for those before it gives up its shared memory.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..cache import PagedCache
from ..metadata import NO_SLOT, AttentionMetadata
from ..rope import Rope
from .compat import Ref, interpreter, store_untiled
from .tiles import PER_COLUMN, ROWS, across_rows, load_untiled, round_up, untiled


def rope_and_write(
    qkv: jax.Array, cache: PagedCache, metadata: AttentionMetadata, layer: jax.Array, rope: Rope, interpret: bool
) -> tuple[jax.Array, PagedCache]:
    num_tokens, all_heads, head_dim = qkv.shape
    kv_heads, page_size, half = cache.num_kv_heads, cache.page_size, len(rope.frequencies)
    heads = all_heads - 2 * kv_heads
    rotated_rows = round_up(heads + kv_heads, ROWS)  # the surplus rows are computed and never stored
    width = math.gcd(half, head_dim)  # JAX 0.11.2 slices shared memory only in widths that divide a row
    keys_ref, values_ref = jax.new_ref(cache.keys), jax.new_ref(cache.values)

    def rope_and_write_kernel(
        qkv_ref: Ref,
        frequencies_ref: Ref,
        token_reqs_ref: Ref,
        prompt_lens_ref: Ref,
        positions_ref: Ref,
        slots_ref: Ref,
        first_page_ref: Ref,
        queries_ref: Ref,
        qk_smem: Ref,
        v_smem: Ref,
        loaded: Ref,
    ) -> None:
        token = lax.axis_index("token")
        qk_rows = pl.ds(0, heads + kv_heads)
        plgpu.copy_gmem_to_smem(qkv_ref.at[token, qk_rows], qk_smem.at[qk_rows], loaded)
        plgpu.copy_gmem_to_smem(qkv_ref.at[token, pl.ds(heads + kv_heads, kv_heads)], v_smem, loaded)

        is_long = prompt_lens_ref[token_reqs_ref[token]] > rope.longest_short_prompt
        position = positions_ref[token].astype(jnp.float32)
        plgpu.barrier_wait(loaded)
        for column in range(0, half, width):
            chosen = frequencies_ref.at[is_long.astype(jnp.int32), pl.ds(column, width)]
            angles = plgpu.load(chosen, layout=PER_COLUMN, optimized=False) * position
            cos, sin = (across_rows(turn(angles) * rope.scale, (rotated_rows, width)) for turn in (jnp.cos, jnp.sin))
            halves = qk_smem.at[:, pl.ds(column, width)], qk_smem.at[:, pl.ds(half + column, width)]
            first, second = (load_untiled(ref).astype(jnp.float32) for ref in halves)
            store_untiled(halves[0], (first * cos - second * sin).astype(qkv.dtype))
            store_untiled(halves[1], (second * cos + first * sin).astype(qkv.dtype))
        plgpu.commit_smem()

        plgpu.copy_smem_to_gmem(qk_smem.at[pl.ds(0, heads)], queries_ref.at[token])
        slot = slots_ref[token]

        @pl.when(slot != NO_SLOT)
        def write_cache() -> None:
            page, offset = first_page_ref[0] + slot // page_size, slot % page_size
            plgpu.copy_smem_to_gmem(qk_smem.at[pl.ds(heads, kv_heads)], keys_ref.at[page, :, offset])
            plgpu.copy_smem_to_gmem(v_smem, values_ref.at[page, :, offset])

        plgpu.wait_smem_to_gmem(0)

    queries = plgpu.kernel(
        rope_and_write_kernel,
        out_type=jax.ShapeDtypeStruct((num_tokens, heads, head_dim), qkv.dtype),
        grid=(num_tokens,),
        grid_names=("token",),
        scratch_types=[
            untiled((rotated_rows, head_dim), qkv.dtype),
            untiled((kv_heads, head_dim), qkv.dtype),
            plgpu.Barrier(num_arrivals=2),
        ],
        interpret=interpreter(interpret),
    )(
        qkv,
        jnp.asarray(rope.table()),
        metadata.token_reqs,
        metadata.prompt_lens,
        metadata.positions,
        metadata.cache_slots,
        cache.first_page(layer)[None],
    )
    return queries, dataclasses.replace(cache, keys=jax.freeze(keys_ref), values=jax.freeze(values_ref))
