"""The pre-norm decoder that all built-in families share."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from .config import ModelConfig
from .context import Context
from .layers.axes import SHARD_AXES, ModuleWithAxes, axis
from .layers.embedding import PerLayerEmbedding, PerLayerInput, look_up
from .layers.linear import Linear, matmul
from .layers.norm import Norm
from .layers.quantized import quantize_parameters
from .layers.spec import BuildOptions, LayerSpec
from .model import Model


class DecoderLayer(ModuleWithAxes):
    """Its mixer and its feed-forward part are the attributes that their specs name."""

    def __init__(self, spec: LayerSpec, config: ModelConfig, options: BuildOptions) -> None:
        self.spec = spec
        self.residual_scale = config.residual_scale
        self.mixer_norm = Norm(options.hidden_axis, options)
        setattr(self, spec.mixer.name, spec.mixer.build(options))
        self.mixer_output_norm = Norm(options.hidden_axis, options) if config.output_norms else None
        if spec.feed_forward is not None:
            self.mlp_norm = None if spec.feed_forward.normalises_inputs else Norm(options.hidden_axis, options)
            setattr(self, spec.feed_forward.name, spec.feed_forward.build(options))
            self.mlp_output_norm = Norm(options.hidden_axis, options) if config.output_norms else None
        self.own_input = None if config.per_layer_inputs is None else PerLayerInput(config.per_layer_inputs, options)
        self.has_scalar = config.layer_scalars
        if self.has_scalar:
            self.layer_scalar = self.declare("layer_scalar", (axis("scalar", 1),), options.dtype, options.stack, fill=1)
        quantize_parameters(self, spec.quantized)

    def __call__(self, hidden: jax.Array, context: Context, layer: int) -> jax.Array:
        mixer = getattr(self, self.spec.mixer.name)
        hidden = self._add(hidden, mixer(self.mixer_norm(hidden), context, layer), self.mixer_output_norm)
        if self.spec.feed_forward is not None:
            feed_forward = getattr(self, self.spec.feed_forward.name)
            inputs = hidden if self.mlp_norm is None else self.mlp_norm(hidden)
            hidden = self._add(hidden, feed_forward(inputs, context), self.mlp_output_norm)
        if self.own_input is not None and context.per_layer_inputs is not None:
            hidden += self.own_input(hidden, context.per_layer_inputs[context.depth], context)
        return hidden * self.layer_scalar[None] if self.has_scalar else hidden

    def _add(self, hidden: jax.Array, update: jax.Array, norm: Norm | None) -> jax.Array:
        if norm is not None:
            update = norm(update)
        return hidden + _scaled(update, self.residual_scale)


class Decoder(Model):
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        options = BuildOptions(
            hidden_size=config.hidden_size,
            dtype=config.dtype,
            norm=config.norm,
            norm_eps=config.norm_eps,
            num_shards=config.num_shards,
            has_cache_scales=config.has_cache_scales,
        )
        hidden = options.hidden_axis
        vocab = axis("vocab", -(-config.vocab_size // config.num_shards))
        positions = axis("positions", config.max_positions or 0)
        self.embedding = Linear(hidden, vocab, options)
        self.positions = Linear(hidden, positions, options) if config.learned_positions else None
        self.per_layer_embedding = (
            None
            if config.per_layer_inputs is None
            else PerLayerEmbedding(config.per_layer_inputs, len(config.layers), options)
        )
        stacks = [
            DecoderLayer(spec, config, dataclasses.replace(options, stack=(len(layers),)))
            for spec, layers in zip(config.stacks.kinds, config.stacks.members, strict=True)
        ]
        self.blocks = nnx.List(stacks)
        self.norm = Norm(hidden, options)
        self.head = None if config.tied_embeddings else Linear(hidden, vocab, options)

    def forward(self, token_ids: jax.Array, context: Context) -> jax.Array:
        config = self.config
        # The scale is rounded to the model's type first, as it was in Gemma's training.
        hidden = look_up(self.embedding.weight[...], token_ids, config.num_shards) * config.embedding_scale
        if self.per_layer_embedding is not None:
            context.per_layer_inputs = self.per_layer_embedding(token_ids, hidden)
        if self.positions is not None:
            hidden += jnp.take(self.positions.weight[...], context.positions, axis=0, mode="clip")
        if config.float32_residual:
            hidden = hidden.astype(jnp.float32)
        first_layer = 0
        for spec, run in itertools.groupby(config.layer_specs):
            count = len(list(run))
            stack = self.blocks[config.stacks.kinds.index(spec)]
            hidden = context.repeat(stack, first_layer, count, hidden)
            first_layer += count
        return self.norm(hidden)

    def logits(self, hidden: jax.Array) -> jax.Array:
        config = self.config
        head = self.embedding if self.head is None else self.head
        logits = _scaled(matmul(hidden, head.weight[...]), config.logit_scale)
        if config.num_shards > 1:
            logits = lax.all_gather(logits, SHARD_AXES, axis=1, tiled=True)[:, : config.vocab_size]
        if config.logit_cap is not None:
            logits = config.logit_cap * jnp.tanh(logits / config.logit_cap)
        return logits


def _scaled(values: jax.Array, scale: float) -> jax.Array:
    return values if scale == 1 else (values.astype(jnp.float32) * scale).astype(values.dtype)
