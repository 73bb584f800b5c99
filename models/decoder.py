"""The pre-norm decoder that all built-in families share."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ..attention import AttentionConfig
from .config import SHARD_AXES, LayerConfig, ModelConfig
from .context import Context
from .layers import MLP, Attention, Linear, Norm, Stack, wide_product
from .mamba import Mamba
from .model import Model


class Block(nnx.Module):
    def __init__(self, shape: LayerConfig, config: ModelConfig, stack: Stack) -> None:
        def norm(is_wanted: bool) -> Norm | None:
            return Norm(config.hidden_size, config, stack) if is_wanted else None

        inner_size, self.residual_scale = config.intermediate_size, config.residual_scale
        self.mixer_norm = Norm(config.hidden_size, config, stack)
        self.attention = Attention(shape, config, stack) if isinstance(shape, AttentionConfig) else None
        self.mamba = None if isinstance(shape, AttentionConfig) else Mamba(shape, config, stack)
        self.mixer_output_norm = norm(config.output_norms)
        self.mlp_norm = norm(inner_size is not None)
        self.mlp = None if inner_size is None else MLP(inner_size, config, stack)
        self.mlp_output_norm = norm(inner_size is not None and config.output_norms)

    def __call__(self, hidden: jax.Array, context: Context, layer: int) -> jax.Array:
        mixer = self.attention or self.mamba
        assert mixer is not None
        hidden = self._add(hidden, mixer(self.mixer_norm(hidden), context, layer), self.mixer_output_norm)
        if self.mlp is None or self.mlp_norm is None:
            return hidden
        return self._add(hidden, self.mlp(self.mlp_norm(hidden), context), self.mlp_output_norm)

    def _add(self, hidden: jax.Array, update: jax.Array, norm: Norm | None) -> jax.Array:
        return hidden + _scaled(update if norm is None else norm(update), self.residual_scale)


class Decoder(Model):
    def __init__(self, config: ModelConfig) -> None:
        size, dtype, own_tokens = config.hidden_size, config.dtype, -(-config.vocab_size // config.num_shards)
        self.config = config
        self.embedding = Linear(size, own_tokens, dtype)
        self.positions = Linear(size, config.max_positions or 0, dtype) if config.learned_positions else None
        stacks = zip(config.groups, config.members, strict=True)
        self.blocks = nnx.List([Block(shape, config, (len(layers),)) for shape, layers in stacks])
        self.norm = Norm(size, config)
        self.head = None if config.tied_embeddings else Linear(size, own_tokens, dtype)

    def forward(self, token_ids: jax.Array, context: Context) -> jax.Array:
        config, layer = self.config, 0
        hidden = (
            self._embed(token_ids) * config.embedding_scale
        )  # rounded to the model's type first, as Gemma was trained
        if self.positions is not None:
            hidden += jnp.take(self.positions.weight[...], context.positions, axis=0, mode="clip")
        if config.float32_residual:
            hidden = hidden.astype(jnp.float32)
        for shape, run in itertools.groupby(config.layers):
            count = len(list(run))
            hidden = context.repeat(self.blocks[config.groups.index(shape)], layer, count, hidden)
            layer += count
        return self.norm(hidden)

    def logits(self, hidden: jax.Array) -> jax.Array:
        head, cap = self.embedding if self.head is None else self.head, self.config.logit_cap
        logits = _scaled(wide_product(hidden, head.weight[...]), self.config.logit_scale)
        if self.config.num_shards > 1:
            logits = lax.all_gather(logits, SHARD_AXES, axis=1, tiled=True)[:, : self.config.vocab_size]
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def _embed(self, token_ids: jax.Array) -> jax.Array:
        table = self.embedding.weight[...]
        if self.config.num_shards == 1:
            return jnp.take(table, token_ids, axis=0, mode="clip")
        rows = token_ids - lax.axis_index(SHARD_AXES) * len(table)
        return lax.psum(table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False), SHARD_AXES)


def _scaled(values: jax.Array, scale: float) -> jax.Array:
    return values if scale == 1 else (values.astype(jnp.float32) * scale).astype(values.dtype)
