"""The routers' choices, which every step of a model with experts leaves on the device for whoever asks."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ...engine.records import RoutingShape
from ...models.config import ModelConfig


def routing_shape(config: ModelConfig) -> RoutingShape | None:
    """None for a model without experts."""
    if not (routers := config.routers):
        return None
    return RoutingShape(
        num_layers=len(config.layers),
        top_k=max(router.top_k for router in routers),
        dtype=np.min_scalar_type(max(router.num_experts for router in routers) - 1),
    )


def stack_routed_experts(config: ModelConfig, by_layer: Mapping[int, jax.Array], num_tokens: int) -> jax.Array | None:
    """[tokens, layers, top_k] with zeros for a layer that has no experts, as in vLLM. None if no layer has any."""
    if (shape := routing_shape(config)) is None:
        return None
    no_choices = jnp.zeros((num_tokens, shape.top_k), jnp.int32)
    layers = [by_layer.get(layer, no_choices) for layer in range(shape.num_layers)]
    padded = [jnp.pad(choices, ((0, 0), (0, shape.top_k - choices.shape[1]))) for choices in layers]
    return jnp.stack(padded, axis=1).astype(shape.dtype)
