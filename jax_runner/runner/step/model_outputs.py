"""What the model's program hands to the programs that follow it, and to the host."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ...engine.records import RoutingShape
from ...models.config import ModelConfig
from .input_batch import InputBatch
from .request_state import RequestState, gather_slots


class LastHiddenStates(NamedTuple):
    """The states to sample or pool from. They have one shape in all buckets, so samplers go by row count alone."""

    hidden: jax.Array  # [max_num_seqs * decode_query_len, width] by row
    slots: jax.Array  # [max_num_seqs] each row's request slot; out of range where the row gets no token
    num_samples: jax.Array | None  # [max_num_seqs] how many of a row's states are real; None without drafts
    lora_indices: jax.Array | None = None  # [max_num_seqs] by row; None without adapters

    @classmethod
    def of(
        cls, hidden: jax.Array, inputs: InputBatch, state: RequestState, num_samples: jax.Array | None = None
    ) -> Self:
        padding = (0, state.num_slots - inputs.metadata.num_reqs)
        slots = jnp.pad(inputs.sampling_slots, padding, constant_values=state.num_slots)
        return cls(hidden, slots, num_samples, gather_slots(state.lora_indices, slots))


class AllHiddenStates(NamedTuple):
    """Every token's state in a mixed step, for prompt logprobs and for `hidden_states`."""

    hidden: jax.Array  # [num_scored_tokens, hidden]
    next_token_ids: jax.Array  # [num_scored_tokens]
    tapped: dict[int, jax.Array] | None = None  # [num_input_tokens, hidden] by layer, its input; None: no taps
    lora_indices: jax.Array | None = None  # [num_scored_tokens] None without adapters, or without a head


def routing_shape(config: ModelConfig) -> RoutingShape | None:
    """Returns the shape of one token's choices of experts, or None for a model without experts."""
    if not (routers := config.routers):
        return None
    return RoutingShape(
        num_layers=len(config.layers),
        top_k=max(router.top_k for router in routers),
        dtype=np.min_scalar_type(max(router.num_experts for router in routers) - 1),
    )


def stack_routed_experts(config: ModelConfig, by_layer: Mapping[int, jax.Array], num_tokens: int) -> jax.Array | None:
    """Returns [tokens, layers, top_k] with zeros for a layer without experts, as in vLLM, or None if none has any."""
    if (shape := routing_shape(config)) is None:
        return None
    no_choices = jnp.zeros((num_tokens, shape.top_k), jnp.int32)
    layers = [by_layer.get(layer, no_choices) for layer in range(shape.num_layers)]
    padded = [jnp.pad(choices, ((0, 0), (0, shape.top_k - choices.shape[1]))) for choices in layers]
    return jnp.stack(padded, axis=1).astype(shape.dtype)
