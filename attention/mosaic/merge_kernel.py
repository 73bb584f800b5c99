"""Joins the partial results of a split context, weighted by their log-sum-exps.

One block takes one head of one request. Its partial results are the rows of a tile, so they are all read at once.

Barriers: none, as there is one warpgroup and no asynchronous copy. No two blocks write the same row.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..backend import Plan, Rows
from ..blocks import NO_PEAK, Ref
from ..config import AttentionConfig
from ..metadata import AttentionMetadata
from ..work import Merges, max_partials, max_splits
from .compat import interpreter, store_any
from .layouts import PER_ROW, ROWS, across_columns, across_rows, indices, load_any, round_up, row_addressable

_COLUMNS = 32


def merge(config: AttentionConfig, rows: Rows, partials: Rows, plan: Plan) -> None:
    """`rows` holds refs, and `partials` is [partial_capacity, tokens, heads, ...]."""
    shape = round_up(max_splits(config), ROWS), _COLUMNS

    def merge_kernel(partials: Rows, merges: Merges, query_starts: Ref, lse_smem: Ref) -> None:
        item, head = lax.axis_index("item"), lax.axis_index("head")
        req, first, count = (field[item] for field in merges)
        start = query_starts[req]

        @pl.loop(0, jnp.where(count > 0, query_starts[req + 1] - start, 0))
        def merge_token(token: jax.Array) -> None:
            # The tile stays inside the buffer, and so holds other requests' rows, and unwritten ones.
            top = jnp.minimum(first, partials.values.shape[0] - shape[0])
            partial = indices(shape, 0) + top
            is_ours = (partial >= first) & (partial < first + count)
            assert partials.lse is not None
            lse = across_columns(load_any(partials.lse.at[pl.ds(top, shape[0]), token, head], PER_ROW), shape)
            lse = jnp.where(is_ours, lse, NO_PEAK)
            peak = lse.max(axis=0)  # the same in every column
            weights = jnp.exp(lse - across_rows(peak, shape))
            total = weights.sum(axis=0)
            for column in range(0, config.head_dim, _COLUMNS):
                columns = pl.ds(column, _COLUMNS)
                values = load_any(partials.values.at[pl.ds(top, shape[0]), token, head, columns])
                merged = jnp.where(is_ours, values.astype(jnp.float32) * weights, 0).sum(axis=0) / total
                store_any(rows.values.at[start + token, head, columns], merged.astype(config.dtype))
            if rows.lse is not None:
                store_any(lse_smem, peak + jnp.log(total))
                rows.lse[start + token, head] = lse_smem[0]

    plgpu.kernel(
        merge_kernel,
        grid=(len(plan.work.merges.reqs), config.num_heads),
        grid_names=("item", "head"),
        scratch_types=[row_addressable((_COLUMNS,), jnp.float32)],
        interpret=interpreter(config.interpret),
    )(partials, plan.work.merges, plan.metadata.query_starts)


def partial_capacity(config: AttentionConfig, metadata: AttentionMetadata) -> int:
    """At least one of the kernel's tiles."""
    return max(max_partials(config, metadata), round_up(max_splits(config), ROWS))
