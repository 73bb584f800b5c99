"""Rotates a step's queries and keys, and stores its keys and values."""

import dataclasses

import jax
import jax.numpy as jnp

from ...metadata import NO_CACHE_SLOT
from ..backend import AttentionPlan
from ..cache import PagedCache
from ..config import AttentionConfig
from ..fp8 import to_cache
from ..rope import rotate


def rotate_queries(config: AttentionConfig, queries: jax.Array, plan: AttentionPlan) -> jax.Array:
    return rotate(config.rope, queries, plan.cos_sin, plan.metadata.prompt_lens[plan.metadata.token_reqs])


def rope_and_write(
    config: AttentionConfig, qkv: jax.Array, cache: PagedCache, plan: AttentionPlan, first_page: jax.Array
) -> tuple[jax.Array, PagedCache]:
    metadata = plan.metadata
    kv_heads = config.num_kv_heads
    # Keys rotate alike. Those of an FP8 cache stay in float32, so that they are rounded once.
    heads = qkv[:, :-kv_heads].astype(jnp.float32 if config.has_fp8_cache else config.dtype)
    rotated = rotate_queries(config, heads, plan)

    cache_slots = metadata.cache_slots[:, None]
    pages = jnp.where(cache_slots == NO_CACHE_SLOT, len(cache.keys), first_page + cache_slots // config.page_size)
    where = pages, jnp.arange(kv_heads)[None], cache_slots % config.page_size
    keys = cache.keys.at[where].set(to_cache(config, rotated[:, -kv_heads:]), mode="drop")
    values = cache.values.at[where].set(to_cache(config, qkv[:, -kv_heads:]), mode="drop")
    return rotated[:, :-kv_heads].astype(config.dtype), dataclasses.replace(cache, keys=keys, values=values)
