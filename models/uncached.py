"""Runs a model on whole sequences, with no cache, in plain JAX that can be differentiated."""

import dataclasses

import jax
import jax.numpy as jnp

from ..attention import AttentionConfig, AttentionMetadata, build_metadata, recurrent
from ..attention.recurrent import RecurrentConfig, ScanInputs
from ..attention.rope import rotate
from .config import ModelConfig
from .context import Context


class UncachedContext(Context):
    """Rows are padded on the right, so causality alone keeps padding from real tokens."""

    def __init__(self, config: ModelConfig, lengths: jax.Array, padded_len: int) -> None:
        super().__init__(config, jnp.tile(jnp.arange(padded_len, dtype=jnp.int32), len(lengths)), None, unroll=False)
        self._lengths, self._shape = lengths, (len(lengths), padded_len)

    def attend(self, qkv: jax.Array, layer: int) -> jax.Array:
        config = self.config.layers[layer]
        assert isinstance(config, AttentionConfig)
        turns, prompt_lens = config.rope.turns(self.positions), jnp.repeat(self._lengths, self._shape[1])
        rotated = rotate(config.rope, qkv[:, : -config.num_kv_heads], turns, prompt_lens)
        parts = *jnp.split(rotated, [config.num_heads], axis=1), qkv[:, -config.num_kv_heads :]
        # The engine's scores and sums are float32 too.
        queries, keys, values = (part.reshape(*self._shape, -1, config.head_dim).astype(jnp.float32) for part in parts)
        window = None if config.sliding_window is None else (config.sliding_window - 1, 0)
        with jax.default_matmul_precision("highest" if qkv.dtype == jnp.float32 else "default"):
            attended = jax.nn.dot_product_attention(
                queries, keys, values, scale=config.score_scale, is_causal=True, local_window_size=window
            )
        return attended.reshape(len(qkv), -1, config.head_dim).astype(qkv.dtype)

    def convolve(self, inputs: jax.Array, taps: jax.Array, layer: int) -> jax.Array:
        pool = jnp.zeros((self._shape[0], len(taps) - 1, inputs.shape[1]), inputs.dtype)
        return recurrent.convolve(inputs, taps, pool, self._as_new_prompts(), 0)[0]

    def scan(self, inputs: ScanInputs, layer: int) -> jax.Array:
        config, rows = self.config.layers[layer], self._shape[0]
        assert isinstance(config, RecurrentConfig)
        config = dataclasses.replace(config, dtype="float32")
        pool = recurrent.RecurrentState.zeros(config, rows).ssm
        return recurrent.scan(config, inputs, pool, self._as_new_prompts(), 0, rows)[0]

    def _as_new_prompts(self) -> AttentionMetadata:
        rows, length = self._shape
        lengths = [length] * rows
        return build_metadata(
            query_lens=lengths,
            num_computed=[0] * rows,
            prompt_lens=lengths,
            page_table=[[0]] * rows,
            num_tokens=rows * length,
            page_size=length,
        )
