"""Where each layer keeps its state: in pages, through which page table, or in a request's slot."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ..attention import AttentionConfig, AttentionMetadata, PagedCache, paged_attention, plan_attention, recurrent
from ..attention.interleaved import interleaved_attention, kernel_config, plan_interleaved
from ..attention.recurrent import RecurrentState, ScanInputs
from ..models.config import LayerConfig, ModelConfig
from ..models.context import Context
from ..models.layers import LowRank

MAX_RECURRENT_PREFILLS = 16  # in one step; a scan pays for each, whether it is there or not
_MAX_WASTE = 0.2  # of a sliding group's pages


class Cache(NamedTuple):
    pages: PagedCache | None  # None in a model without attention
    states: dict[int, RecurrentState]  # by group
    draft_pages: PagedCache | None = None  # a draft model's, under the same page ids; None without one
    adapters: dict[str, LowRank] | None = None  # by the path of the module that each adds to; None: LoRA is off


@dataclasses.dataclass(frozen=True)
class CacheGroups:
    """Layers with the same config form a group.

    All attention groups share one pool, so that memory goes where the requests need it. That takes pages of one size,
    so each group is cut into page tables of `depth` layers.
    """

    configs: tuple[LayerConfig, ...]  # with page size and backend
    sizes: tuple[int, ...]  # layers
    context_size: int = 1  # devices that a context is dealt out among; the configs are those of their kernels
    borrowed_table: int | None = None  # a draft model keeps all its layers in one of the target's; None: its own

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        page_size: int,
        choose_backend: Callable[[AttentionConfig], AttentionConfig],
        context_size: int = 1,
    ) -> "CacheGroups":
        def settle(layer: AttentionConfig) -> AttentionConfig:
            return choose_backend(kernel_config(dataclasses.replace(layer, page_size=page_size), context_size))

        configs = tuple(settle(one) if isinstance(one, AttentionConfig) else one for one in config.groups)
        return cls(configs, tuple(map(len, config.members)), context_size)

    @property
    def attending(self) -> dict[int, AttentionConfig]:
        return {group: config for group, config in enumerate(self.configs) if isinstance(config, AttentionConfig)}

    @property
    def is_recurrent(self) -> bool:
        return len(self.attending) < len(self.configs)

    @property
    def backend(self) -> str:
        """The attention backends' names."""
        return "+".join(dict.fromkeys(config.backend for config in self.attending.values())) or "none"

    @property
    def is_interpreted(self) -> bool:
        return any(config.interpret for config in self.attending.values())

    @functools.cached_property
    def depth(self) -> int:
        """As great as can be, for few tables. Full attention's pages grow with the context, so none may be wasted."""

        def fits(depth: int) -> bool:
            return all(
                -self.sizes[group] % depth <= self.sizes[group] * (_MAX_WASTE if config.sliding_window else 0)
                for group, config in self.attending.items()
            )

        return next(filter(fits, range(max(self.sizes), 0, -1))) if self.borrowed_table is None else sum(self.sizes)

    @functools.cached_property
    def table_groups(self) -> tuple[int, ...]:
        return tuple(group for group in self.attending for _ in range(0, self.sizes[group], self.depth))

    @property
    def windows(self) -> tuple[int | None, ...]:
        """By table."""
        windows = [self.attending[group].sliding_window for group in self.table_groups]
        return tuple(window and window * self.context_size for window in windows)

    def locate(self, group: int, index: Any) -> tuple[Any, Any]:
        """A layer's table, or None if there is only the first; and its place in that table's pages."""
        if self.borrowed_table is not None:
            return self.borrowed_table, sum(self.sizes[:group]) + index
        if len(self.table_groups) == 1:
            return None, index
        return self.table_groups.index(group) + index // self.depth, index % self.depth

    def new_cache(self, num_pages: int, num_slots: int) -> Cache:
        any_attending = next(iter(self.attending.values()), None)
        return Cache(
            None if any_attending is None else PagedCache.zeros(any_attending, num_pages, self.depth),
            {
                group: RecurrentState.zeros(config, self.sizes[group] * num_slots)
                for group, config in enumerate(self.configs)
                if not isinstance(config, AttentionConfig)
            },
        )


class CachedContext(Context):
    """One step of the engine. The metadata's `table_rows` are slots, and so the rows of the first table."""

    cache: Cache

    def __init__(
        self,
        config: ModelConfig,
        groups: CacheGroups,
        cache: Cache,
        metadata: AttentionMetadata,
        positions: jax.Array,
        num_slots: int,
        unroll: bool,
    ) -> None:
        super().__init__(config, positions, cache, unroll)
        self._groups, self._metadata, self._num_slots = groups, metadata, num_slots
        plan: Any = plan_attention if groups.context_size == 1 else functools.partial(plan_interleaved, axis="context")
        self._plans = {group: plan(shape, metadata) for group, shape in groups.attending.items()}

    def attend(self, qkv: jax.Array, layer: int) -> jax.Array:
        group, index = self._place_of(layer)
        (table, index), config = self._groups.locate(group, index), self._groups.attending[group]
        plan, pages = self._plans[group], self.cache.pages
        assert pages is not None
        if table is not None:
            metadata = self._metadata.with_table_rows(self._metadata.table_rows + table * self._num_slots)
            plan = dataclasses.replace(plan, metadata=metadata)
        if self._groups.context_size == 1:
            output, pages, _ = paged_attention(config, qkv, pages, plan, index)
        else:
            output, pages = interleaved_attention(config, qkv, pages, plan, index, "context")
        self.cache = self.cache._replace(pages=pages)
        return output

    def convolve(self, inputs: jax.Array, taps: jax.Array, layer: int) -> jax.Array:
        group, index = self._place_of(layer)
        state = self.cache.states[group]
        outputs, conv = recurrent.convolve(inputs, taps, state.conv, self._metadata, index * self._num_slots)
        self.cache = self.cache._replace(states=self.cache.states | {group: state._replace(conv=conv)})
        return outputs

    def scan(self, inputs: ScanInputs, layer: int) -> jax.Array:
        group, index = self._place_of(layer)
        config, state, first_row = self._groups.configs[group], self.cache.states[group], index * self._num_slots
        outputs, ssm = recurrent.scan(config, inputs, state.ssm, self._metadata, first_row, MAX_RECURRENT_PREFILLS)
        self.cache = self.cache._replace(states=self.cache.states | {group: state._replace(ssm=ssm)})
        return outputs
