"""The context that the engine gives a model: it takes each layer to its cache, and to the kernels."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ...attention import AttentionMetadata, PagedCache, paged_attention, plan_attention
from ...attention.paged.context_parallel import context_parallel_attention, plan_context_parallel
from ...models.config import ModelConfig
from ...models.context import Context, RecurrentBatch, StateUpdate
from .cache_groups import MAX_RECURRENT_PREFILLS, Cache, CacheGroups

_CONTEXT_AXIS = "context"


class CachedContext(Context):
    """One step. The metadata's `table_rows` are request slots, and so the rows of the first page table."""

    cache: Cache

    def __init__(
        self,
        config: ModelConfig,
        groups: CacheGroups,
        cache: Cache,
        metadata: AttentionMetadata,
        *,
        positions: jax.Array,
        num_slots: int,
        unroll: bool,
        backends: Mapping[Hashable, Any],
        taps: tuple[int, ...] = (),
        lora_mask: jax.Array | None = None,
        cross_metadata: AttentionMetadata | None = None,
    ) -> None:
        super().__init__(config, positions, cache, unroll, taps, lora_mask)
        self.is_real = jnp.arange(len(positions)) < metadata.query_starts[-1]
        self.backends = backends
        self._groups = groups
        self._metadata = metadata
        self._num_slots = num_slots
        self._plans: dict[int, Any] = {
            group: plan_attention(spec.attention, metadata)
            if groups.context_size == 1
            else plan_context_parallel(spec.attention, metadata, _CONTEXT_AXIS)
            for group, spec in groups.paged.items()
        }
        if groups.cross is not None and cross_metadata is not None:
            self._cross_plan = plan_attention(groups.cross.attention, cross_metadata)

    def attend(self, qkv: jax.Array, layer: int) -> jax.Array:
        return self._attend(qkv, layer, sinks=None)

    def attend_with_sinks(self, qkv: jax.Array, layer: int, sinks: jax.Array) -> jax.Array:
        return self._attend(qkv, layer, sinks)

    def _attend(self, qkv: jax.Array, layer: int, sinks: jax.Array | None) -> jax.Array:
        group, index = self._cache_place_of(layer)
        spec = self._groups.paged[group]
        pool = self.cache.pages
        assert pool is not None
        # In this view every page counts as a layer, so the kernels' layer is the offset on page ids.
        keys = pool.keys.reshape(-1, *spec.page_shape)
        view = PagedCache(keys, pool.values.reshape(keys.shape), num_layers=len(keys))
        table, first_page = self._groups.locate(group, index, len(keys))

        plan = self._plans[group]
        if table is not None:
            metadata = self._metadata.with_table_rows(self._metadata.table_rows + table * self._num_slots)
            plan = dataclasses.replace(plan, metadata=metadata)
        arguments = spec.attention, qkv, view, plan, first_page
        write_cache = self._kv_source_of(layer) is None
        if self._groups.context_size == 1:
            output, view, _ = paged_attention(*arguments, sinks=sinks, write_cache=write_cache)
        else:
            output, view = context_parallel_attention(*arguments, _CONTEXT_AXIS, sinks=sinks, write_cache=write_cache)

        pool = PagedCache(view.keys.reshape(pool.keys.shape), view.values.reshape(pool.keys.shape), pool.num_layers)
        self.cache = self.cache._replace(pages=pool)
        return output

    def cross_attend(self, queries: jax.Array, layer: int) -> jax.Array:
        _, index = self._cache_place_of(len(self.config.layers) + layer)
        assert self.cache.pages is not None
        plan = self._cross_plan
        output, pool, _ = paged_attention(plan.config, queries, self.cache.pages, plan, index, write_cache=False)
        self.cache = self.cache._replace(pages=pool)
        return output

    def with_state(self, layer: int, name: str, update: StateUpdate) -> jax.Array:
        group, index = self._cache_place_of(layer)
        states = self.cache.states
        batch = RecurrentBatch(self._metadata, index * self._num_slots, MAX_RECURRENT_PREFILLS)
        outputs, pool = update(states[group][name], batch)
        self.cache = self.cache._replace(states=states | {group: states[group] | {name: pool}})
        return outputs
