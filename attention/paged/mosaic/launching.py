"""What prefill and decode do around their kernel, on any card."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax

from ...metadata import AttentionMetadata
from ..backend import AttentionPlan, QueryBuffer
from ..cache import PagedCache
from ..config import AttentionConfig
from ..grids import DecodeGrid, Grid, PrefillGrid
from ..tasks import KernelInputs
from ..work import KernelWork, plan_kernel_work
from .merge_kernel import merge, partial_shapes


class TaskSize(Protocol):
    """The size of a kernel's tasks."""

    @property
    def tokens(self) -> int: ...  # at most

    @property
    def heads(self) -> int: ...

    @property
    def blocks_per_sm(self) -> int: ...


class Launch[Shape](Protocol):
    def __call__(
        self,
        config: AttentionConfig,
        shape: Shape,
        grid: Grid,
        batch: KernelInputs,
        buffer: QueryBuffer,  # refs, updated in place
        partial_types: QueryBuffer | None,  # None: this is prefill, which splits no context
        /,
        starts_next: bool,  # only if decode or merge follows, so that no kernel of XLA's reads these results
    ) -> QueryBuffer:
        """Launches the prefill or the decode kernel, and returns any partial results."""


@dataclasses.dataclass(frozen=True)
class Launcher[Shape: TaskSize]:
    """Implements the methods of `AttentionKernels` that attend, for one persistent kernel."""

    prefill_shape: Callable[[AttentionConfig, AttentionMetadata], Shape]
    decode_shape: Callable[[AttentionConfig, AttentionMetadata], Shape]
    launch: Launch[Shape]

    def plan_work(self, config: AttentionConfig, metadata: AttentionMetadata) -> KernelWork:
        num_partitions = self._decode_grid(config, metadata).num_partitions if metadata.decode_query_len else 0
        return plan_kernel_work(config, metadata, self.prefill_shape(config, metadata).tokens, num_partitions)

    def prefill(
        self,
        config: AttentionConfig,
        buffer: QueryBuffer,
        cache: PagedCache,
        plan: AttentionPlan,
        first_page: jax.Array,
        sinks: jax.Array | None = None,
    ) -> QueryBuffer:
        shape = self.prefill_shape(config, plan.metadata)
        grid = PrefillGrid.fit(shape.blocks_per_sm * config.num_sms, config.num_heads // shape.heads, plan.work.prefill)
        refs = jax.tree.map(jax.new_ref, buffer)
        batch = KernelInputs.of(cache, plan, first_page, plan.work.prefill, sinks)
        self.launch(config, shape, grid, batch, refs, None, starts_next=plan.metadata.decode_query_len > 0)
        return jax.tree.map(jax.freeze, refs)

    def decode(
        self,
        config: AttentionConfig,
        buffer: QueryBuffer,
        cache: PagedCache,
        plan: AttentionPlan,
        first_page: jax.Array,
        sinks: jax.Array | None = None,
    ) -> QueryBuffer:
        shape = self.decode_shape(config, plan.metadata)
        grid = self._decode_grid(config, plan.metadata)
        refs = jax.tree.map(jax.new_ref, buffer)
        batch = KernelInputs.of(cache, plan, first_page, plan.work.decode, sinks)
        partial_types = partial_shapes(config, plan.metadata, grid.num_partitions)
        partials = self.launch(config, shape, grid, batch, refs, partial_types, starts_next=True)
        merge(config, refs, partials, plan, grid.num_partitions)
        return jax.tree.map(jax.freeze, refs)

    def _decode_grid(self, config: AttentionConfig, metadata: AttentionMetadata) -> DecodeGrid:
        shape = self.decode_shape(config, metadata)
        return DecodeGrid.fit(shape.blocks_per_sm * config.num_sms, config.num_heads // shape.heads)
