"""Runs a model on whole sequences, with no cache, in plain JAX that can be differentiated."""

import functools

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax

from ...attention import AttentionConfig, build_metadata
from ...attention.paged.rope import rotate
from ..cache_spec import PagedCacheSpec, RecurrentCacheSpec, SharedCacheSpec
from ..config import ModelConfig
from ..context import Context, RecurrentBatch, StateUpdate
from .batch import TrainingBatch, find_sequences
from .blockwise import blockwise_attention
from .cudnn import cudnn_attention, takes_cudnn


class UncachedContext(Context):
    """A trainer's batch, with its rows end to end. The cache holds only the keys and values that later layers read."""

    config: ModelConfig

    def __init__(self, config: ModelConfig, batch: TrainingBatch) -> None:
        self.sequences = find_sequences(batch)
        self._is_packed = batch.segment_ids is not None
        self._num_rows, self._padded_len = batch.ids.shape
        super().__init__(
            config,
            self.sequences.positions.ravel(),
            _shared_keys_and_values(config, batch.ids.size),
            unroll=False,
            differentiable=True,
            is_real=self.sequences.is_real.ravel(),
            replayed_experts=_replayed_experts(batch),
        )

    def attend(self, qkv: jax.Array, layer: int, sinks: jax.Array | None = None) -> jax.Array:
        source = self.config.kv_source_of(layer)
        config = _attention_of(self.config, layer if source is None else source)
        if source is None:
            self.cache = {
                at: jnp.where(self.running_layer.depth == at, qkv[:, config.num_heads :], kept)
                if _attention_of(self.config, at) == config
                else kept
                for at, kept in self.cache.items()
            }
        else:
            qkv = jnp.concatenate([qkv, self.cache[source]], axis=1)
        cos_sin = config.rope.cos_sin(self.positions)
        prompt_lens = self.sequences.sequence_lens.ravel()
        rotated = rotate(config.rope, qkv[:, : -config.num_kv_heads], cos_sin, prompt_lens)
        queries, keys = jnp.split(rotated, [config.num_heads], axis=1)
        values = qkv[:, -config.num_kv_heads :]

        by_row = [
            heads.reshape(self._num_rows, self._padded_len, *heads.shape[1:]) for heads in (queries, keys, values)
        ]
        blockwise = functools.partial(blockwise_attention, config, positions=self.sequences.positions, sinks=sinks)
        if not self._is_packed and takes_cudnn(config, qkv.dtype):
            attended = lax.platform_dependent(
                *by_row, cuda=functools.partial(cudnn_attention, config), default=blockwise
            )
        else:
            attended = blockwise(*by_row)
        return rearrange(attended, "row t head dim -> (row t) head dim")

    def with_state[Outputs](self, layer: int, name: str, update: StateUpdate[Outputs]) -> Outputs:
        """Runs every row as a new prompt, and throws its state away."""
        spec = self.config.layer_specs[layer].mixer.cache
        assert isinstance(spec, RecurrentCacheSpec)
        [state] = [state for state in spec.states if state.name == name]
        num_rows = self._num_rows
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
        positions = self.positions if self._is_packed else None
        with jax.default_matmul_precision("highest"):
            outputs, _ = update(pool, RecurrentBatch(metadata, first_row=0, max_prefills=num_rows, positions=positions))
        return outputs


def _attention_of(config: ModelConfig, layer: int) -> AttentionConfig:
    spec = config.layer_specs[layer].mixer.cache
    assert isinstance(spec, PagedCacheSpec)
    return spec.attention


def _shared_keys_and_values(config: ModelConfig, num_tokens: int) -> dict[int, jax.Array]:
    """Returns zeros of [tokens, 2 * kv_heads, head_dim] for each layer whose keys and values later layers read."""
    sources = [spec.source for spec in config.cache_groups.kinds if isinstance(spec, SharedCacheSpec)]
    layers = {source: _attention_of(config, source) for source in sources}
    return {at: jnp.zeros((num_tokens, 2 * one.num_kv_heads, one.head_dim), one.dtype) for at, one in layers.items()}


def _replayed_experts(batch: TrainingBatch) -> jax.Array | None:
    """Returns [layers, tokens, top_k]. A row's last token is left to the routers if the batch has no entry for it."""
    if (routed := batch.routed_experts) is None:
        return None
    padding = [(0, 0), (0, batch.ids.shape[1] - routed.shape[1]), (0, 0), (0, 0)]
    padded = jnp.pad(routed.astype(jnp.int32), padding, constant_values=-1)
    return rearrange(padded, "row t layer k -> layer (row t) k")
