"""Rotates queries and keys by the factors that `prompt_lens` selects, and writes keys and values into the pages."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from ...kernels.pallas import Ref
from ...kernels.triton import lanes, launch
from ...metadata import NO_CACHE_SLOT
from ..backend import AttentionPlan
from ..cache import PagedCache
from ..config import AttentionConfig
from ..fp8 import to_cache

_HEADS_AT_ONCE = 16


def rope_and_write(
    config: AttentionConfig, qkv: jax.Array, cache: PagedCache, plan: AttentionPlan, first_page: jax.Array
) -> tuple[jax.Array, PagedCache]:
    (keys, values), queries = _rotate(config, qkv, plan, (cache.keys, cache.values), first_page[None])
    return queries, dataclasses.replace(cache, keys=keys, values=values)


def rotate_queries(config: AttentionConfig, queries: jax.Array, plan: AttentionPlan) -> jax.Array:
    return _rotate(config, queries, plan, (), None)[1]


def _rotate(
    config: AttentionConfig,
    qkv: jax.Array,
    plan: AttentionPlan,
    pools: tuple[jax.Array, ...],  # keys and values; empty: `qkv` holds only queries
    first_page: jax.Array | None,  # [1]; None without pools
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Launches the kernel. Returns the pools and the rotated queries."""
    heads = config.num_heads
    kv_heads = config.num_kv_heads
    head_dim = config.head_dim

    def rope_and_write_kernel(pools: tuple[Ref, ...], inputs: tuple[Ref, ...], queries_ref: Ref) -> None:
        qkv_ref, cos_sin_ref, token_reqs_ref, prompt_lens_ref, cache_slots_ref, first_page_ref = inputs
        token = pl.program_id(0)
        is_long = prompt_lens_ref[token_reqs_ref[token]] > config.rope.longest_short_prompt

        def load_factor(which: int) -> jax.Array:
            pair = lanes(config.rope.num_pairs)[None]
            return plt.load(
                cos_sin_ref.at[is_long.astype(jnp.int32), token, which, pair], mask=pair < config.rope.num_pairs
            )

        def move(
            first_head: int, count: int, pairs: int, target: Ref, before: tuple[Ref, ...], after: tuple[Ref, ...]
        ) -> None:
            """Copies heads of the token to `target[*before, head, *after]`, rotating `pairs` pairs on the way."""
            for done in range(0, count, _HEADS_AT_ONCE):
                head = done + lanes(min(count - done, _HEADS_AT_ONCE))[:, None]

                def load(start: int, width: int, head: jax.Array = head) -> jax.Array:
                    column = lanes(width)[None]
                    source = qkv_ref.at[token, first_head + head, start + column]
                    return plt.load(source, mask=(head < count) & (column < width)).astype(jnp.float32)

                def store(start: int, width: int, value: jax.Array, head: jax.Array = head) -> None:
                    column = lanes(width)[None]
                    where = target.at[*before, head, *after, start + column]
                    stored = value.astype(config.dtype) if target is queries_ref else to_cache(config, value)
                    plt.store(where, stored, mask=(head < count) & (column < width))

                if pairs:
                    first = load(0, pairs)
                    second = load(pairs, pairs)
                    cos = load_factor(0)
                    sin = load_factor(1)
                    store(0, pairs, first * cos - second * sin)
                    store(pairs, pairs, second * cos + first * sin)
                if rest := head_dim - 2 * pairs:
                    store(2 * pairs, rest, load(2 * pairs, rest))

        move(0, heads, config.rope.num_pairs, queries_ref, (token,), ())
        if not pools:
            return
        cache_slot = cache_slots_ref[token]

        @pl.when(cache_slot != NO_CACHE_SLOT)
        def write_cache() -> None:
            page = first_page_ref[0] + cache_slot // config.page_size
            offset = cache_slot % config.page_size
            move(heads, kv_heads, config.rope.num_pairs, pools[0], (page,), (offset,))
            move(heads + kv_heads, kv_heads, 0, pools[1], (page,), (offset,))

    metadata = plan.metadata
    inputs = qkv, plan.cos_sin, metadata.token_reqs, metadata.prompt_lens, metadata.cache_slots, first_page
    shape = jax.ShapeDtypeStruct((len(qkv), heads, head_dim), qkv.dtype)
    # With 4, partly rotated heads spill: those of 256 on a B200, and those of an FP8 cache on an H100.
    warps = 8 if head_dim > 128 or config.has_fp8_cache else 4
    return launch(rope_and_write_kernel, (len(qkv),), pools, inputs, shape, interpret=config.interpret, warps=warps)
