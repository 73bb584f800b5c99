"""The context of an encoder, whose layers see whole sequences and keep nothing."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ...attention import PagedCache, build_metadata, paged_attention, plan_attention
from ...models.config import ModelConfig
from ...models.context import Context, Intermediates
from .cache_groups import CacheGroups


class BidirectionalContext(Context):
    """One step of an encoder. The kernels read pages, so the cache is one layer's worth, which each overwrites."""

    cache: PagedCache

    def __init__(
        self,
        config: ModelConfig,
        groups: CacheGroups,
        seq_lens: jax.Array,  # [sequences] 0 on padding
        *,
        num_tokens: int,
        max_seq_len: int,
        unroll: bool,
        backends: Mapping[Hashable, Any],
        intermediates: Intermediates | None = None,
        lora_mask: jax.Array | None = None,
        token_type_ids: jax.Array | None = None,
    ) -> None:
        assert groups.encoder_only is not None
        attention = groups.encoder_only.attention
        page_size = attention.page_size
        num_pages = num_tokens // page_size + len(seq_lens)  # each sequence's last may be part full
        first_pages = jnp.cumulative_sum(-(-seq_lens // page_size), include_initial=True)[:-1]
        entries = jnp.arange(-(-min(max_seq_len, num_tokens) // page_size))
        metadata = build_metadata(
            query_lens=seq_lens,
            num_computed=jnp.zeros_like(seq_lens),
            prompt_lens=seq_lens,
            page_table=jnp.minimum(first_pages[:, None] + entries[None], num_pages - 1),
            num_tokens=num_tokens,
            page_size=page_size,
            decode_query_len=0,
        )
        super().__init__(
            config,
            metadata.positions,
            PagedCache.zeros(attention, num_pages),
            unroll,
            backends=backends,
            is_real=jnp.arange(num_tokens) < metadata.query_starts[-1],
            lora_mask=lora_mask,
            token_type_ids=token_type_ids,
            intermediates=intermediates,
        )
        self._plan = plan_attention(attention, metadata)

    def attend(self, qkv: jax.Array, layer: int, sinks: jax.Array | None = None) -> jax.Array:
        output, self.cache, _ = paged_attention(self._plan.config, qkv, self.cache, self._plan, sinks=sinks)
        return output
