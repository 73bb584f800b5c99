"""The paged cache of keys and values."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedCache:
    """All layers share one flat pool: a loop over layers can carry that in place, but would copy a stack."""

    keys: jax.Array  # [layers * pages, kv_heads, page_size, head_dim], already rotated
    values: jax.Array  # [layers * pages, kv_heads, page_size, head_dim]
    num_layers: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def zeros(
        cls,
        *,
        num_layers: int,
        num_pages: int,
        num_kv_heads: int,
        page_size: int,
        head_dim: int,
        dtype: DTypeLike,
        device: Any = None,  # None: JAX's default device
    ) -> "PagedCache":
        shape = (num_layers * num_pages, num_kv_heads, page_size, head_dim)
        return cls(jnp.zeros(shape, dtype, device=device), jnp.zeros(shape, dtype, device=device), num_layers)

    @property
    def num_kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def page_size(self) -> int:
        return self.keys.shape[2]

    def first_page(self, layer: jax.Array | int) -> jax.Array:
        """What to add to a page id to find that layer's part of the page."""
        return jnp.asarray(layer, jnp.int32) * (self.keys.shape[0] // self.num_layers)
