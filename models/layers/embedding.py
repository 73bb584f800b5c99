"""Tables with a row for each token: the usual one, and Gemma 4's, which gives every layer an input of its own."""

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import lax

from ..context import Context
from .activations import ACTIVATIONS
from .axes import SHARD_AXES, axis
from .linear import Linear
from .norm import Norm
from .spec import BuildOptions, PerLayerInputSpec


def look_up(table: Linear, ids: jax.Array, lora_mask: jax.Array | None, num_shards: int = 1) -> jax.Array:
    """Returns each token's row, as its adapter has it. With several shards, `table` has one device's rows."""

    def take(weight: jax.Array) -> jax.Array:
        if num_shards == 1:
            return jnp.take(weight, ids, axis=0, mode="clip")
        own_ids = ids - lax.axis_index(SHARD_AXES) * len(weight)
        return weight.at[own_ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    rows = take(table.weight[...])
    if table.lora is not None and lora_mask is not None:
        for index, weight in enumerate(table.adapter_tables):
            rows = jnp.where(lora_mask[:, index, None], take(weight), rows)
        rows += table.lora.added_to_rows(take(table.lora.expand), lora_mask)
    return rows if num_shards == 1 else lax.psum(rows, SHARD_AXES)


def padded_positions(token_ids: jax.Array, positions: jax.Array, padding_id: int) -> jax.Array:
    """Returns RoBERTa's [tokens] positions for whole sequences, end to end. A padding token in a text isn't counted."""
    is_counted = token_ids != padding_id
    counts = jnp.cumulative_sum(is_counted, dtype=jnp.int32, include_initial=True)
    sequence_starts = jnp.arange(len(token_ids)) - positions
    return padding_id + jnp.where(is_counted, counts[1:] - counts[sequence_starts], 0)


class PerLayerEmbedding(nnx.Module):
    def __init__(self, spec: PerLayerInputSpec, num_layers: int, options: BuildOptions) -> None:
        self.size = spec.size
        self.num_shards = options.num_shards
        all_layers = axis("layers", num_layers, spec.size)
        self.table = Linear(all_layers, axis("vocab", -(-spec.vocab_size // options.num_shards)), options)
        self.projection = Linear(options.hidden_axis, all_layers, options)
        self.norm = Norm(axis("layer_input", spec.size), options)

    def __call__(self, token_ids: jax.Array, embedded: jax.Array, context: Context) -> jax.Array:
        """Returns every layer's input, [layers, tokens, size]."""
        looked_up = look_up(self.table, token_ids, context.lora_mask, self.num_shards) * self.size**0.5
        projected = self.projection(embedded, context) * embedded.shape[-1] ** -0.5
        looked_up, projected = (
            rearrange(part, "token (layer size) -> token layer size", size=self.size) for part in (looked_up, projected)
        )
        return rearrange((self.norm(projected) + looked_up) * 0.5**0.5, "token layer size -> layer token size")


class PerLayerInput(nnx.Module):
    """What a layer adds to the residual stream from its own input."""

    def __init__(self, spec: PerLayerInputSpec, options: BuildOptions) -> None:
        self.activation = spec.activation
        size = axis("layer_input", spec.size)
        self.gate = Linear(options.hidden_axis, size, options, takes_lora=True)
        self.projection = Linear(size, options.hidden_axis, options, takes_lora=True)
        self.norm = Norm(options.hidden_axis, options)

    def __call__(self, hidden: jax.Array, own_input: jax.Array, context: Context) -> jax.Array:
        gate = ACTIVATIONS[self.activation](self.gate(hidden, context).astype(jnp.float32))
        return self.norm(self.projection((gate * own_input).astype(hidden.dtype), context))
