"""Joins the partial results of a split context, weighted by their log-sum-exps.

One block takes one head of one request, with a thread for each column. So no thread needs another's values, the kernel
has no barriers, and a block is small enough for all of them to run at once. No two blocks write the same row.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ...kernels.pallas import Ref
from ...kernels.warpgroup import Warpgroup, launch
from ...metadata import AttentionMetadata
from ..backend import AttentionPlan, QueryBuffer
from ..config import AttentionConfig
from ..work import Merges, max_partials
from .softmax import INITIAL_ROW_MAX

# A turn issues all its loads at once. These bounds keep turns few where a request can have many splits, and registers
# few where it can't.
_WANTED_TURNS = 3
_MAX_PARTIALS_AT_ONCE = 32

# [head_dim] weighted values, their highest log-sum-exp, and the sum of their weights.
type Sums = tuple[jax.Array, jax.Array, jax.Array]


def partial_shapes(config: AttentionConfig, metadata: AttentionMetadata, num_partitions: int) -> QueryBuffer:
    """Returns the shapes of the partial values and of their log-sum-exps."""
    shape = max_partials(metadata, num_partitions), metadata.decode_query_len, config.num_heads
    values = jax.ShapeDtypeStruct((*shape, config.head_dim), config.dtype)
    return QueryBuffer(values, jax.ShapeDtypeStruct(shape, jnp.float32))


def merge(
    config: AttentionConfig, buffer: QueryBuffer, partials: QueryBuffer, plan: AttentionPlan, num_partitions: int
) -> None:
    """Writes the merged results to the refs in `buffer`. `partials` has the shapes from `partial_shapes`."""
    at_once = min(pl.cdiv(num_partitions, _WANTED_TURNS), _MAX_PARTIALS_AT_ONCE)

    def merge_kernel(warpgroup: Warpgroup, inputs: tuple[QueryBuffer, Merges, Ref], *_: None) -> None:
        (partial_values, partial_lses), merges, query_starts = inputs
        entry, head = warpgroup.block
        req, first_partial, count = (field[entry] for field in merges)
        first_token = query_starts[req]
        columns = warpgroup.vector(config.head_dim)
        is_column = columns.indices() < config.head_dim

        def add_partials(token: jax.Array, turn: jax.Array, sums: Sums) -> Sums:
            assert partial_lses is not None
            weighted, row_max, row_sum = sums
            lses = []
            values = []
            for offset in range(at_once):
                index = turn * at_once + offset
                place = first_partial + jnp.minimum(index, count - 1), token, head  # the last again, with no weight
                lses.append(jnp.where(index < count, partial_lses[place], -jnp.inf))
                values.append(columns.gather(partial_values, (*place, 0), is_column))
            new_row_max = functools.reduce(jnp.maximum, lses, row_max)
            decay = jnp.exp(row_max - new_row_max)
            weighted *= decay
            row_sum *= decay
            for lse, value in zip(lses, values, strict=True):
                weight = jnp.exp(lse - new_row_max)
                weighted += weight * value.astype(jnp.float32)
                row_sum += weight
            return weighted, new_row_max, row_sum

        @pl.loop(0, jnp.where(count > 0, query_starts[req + 1] - first_token, 0))
        def merge_token(token: jax.Array) -> None:
            empty = columns.filled(0), jnp.float32(INITIAL_ROW_MAX), jnp.float32(0)
            add = functools.partial(add_partials, token)
            weighted, row_max, row_sum = lax.fori_loop(0, pl.cdiv(count, at_once), add, empty)
            columns.scatter(buffer.data, (first_token + token, head, 0), weighted / row_sum, is_column)
            if buffer.lse is not None:
                buffer.lse[first_token + token, head] = row_max + jnp.log(row_sum)

    merges = plan.work.merges
    inputs = partials, merges, plan.metadata.query_starts
    launch(merge_kernel, config.target, (len(merges.reqs), config.num_heads), inputs)
