"""The transformer that all built-in families share."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from .audio_encoder import AudioEncoder
from .config import ModelConfig
from .context import Context
from .layer_loop import run_stacks
from .layers.axes import SHARD_AXES, axis
from .layers.embedding import PerLayerEmbedding, look_up, padded_positions
from .layers.linear import Linear
from .layers.norm import Norm
from .layers.pooler import PoolerLayer
from .model import Model
from .stacks import build_options, build_stacks, scaled


class Decoder(Model):
    declares_weights = True

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        options = build_options(config)
        hidden = options.hidden_axis
        vocab = axis("vocab", -(-config.vocab_size // config.num_shards))
        first_position = 0 if config.position_padding_id is None else config.position_padding_id + 1
        positions = axis("positions", first_position + (config.max_positions or 0))
        token_types = axis("token_types", config.num_token_types)
        self.embedding = Linear(hidden, vocab, options)
        self.positions = Linear(hidden, positions, options) if config.learned_positions else None
        self.token_types = Linear(hidden, token_types, options) if config.num_token_types else None
        own_input = config.layer_specs[0].own_input
        self.per_layer_embedding = own_input and PerLayerEmbedding(own_input, len(config.layers), options)
        self.encoder = None if config.encoder is None else AudioEncoder(config.encoder)
        self.blocks = build_stacks(config)
        self.norm = Norm(hidden, options)
        self.head = Linear(hidden, vocab, options) if config.generates and not config.tied_embeddings else None
        if config.pooler is not None and config.pooler.layers:
            self.pooler_layers = nnx.List([PoolerLayer(spec, config.dtype) for spec in config.pooler.layers])
        elif config.pooler is not None and config.pooler.num_labels is not None:
            # A decoder's classifier is one product. BERT's classifier has a layer before that, and biases.
            is_bert = config.is_bidirectional
            self.score_dense = Linear(hidden, hidden, options, bias=True) if is_bert else None
            self.score = Linear(hidden, axis("labels", config.pooler.num_labels), options, bias=is_bert)

    @property
    def supports_tensor_parallel(self) -> bool:
        return type(self) is Decoder  # what a subclass adds may need whole weights

    def layer_stacks(self) -> dict[str, tuple[int, ...]]:
        stacks = {f"blocks.{index}": layers for index, layers in enumerate(self.config.stacks.members)}
        encoder_stacks = () if self.config.encoder is None else self.config.encoder.stacks.members
        return stacks | {f"encoder.blocks.{index}": layers for index, layers in enumerate(encoder_stacks)}

    def uses_layer_loop(self) -> bool:
        return True

    def forward(self, token_ids: jax.Array, context: Context) -> jax.Array:
        config = self.config
        # The scale is rounded to the model's type first, as it was in Gemma's training.
        hidden = look_up(self.embedding, token_ids, context.lora_mask, config.num_shards) * config.embedding_scale
        per_layer_inputs = self.per_layer_embedding and self.per_layer_embedding(token_ids, hidden, context)
        hidden = self._add_types_and_positions(hidden, token_ids, context)
        residual = config.layer_specs[0].residual
        if residual.is_float32:
            hidden = hidden.astype(jnp.float32)
        if residual.post_norm:
            return run_stacks(self.blocks, self.norm(hidden), context, per_layer_inputs)
        return self.norm(run_stacks(self.blocks, hidden, context, per_layer_inputs))

    def logits(self, hidden: jax.Array, lora_mask: jax.Array | None = None) -> jax.Array:
        config = self.config
        head = self.embedding if self.head is None else self.head
        logits = scaled(head.as_head(hidden, lora_mask), config.logit_scale)
        if config.num_shards > 1:
            logits = lax.all_gather(logits, SHARD_AXES, axis=1, tiled=True)[:, : config.vocab_size]
        if config.logit_cap is not None:
            logits = config.logit_cap * jnp.tanh(logits / config.logit_cap)
        return logits

    def class_logits(self, pooled: jax.Array, lora_mask: jax.Array | None = None) -> jax.Array:
        """Maps [rows, hidden] to [rows, labels] in float32."""
        pooled = pooled.astype(self.config.dtype)
        if self.score_dense is not None:
            pooled = jnp.tanh(self.score_dense.as_head(pooled, lora_mask).astype(pooled.dtype))
        return self.score.as_head(pooled, lora_mask)

    def _add_types_and_positions(self, hidden: jax.Array, token_ids: jax.Array, context: Context) -> jax.Array:
        if self.token_types is not None:
            types = jnp.zeros_like(token_ids) if context.token_type_ids is None else context.token_type_ids
            hidden += look_up(self.token_types, types, context.lora_mask)
        if self.positions is not None:
            positions = context.positions
            if self.config.position_padding_id is not None:
                positions = padded_positions(token_ids, positions, self.config.position_padding_id)
            hidden += look_up(self.positions, positions, context.lora_mask)
        return hidden
