"""Rotates a step's queries and keys, and stores its keys and values."""

import dataclasses

import jax
import jax.numpy as jnp

from ...metadata import NO_CACHE_SLOT
from ..backend import AttentionPlan
from ..cache import PagedCache
from ..config import AttentionConfig
from ..rope import rotate


def rotate_queries(config: AttentionConfig, queries: jax.Array, plan: AttentionPlan) -> jax.Array:
    return rotate(config.rope, queries, plan.cos_sin, plan.metadata.prompt_lens[plan.metadata.token_reqs])


def rope_and_write(
    config: AttentionConfig, qkv: jax.Array, cache: PagedCache, plan: AttentionPlan, first_page: jax.Array
) -> tuple[jax.Array, PagedCache]:
    metadata = plan.metadata
    kv_heads = config.num_kv_heads
    rotated = rotate_queries(config, qkv[:, :-kv_heads], plan)  # keys rotate alike

    cache_slots = metadata.cache_slots[:, None]
    pages = jnp.where(cache_slots == NO_CACHE_SLOT, len(cache.keys), first_page + cache_slots // config.page_size)
    where = pages, jnp.arange(kv_heads)[None], cache_slots % config.page_size
    keys = cache.keys.at[where].set(rotated[:, -kv_heads:], mode="drop")
    values = cache.values.at[where].set(qkv[:, -kv_heads:], mode="drop")
    return rotated[:, :-kv_heads], dataclasses.replace(cache, keys=keys, values=values)
