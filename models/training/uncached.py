"""Runs a model on whole sequences, with no cache, in plain JAX that can be differentiated."""

import jax
import jax.numpy as jnp
from einops import rearrange

from ...attention import AttentionConfig, build_metadata
from ...attention.paged.rope import rotate
from ..cache_spec import PagedCacheSpec, RecurrentCacheSpec, SharedCacheSpec
from ..config import ModelConfig
from ..context import Context, RecurrentBatch, StateUpdate


class UncachedContext(Context):
    """Rows are padded on the right, so causality alone keeps padding from real tokens."""

    def __init__(self, config: ModelConfig, lengths: jax.Array, padded_len: int) -> None:
        positions = jnp.tile(jnp.arange(padded_len, dtype=jnp.int32), len(lengths))
        super().__init__(config, positions, _shared_keys_and_values(config, len(positions)), unroll=False)
        self._lengths = lengths
        self._padded_len = padded_len

    def attend(self, qkv: jax.Array, layer: int) -> jax.Array:
        return self._attend(qkv, layer, sinks=None)

    def attend_with_sinks(self, qkv: jax.Array, layer: int, sinks: jax.Array) -> jax.Array:
        return self._attend(qkv, layer, sinks)

    def _attend(self, qkv: jax.Array, layer: int, sinks: jax.Array | None) -> jax.Array:
        source = self._kv_source_of(layer)
        config = _attention_of(self.config, layer if source is None else source)
        if source is None:
            self.cache = {
                at: jnp.where(self.depth == at, qkv[:, config.num_heads :], kept)
                if _attention_of(self.config, at) == config
                else kept
                for at, kept in self.cache.items()
            }
        else:
            qkv = jnp.concatenate([qkv, self.cache[source]], axis=1)
        cos_sin = config.rope.cos_sin(self.positions)
        prompt_lens = jnp.repeat(self._lengths, self._padded_len)
        rotated = rotate(config.rope, qkv[:, : -config.num_kv_heads], cos_sin, prompt_lens)
        queries, keys = jnp.split(rotated, [config.num_heads], axis=1)
        values = qkv[:, -config.num_kv_heads :]

        def by_row(heads: jax.Array) -> jax.Array:
            # The engine's scores and sums are float32 too.
            return rearrange(heads.astype(jnp.float32), "(row t) head dim -> row t head dim", t=self._padded_len)

        with jax.default_matmul_precision("highest" if qkv.dtype == jnp.float32 else "default"):
            attended = _dense_attention(config, by_row(queries), by_row(keys), by_row(values), sinks)
        return rearrange(attended, "row t head dim -> (row t) head dim").astype(qkv.dtype)

    def with_state(self, layer: int, name: str, update: StateUpdate) -> jax.Array:
        """Every row is a new prompt, whose state is thrown away."""
        spec = self.config.layer_specs[layer].mixer.cache
        assert isinstance(spec, RecurrentCacheSpec)
        [state] = [state for state in spec.states if state.name == name]
        num_rows = len(self._lengths)
        lengths = [self._padded_len] * num_rows
        metadata = build_metadata(
            query_lens=lengths,
            num_computed=[0] * num_rows,
            prompt_lens=lengths,
            page_table=[[0]] * num_rows,
            num_tokens=num_rows * self._padded_len,
            page_size=self._padded_len,
        )
        pool = jnp.zeros((num_rows, *state.shape), state.dtype)
        with jax.default_matmul_precision("highest"):
            outputs, _ = update(pool, RecurrentBatch(metadata, first_row=0, max_prefills=num_rows))
        return outputs


def _attention_of(config: ModelConfig, layer: int) -> AttentionConfig:
    spec = config.layer_specs[layer].mixer.cache
    assert isinstance(spec, PagedCacheSpec)
    return spec.attention


def _shared_keys_and_values(config: ModelConfig, num_tokens: int) -> dict[int, jax.Array]:
    """Room for [tokens, 2 * kv_heads, head_dim], by layer that later ones read."""
    sources = [spec.source for spec in config.cache_groups.kinds if isinstance(spec, SharedCacheSpec)]
    layers = {source: _attention_of(config, source) for source in sources}
    return {at: jnp.zeros((num_tokens, 2 * one.num_kv_heads, one.head_dim), one.dtype) for at, one in layers.items()}


def _dense_attention(
    config: AttentionConfig, queries: jax.Array, keys: jax.Array, values: jax.Array, sinks: jax.Array | None
) -> jax.Array:
    """All are [rows, length, heads, head_dim]."""
    queries = rearrange(queries, "row t (head group) dim -> row t head group dim", group=config.group_size)
    scores = jnp.einsum("rthgd,rshd->rhgts", queries, keys) * config.score_scale
    if config.score_cap is not None:
        scores = config.score_cap * jnp.tanh(scores / config.score_cap)
    length = keys.shape[1]
    is_seen = jnp.tri(length, dtype=bool)
    if config.sliding_window is not None and config.sliding_window < length:
        is_seen &= ~jnp.tri(length, k=-config.sliding_window, dtype=bool)
    scores = jnp.where(is_seen[None, None, None], scores, -jnp.inf)
    normaliser = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    if sinks is not None:
        normaliser = jnp.logaddexp(normaliser, sinks.astype(jnp.float32).reshape(1, *scores.shape[1:3], 1, 1))
    attended = jnp.einsum("rhgts,rshd->rthgd", jnp.exp(scores - normaliser), values)
    return rearrange(attended, "row t head group dim -> row t (head group) dim")
