"""Where each layer's cache lies: in which pages, through which page table, or in a request's slot."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ...attention import AttentionConfig, PagedCache
from ...attention.paged.context_parallel import kernel_config
from ...models.cache_spec import (
    CacheSpec,
    CrossCacheSpec,
    EncoderOnlyCacheSpec,
    PagedCacheSpec,
    RecurrentCacheSpec,
    StateSpec,
)
from ...models.config import ModelConfig

MAX_RECURRENT_PREFILLS = 16  # in one step; a scan pays for each, whether it is there or not
_MAX_WASTE = 0.2  # the fraction of a sliding group's pages that may go unused
_ATTENDING = PagedCacheSpec, CrossCacheSpec, EncoderOnlyCacheSpec

type BackendChoice = Callable[[AttentionConfig], AttentionConfig]
type PagePool = dict[str, jax.Array]  # by the name of a part of the cache specs, [layers * pages, *its shape]
type RecurrentStates = dict[int, dict[str, jax.Array]]  # by recurrent group and by name, [layers * slots, ...]


class Cache(NamedTuple):
    """What the layers keep between steps: attention's pages and recurrent state."""

    pages: PagePool  # empty in a model without attention
    states: RecurrentStates
    draft_pages: PagePool | None = None  # a draft model's, under the same page ids; None without one


class BorrowedTable(NamedTuple):
    """The target's page table, through which a draft model finds the pages of all its layers."""

    table: int
    stride: int


class PageLocation(NamedTuple):
    table: Any  # the page table's index; None if the model has only one
    first_page: Any  # what to add to the table's entries, in the pool as the layer's group sees it


@dataclasses.dataclass(frozen=True)
class CacheGroups:
    """The layout of a model's cache. Layers with equal cache specs form a group.

    All paged groups share one pool, so that memory goes where the requests need it. That takes pages of one size. So
    the pool is [depth, pages] cells, and each group is cut into page tables whose layers fill `depth` cells.

    The pool has an array for each part that the specs name, such as keys and values, and all are laid out alike.

    A cell holds one layer's page. Where groups differ in KV heads or head size, it holds `stride` layers of a narrower
    group, which sees the same memory as that many times more pages. Its table's entries are multiplied to match.

    For example, 4 full and 8 sliding layers with equal heads make three tables of depth 4. If the sliding layers' heads
    are half as wide, their stride is 2, and all 8 fit one table.

    Cross-attention has the layers and the heads of the decoder's own, so its pages are like those of the one table.
    """

    specs: tuple[CacheSpec, ...]  # with page size and backend
    sizes: tuple[int, ...]  # each group's number of layers
    context_size: int = 1  # devices that a context is dealt out among; the specs are those of their kernels
    borrowed: BorrowedTable | None = None  # None: the model has tables of its own

    @classmethod
    def of(
        cls, config: ModelConfig, page_size: int, choose_backend: BackendChoice, context_size: int = 1
    ) -> "CacheGroups":
        def with_backend(spec: CacheSpec) -> CacheSpec:
            if not isinstance(spec, _ATTENDING):
                return spec
            attention = dataclasses.replace(spec.attention, page_size=page_size)
            if context_size > 1:
                attention = kernel_config(attention, context_size)
            return dataclasses.replace(spec, attention=choose_backend(attention))

        groups = config.cache_groups
        return cls(tuple(map(with_backend, groups.kinds)), tuple(map(len, groups.members)), context_size)

    @functools.cached_property
    def paged(self) -> dict[int, PagedCacheSpec]:
        return {group: spec for group, spec in enumerate(self.specs) if isinstance(spec, PagedCacheSpec)}

    @functools.cached_property
    def recurrent(self) -> dict[int, RecurrentCacheSpec]:
        return {group: spec for group, spec in enumerate(self.specs) if isinstance(spec, RecurrentCacheSpec)}

    @functools.cached_property
    def cross(self) -> CrossCacheSpec | None:
        return next((spec for spec in self.specs if isinstance(spec, CrossCacheSpec)), None)

    @functools.cached_property
    def encoder_only(self) -> EncoderOnlyCacheSpec | None:
        """The spec of a bidirectional model's only group, or None for any other model."""
        return next((spec for spec in self.specs if isinstance(spec, EncoderOnlyCacheSpec)), None)

    @property
    def attentions(self) -> list[AttentionConfig]:
        return [spec.attention for spec in self.specs if isinstance(spec, _ATTENDING)]

    @property
    def is_recurrent(self) -> bool:
        return bool(self.recurrent)

    @property
    def backend(self) -> str:
        """The attention backends' names."""
        return "+".join(dict.fromkeys(attention.backend for attention in self.attentions)) or "none"

    @property
    def is_interpreted(self) -> bool:
        return any(attention.interpret for attention in self.attentions)

    @functools.cached_property
    def strides(self) -> dict[int, int]:
        """For each paged group, how many of its layers a cell holds."""
        if self.borrowed is not None:
            return dict.fromkeys(self.paged, self.borrowed.stride)
        page_sizes = {group: sum(_part_sizes(spec).values()) for group, spec in self.paged.items()}
        cell_size = math.lcm(*page_sizes.values())
        strides = {group: cell_size // size for group, size in page_sizes.items()}
        cells = [_part_sizes(spec, strides[group]) for group, spec in self.paged.items()]
        if any(cell != cells[0] for cell in cells):
            raise ValueError(f"layers share one pool, so their pages need the same parts in one ratio, not {cells}")
        return strides

    @functools.cached_property
    def depth(self) -> int:
        """The pool's depth: the greatest that fills full attention's tables and nearly fills the others, or 1."""
        if self.borrowed is not None:
            return -(-sum(self.sizes) // self.borrowed.stride)

        def wastes_little(group: int, depth: int) -> bool:
            num_unused = -self.sizes[group] % (depth * self.strides[group])
            return num_unused <= self.sizes[group] * (_MAX_WASTE if self.paged[group].sliding_window else 0)

        depths = range(max(self.sizes), 1, -1)
        return next((depth for depth in depths if all(wastes_little(group, depth) for group in self.paged)), 1)

    @functools.cached_property
    def table_groups(self) -> tuple[int, ...]:
        """Each table's group."""
        return tuple(
            group for group, stride in self.strides.items() for _ in range(0, self.sizes[group], self.depth * stride)
        )

    @property
    def table_strides(self) -> tuple[int, ...]:
        return tuple(self.strides[group] for group in self.table_groups)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each table's sliding window, or None where it keeps the whole context."""
        windows = [self.paged[group].sliding_window for group in self.table_groups]
        return tuple(window and window * self.context_size for window in windows)

    def locate(self, group: int, index: Any, pool_len: int) -> PageLocation:
        """Finds the pages of a group's layer. `pool_len` is the number of pages that the group sees."""
        stride = self.strides[group]
        table = None
        if self.borrowed is not None:
            table = self.borrowed.table
            index += sum(self.sizes[:group])
        elif len(self.table_groups) > 1:
            layers_per_table = self.depth * stride
            table = self.table_groups.index(group) + index // layers_per_table
            index %= layers_per_table
        cell_row, place_in_cell = divmod(index, stride) if stride > 1 else (index, 0)
        return PageLocation(table, cell_row * (pool_len // self.depth) + place_in_cell)

    def cross_cache(self, pool: PagePool) -> PagedCache:
        """Returns the pool as cross-attention sees it."""
        return PagedCache(**pool, num_layers=self.depth)

    def cache_shapes(self, num_pages: int, num_slots: int) -> Cache:
        """Returns the shapes to allocate. The pool has those that the first paged group sees."""
        pool = {}
        if self.paged:
            first, spec = next(iter(self.paged.items()))
            pool = _shapes(spec.parts, self.depth * self.strides[first] * num_pages)
        return Cache(pool, self.state_shapes(num_slots))

    def state_shapes(self, num_slots: int) -> RecurrentStates:
        return {group: _shapes(spec.states, self.sizes[group] * num_slots) for group, spec in self.recurrent.items()}


def as_pool(cache: PagedCache) -> PagePool:
    return {"keys": cache.keys, "values": cache.values}


def _shapes(parts: tuple[StateSpec, ...], length: int) -> dict[str, Any]:
    return {part.name: jax.ShapeDtypeStruct((length, *part.shape), part.dtype) for part in parts}


def _part_sizes(spec: PagedCacheSpec, num_pages: int = 1) -> dict[str, int]:
    return {part.name: num_pages * math.prod(part.shape) for part in spec.parts}
