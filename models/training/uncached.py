"""Runs a model on whole sequences, with no cache, in plain JAX that can be differentiated."""

import jax
import jax.numpy as jnp
from einops import rearrange

from ...attention import build_metadata
from ...attention.paged.rope import rotate
from ..cache_spec import PagedCacheSpec, RecurrentCacheSpec
from ..config import ModelConfig
from ..context import Context, RecurrentBatch, StateUpdate


class UncachedContext(Context):
    """Rows are padded on the right, so causality alone keeps padding from real tokens."""

    def __init__(self, config: ModelConfig, lengths: jax.Array, padded_len: int) -> None:
        positions = jnp.tile(jnp.arange(padded_len, dtype=jnp.int32), len(lengths))
        super().__init__(config, positions, cache=None, unroll=False)
        self._lengths = lengths
        self._padded_len = padded_len

    def attend(self, qkv: jax.Array, layer: int) -> jax.Array:
        spec = self.config.layer_specs[layer].mixer.cache
        assert isinstance(spec, PagedCacheSpec)
        config = spec.attention
        cos_sin = config.rope.cos_sin(self.positions)
        prompt_lens = jnp.repeat(self._lengths, self._padded_len)
        rotated = rotate(config.rope, qkv[:, : -config.num_kv_heads], cos_sin, prompt_lens)
        queries, keys = jnp.split(rotated, [config.num_heads], axis=1)
        values = qkv[:, -config.num_kv_heads :]

        def by_row(heads: jax.Array) -> jax.Array:
            # The engine's scores and sums are float32 too.
            return rearrange(heads.astype(jnp.float32), "(row t) head dim -> row t head dim", t=self._padded_len)

        window = None if config.sliding_window is None else (config.sliding_window - 1, 0)
        with jax.default_matmul_precision("highest" if qkv.dtype == jnp.float32 else "default"):
            attended = jax.nn.dot_product_attention(
                by_row(queries),
                by_row(keys),
                by_row(values),
                scale=config.score_scale,
                is_causal=True,
                local_window_size=window,
            )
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
