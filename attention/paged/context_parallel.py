"""Attention over a context whose tokens are interleaved on n devices: position p lies on device p mod n.

This runs inside `shard_map`, on the ordinary kernels. The queries at p, p + n, p + 2n and so on see one more local key
each, which is plain causal attention. So each request becomes n shorter ones, and the devices' results are merged by
their log-sum-exps. A head's sink joins only that merge, so it counts once.

The config is that of the kernels: the query heads of all n devices, and a local page and window. The metadata is that
of whole sequences, whose pages are n times as long.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax

from ..metadata import NO_CACHE_SLOT, AttentionMetadata, build_metadata
from .backend import AttentionPlan, QueryBuffer, get_kernels
from .cache import PagedCache
from .config import AttentionConfig
from .layer import check_sinks, plan_attention


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ContextParallelPlan:
    metadata: AttentionMetadata
    cos_sin: jax.Array
    local: AttentionPlan  # the plan of the shorter requests
    places: jax.Array  # [tokens] each token's row in `local`; out of range if it sees no local key


def kernel_config(config: AttentionConfig, size: int) -> AttentionConfig:
    """Returns the config that the kernels run with, given that of one device's layer and the number of devices.

    Any `size` tokens in a row have one on each device, so a window must be a multiple of `size`.
    """
    _check_causal(config)
    if (window := config.sliding_window) is not None and window % size:
        raise ValueError(f"decode_context_parallel_size={size} must divide the sliding window, {window}")
    return dataclasses.replace(config, num_heads=config.num_heads * size, sliding_window=window and window // size)


def _check_causal(config: AttentionConfig) -> None:
    if not config.is_causal:
        raise ValueError("decode_context_parallel_size above 1 needs causal attention, and this has is_causal=False")


def plan_context_parallel(config: AttentionConfig, metadata: AttentionMetadata, axis: str) -> ContextParallelPlan:
    _check_causal(config)
    if metadata.encoder_seq_lens is not None:
        raise ValueError("context parallelism takes no encoder_seq_lens")
    size = lax.axis_size(axis)
    rank = lax.axis_index(axis)
    num_tokens = metadata.num_tokens
    parts = size if metadata.mixed else min(size, metadata.decode_query_len)
    query_lens = jnp.diff(metadata.query_starts)[:, None]
    part = jnp.arange(parts, dtype=jnp.int32)[None]
    num_seen = (metadata.seq_lens[:, None] - query_lens + part - rank) // size + 1  # [reqs, parts] by its first query
    num_blind = (num_seen == 0).astype(jnp.int32)
    num_computed = jnp.maximum(num_seen - 1, 0)
    local = build_metadata(
        query_lens=jnp.maximum((query_lens - part + size - 1) // size - num_blind, 0).ravel(),
        num_computed=num_computed.ravel(),
        prompt_lens=jnp.where(metadata.is_prefilling[:, None], num_computed + 1, 0).ravel(),  # only to route it
        page_table=metadata.page_table,
        table_rows=jnp.repeat(metadata.table_rows, parts),
        num_tokens=num_tokens,
        page_size=config.page_size,
        decode_query_len=-(-metadata.decode_query_len // size),
        mixed=metadata.mixed,
    )
    within = jnp.arange(num_tokens, dtype=jnp.int32) - metadata.query_starts[metadata.token_reqs]
    owner = metadata.token_reqs * parts + within % size
    index = within // size - num_blind.ravel().at[owner].get(mode="clip")
    places = local.query_starts.at[owner].get(mode="clip") + index
    places = jnp.where((metadata.cache_slots != NO_CACHE_SLOT) & (index >= 0), places, num_tokens)
    return ContextParallelPlan(metadata, config.rope.cos_sin(metadata.positions), plan_attention(config, local), places)


@functools.partial(jax.jit, static_argnames=("config", "axis", "write_cache"))
def context_parallel_attention(
    config: AttentionConfig,
    qkv: jax.Array,
    cache: PagedCache,
    plan: ContextParallelPlan,
    layer: jax.Array,
    axis: str,
    *,
    sinks: jax.Array | None = None,  # [this device's heads]
    write_cache: bool = True,
) -> tuple[jax.Array, PagedCache]:
    """Runs `paged_attention` for this device's query heads. All devices on the axis have the same keys and values."""
    kernels = get_kernels(config)
    first_page = cache.first_page(layer)
    metadata = plan.metadata
    size = lax.axis_size(axis)
    num_tokens = metadata.num_tokens
    own = dataclasses.replace(config, num_heads=config.num_heads // size)
    check_sinks(own, sinks)
    is_own = (metadata.cache_slots != NO_CACHE_SLOT) & (metadata.cache_slots % size == lax.axis_index(axis))
    cache_slots = jnp.where(is_own, metadata.cache_slots // size, NO_CACHE_SLOT)
    writing = AttentionPlan(own, dataclasses.replace(metadata, cache_slots=cache_slots), plan.cos_sin, None)
    if write_cache:
        queries, cache = kernels.rope_and_write(own, qkv[:num_tokens], cache, writing, first_page)
    else:
        queries = kernels.rotate_queries(own, qkv[:num_tokens], writing)

    queries = lax.all_gather(queries, axis, axis=1, tiled=True)
    placed = jnp.zeros_like(queries).at[plan.places].set(queries, mode="drop")
    buffer = QueryBuffer(placed, lse=jnp.zeros(queries.shape[:2], jnp.float32))
    table_rows = jnp.repeat(metadata.table_rows, plan.local.metadata.num_reqs // metadata.num_reqs)
    local = dataclasses.replace(plan.local, metadata=dataclasses.replace(plan.local.metadata, table_rows=table_rows))
    if metadata.mixed:
        buffer = kernels.prefill(config, buffer, cache, local, first_page)
    if metadata.decode_query_len:
        buffer = kernels.decode(config, buffer, cache, local, first_page)
    values, lse = buffer
    assert lse is not None
    values = values.at[plan.places].get(mode="fill", fill_value=0).astype(jnp.float32)
    lse = lse.at[plan.places].get(mode="fill", fill_value=jnp.finfo(jnp.float32).min)

    # One exchange brings each device every part of its own heads.
    partials = jnp.concatenate([values, lse[..., None]], axis=-1)
    partials = rearrange(partials, "token (device head) width -> token device head width", device=size)
    values, lse = jnp.split(lax.all_to_all(partials, axis, 1, 1), [config.head_dim], axis=-1)
    if sinks is not None:  # one more part, which has no values
        sink_lse = jnp.broadcast_to(sinks.astype(jnp.float32)[None, None, :, None], lse[:, :1].shape)
        lse = jnp.concatenate([lse, sink_lse], axis=1)
    merged = (values * jax.nn.softmax(lse, axis=1)[:, :size]).sum(axis=1).astype(qkv.dtype)
    return jnp.pad(merged, ((0, len(qkv) - num_tokens), (0, 0), (0, 0))), cache
