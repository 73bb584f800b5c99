"""Reads a block's tasks from the lists of work, inside a kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ..kernels.pallas import Ref
from .backend import AttentionPlan
from .cache import PagedCache
from .config import AttentionConfig
from .grids import Grid
from .work import WHOLE, DecodeWork, PrefillWork, window_start


class KernelInputs(NamedTuple):
    """An attention kernel's inputs: arrays outside it, and refs to global memory inside."""

    keys: Ref
    values: Ref
    first_page: Ref
    page_table: Ref
    table_rows: Ref
    query_starts: Ref
    context_lens: Ref
    is_prefilling: Ref
    work: PrefillWork | DecodeWork
    sinks: Ref | None

    @classmethod
    def of(
        cls,
        cache: PagedCache,
        plan: AttentionPlan,
        first_page: jax.Array,
        work: PrefillWork | DecodeWork,
        sinks: jax.Array | None,
    ) -> "KernelInputs":
        metadata = plan.metadata
        return cls(
            cache.keys,
            cache.values,
            first_page[None],
            metadata.page_table,
            metadata.table_rows,
            metadata.query_starts,
            metadata.context_lens,
            plan.work.is_prefilling,
            work,
            sinks,
        )


class Task(NamedTuple):
    """Some tokens of one request against some of its context, for a group of heads. All fields are scalars."""

    head_group: jax.Array
    table_row: jax.Array
    first_token: jax.Array
    num_tokens: jax.Array
    first_position: jax.Array  # without a causal mask, the tokens count as the last of the request's context
    context_start: jax.Array  # slots outside [context_start, context_end) may hold NaN, or have no page
    context_end: jax.Array
    partial: jax.Array | int  # or WHOLE

    @property
    def counts_sinks(self) -> jax.Array:
        """Whether the task adds the sinks. Only a context's last split does, so the merge needn't know of them."""
        return self.context_end == self.first_position + self.num_tokens


def for_each_task(
    config: AttentionConfig, inputs: KernelInputs, grid: Grid, block: jax.Array, perform: Callable[[Task], None]
) -> None:
    """Runs a block's tasks. Prefill computes only where `is_prefilling` is true, and decode only where it is false."""
    work: Any = inputs.work
    is_prefill = isinstance(work, PrefillWork)

    @pl.loop(*grid.turns(work, block))
    def take_turn(turn: jax.Array) -> None:
        entry, head_group = grid.take(block, turn)
        req = (work.blocks if is_prefill else work).reqs[entry]
        task = _read_task(config, inputs, entry, req, head_group)
        pl.when(inputs.is_prefilling[req] == int(is_prefill))(lambda: perform(task))


def _read_task(
    config: AttentionConfig, inputs: KernelInputs, entry: jax.Array, req: jax.Array, head_group: jax.Array
) -> Task:
    work = inputs.work
    first_token = inputs.query_starts[req]
    num_tokens = inputs.query_starts[req + 1] - first_token
    first_position = inputs.context_lens[req] - num_tokens
    partial: jax.Array | int = WHOLE
    if isinstance(work, DecodeWork):
        context_start = work.starts[entry]
        context_end = work.ends[entry]
        partial = work.partials[entry]
    else:
        offset = work.blocks.offsets[entry]
        num_tokens = work.blocks.counts[entry]
        first_token += offset
        first_position = first_position + offset if config.is_causal else inputs.context_lens[req] - num_tokens
        context_start = window_start(config, first_position)
        context_end = first_position + num_tokens
    table_row = inputs.table_rows[req]
    return Task(head_group, table_row, first_token, num_tokens, first_position, context_start, context_end, partial)


class TileRange(NamedTuple):
    """The context's tiles that a task visits. Those in [clear_start, clear_end) need no mask."""

    start: jax.Array
    clear_start: jax.Array
    clear_end: jax.Array
    end: jax.Array


def tile_range(config: AttentionConfig, task: Task, tile_len: int) -> TileRange:
    def tiles_under(position: jax.Array, round_up: bool = False) -> jax.Array:
        return lax.div(position + (tile_len - 1) * round_up, jnp.int32(tile_len))

    start = tiles_under(task.context_start)
    end = tiles_under(task.context_end, round_up=True)
    latest_start = window_start(config, task.first_position + task.num_tokens - 1)
    clear_start = jnp.minimum(jnp.maximum(tiles_under(latest_start, round_up=True), start), end)
    earliest_end = task.first_position + 1 if config.is_causal else task.context_end
    clear_end = jnp.minimum(jnp.maximum(tiles_under(earliest_end), clear_start), end)
    return TileRange(start, clear_start, clear_end, end)
