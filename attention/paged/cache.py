"""The paged cache of keys and values."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .config import AttentionConfig


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedCache:
    """The keys and values of all layers, in flat pools: a loop over layers carries those in place, but copies a stack.

    The arrays have the config's `cache_dtype`.
    """

    keys: jax.Array  # [layers * pages, kv_heads, page_size, head_dim], already rotated
    values: jax.Array  # [layers * pages, kv_heads, page_size, head_dim]
    num_layers: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def zeros(cls, config: AttentionConfig, num_pages: int, num_layers: int = 1, device: Any = None) -> "PagedCache":
        """Allocates an empty cache, on JAX's default device unless one is given."""
        shape = (num_layers * num_pages, config.num_kv_heads, config.page_size, config.head_dim)
        keys, values = (jnp.zeros(shape, config.cache_dtype, device=device) for _ in range(2))
        return cls(keys, values, num_layers)

    def first_page(self, layer: jax.Array | int) -> jax.Array:
        """Returns what to add to a page id to find that layer's part of the page."""
        return jnp.asarray(layer, jnp.int32) * (self.keys.shape[0] // self.num_layers)
