"""Causal attention that holds the scores of one block of queries at a time, forward and backward."""

import functools

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax

from ...attention import AttentionConfig

BLOCK_LEN = 256
# Each span of blocks is a loop of its own, over the keys up to its end. Four compute 5/8 of all scores, and need 1/2.
_NUM_SPANS = 4


def blockwise_attention(
    config: AttentionConfig,
    queries: jax.Array,  # [rows, length, heads, head_dim]
    keys: jax.Array,  # [rows, length, kv_heads, head_dim]
    values: jax.Array,  # [rows, length, kv_heads, head_dim]
    positions: jax.Array,  # [rows, length] in each token's own sequence, which is all that it sees
    sinks: jax.Array | None,  # [heads]
) -> jax.Array:
    """Returns [rows, length, heads, head_dim], in plain JAX that can be sharded, and differentiated in either mode."""
    length = queries.shape[1]
    block_len = min(BLOCK_LEN, length)
    num_blocks = -(-length // block_len)
    window = min(config.sliding_window or length, length)
    # How many earlier tokens each one sees.
    reach = jnp.minimum(positions, window - 1)

    def padded(array: jax.Array) -> jax.Array:
        return jnp.pad(array, [(0, 0), (0, -length % block_len)] + [(0, 0)] * (array.ndim - 2))

    # The engine's scores and sums are float32 too. This also sums the blocks' gradients in float32.
    keys, values = (padded(array.astype(jnp.float32)) for array in (keys, values))
    blocks = [
        rearrange(padded(array), "row (block t) ... -> block row t ...", t=block_len) for array in (queries, reach)
    ]

    def attend(num_keys: int, block: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        first_query, own_queries, own_reach = block
        first_key = jnp.maximum(first_query + block_len - num_keys, 0)
        own_keys, own_values = (lax.dynamic_slice_in_dim(array, first_key, num_keys, 1) for array in (keys, values))
        distances = (first_query + jnp.arange(block_len))[:, None] - (first_key + jnp.arange(num_keys))[None, :]
        is_seen = (distances[None] >= 0) & (distances[None] <= own_reach[:, :, None])
        return _attend(config, own_queries, own_keys, own_values, is_seen, sinks)

    span_len = num_blocks if window < length // 2 else -(-num_blocks // _NUM_SPANS)
    outputs = []
    for start in range(0, num_blocks, span_len):
        end = min(start + span_len, num_blocks)
        attend_block = jax.checkpoint(functools.partial(attend, min(end * block_len, window - 1 + block_len)))
        outputs.append(lax.map(attend_block, (jnp.arange(start, end) * block_len, *(one[start:end] for one in blocks))))
    return rearrange(jnp.concatenate(outputs), "block row t ... -> row (block t) ...")[:, :length]


def _attend(
    config: AttentionConfig,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    is_seen: jax.Array,  # [rows, queries, keys]
    sinks: jax.Array | None,
) -> jax.Array:
    einsum = functools.partial(jnp.einsum, precision="highest" if queries.dtype == jnp.float32 else "default")
    grouped = rearrange(queries, "row t (head group) dim -> row t head group dim", group=config.group_size)
    scores = einsum("rthgd,rshd->rhgts", grouped.astype(jnp.float32), keys) * config.score_scale
    if config.score_cap is not None:
        scores = config.score_cap * jnp.tanh(scores / config.score_cap)
    scores = jnp.where(is_seen[:, None, None], scores, -jnp.inf)
    normaliser = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    if sinks is not None:
        normaliser = jnp.logaddexp(normaliser, sinks.astype(jnp.float32).reshape(1, *scores.shape[1:3], 1, 1))
    attended = einsum("rhgts,rshd->rthgd", jnp.exp(scores - normaliser), values)
    return rearrange(attended, "row t head group dim -> row t (head group) dim").astype(queries.dtype)
