"""Runs a model on whole sequences, with no cache, in plain JAX that can be differentiated."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax

from ...attention import AttentionConfig, build_metadata
from ...attention.paged.rope import rotate
from ..cache_spec import PagedCacheSpec, RecurrentCacheSpec, SharedCacheSpec
from ..config import ModelConfig
from ..context import Context, RecurrentBatch, StateUpdate, WholeStack
from .batch import Sequences, TrainingBatch
from .blockwise import blockwise_attention
from .cudnn import cudnn_attention, takes_cudnn


class UncachedContext(Context):
    """Its tokens are the batch's rows, end to end."""

    def __init__(self, config: ModelConfig, batch: TrainingBatch, sequences: Sequences) -> None:
        positions = sequences.positions.ravel()
        super().__init__(config, positions, _shared_keys_and_values(config, len(positions)), unroll=False)
        self.is_real = sequences.is_real.ravel()
        self._sequences = sequences
        self._is_packed = batch.segment_ids is not None
        self._num_rows, self._padded_len = batch.ids.shape
        if (routed := batch.routed_experts) is not None:
            padding = [(0, 0), (0, self._padded_len - routed.shape[1]), (0, 0), (0, 0)]
            routed = jnp.pad(routed.astype(jnp.int32), padding, constant_values=-1)
            self.replayed_experts = rearrange(routed, "row t layer k -> layer (row t) k")

    def repeat(self, stack: Any, first_layer: int, count: int, hidden: jax.Array) -> jax.Array:
        """Only each layer's input is kept for a gradient, which computes the layer again."""
        stack_index, first_index = self.config.stacks.place_of(first_layer)

        @functools.partial(jax.checkpoint, prevent_cse=count == 1)
        def run_layer(carry: tuple[jax.Array, Any], scanned: tuple[Any, Any]) -> tuple[tuple[jax.Array, Any], None]:
            hidden, cache = carry
            offset, layer = scanned
            if layer is None:
                layer = jax.tree.map(lambda leaf: leaf[first_index if count == 1 else first_index + offset], stack)
            context = self._for_layer(cache, offset)
            context.depth = first_layer + offset
            return (_with_stack_axis(layer)(hidden, context, first_layer), context.cache), None

        # A trainer's weights may be wider than the config says.
        cache = {at: kept.astype(jnp.promote_types(kept.dtype, hidden.dtype)) for at, kept in self.cache.items()}
        if count == 1:
            (hidden, self.cache), _ = run_layer((hidden, cache), (0, None))
        else:
            is_whole_stack = count == len(self.config.stacks.members[stack_index])  # a slice would be a copy
            scanned = jnp.arange(count), stack if is_whole_stack else None
            (hidden, self.cache), _ = lax.scan(run_layer, (hidden, cache), scanned)
        return hidden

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
        prompt_lens = self._sequences.sequence_lens.ravel()
        rotated = rotate(config.rope, qkv[:, : -config.num_kv_heads], cos_sin, prompt_lens)
        queries, keys = jnp.split(rotated, [config.num_heads], axis=1)
        values = qkv[:, -config.num_kv_heads :]

        by_row = [
            heads.reshape(self._num_rows, self._padded_len, *heads.shape[1:]) for heads in (queries, keys, values)
        ]
        blockwise = functools.partial(blockwise_attention, config, positions=self._sequences.positions, sinks=sinks)
        if not self._is_packed and takes_cudnn(config, qkv.dtype):
            attended = lax.platform_dependent(
                *by_row, cuda=functools.partial(cudnn_attention, config), default=blockwise
            )
        else:
            attended = blockwise(*by_row)
        return rearrange(attended, "row t head dim -> (row t) head dim")

    def with_state(self, layer: int, name: str, update: StateUpdate) -> jax.Array:
        """Every row is a new prompt, whose state is thrown away."""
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
    """Room for [tokens, 2 * kv_heads, head_dim], by layer that later ones read."""
    sources = [spec.source for spec in config.cache_groups.kinds if isinstance(spec, SharedCacheSpec)]
    layers = {source: _attention_of(config, source) for source in sources}
    return {at: jnp.zeros((num_tokens, 2 * one.num_kv_heads, one.head_dim), one.dtype) for at, one in layers.items()}


def _with_stack_axis(layer: Any) -> Any:
    """A module that takes its whole stack gets one of a single layer, so that its gradient is no larger."""

    def takes_stack(node: Any) -> bool:
        return isinstance(node, WholeStack)

    def restore(node: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[None], node) if takes_stack(node) else node

    return jax.tree.map(restore, layer, is_leaf=takes_stack)
