"""Joins the partial results of a split context, weighted by their log-sum-exps.

One block takes one head of one request, with a thread for each column. So no thread needs another's values, and a
block is small enough for all of them to run at once.

Barriers: a head that isn't a multiple of 128 columns leaves through shared memory. `commit_smem` orders it before its
store, which is awaited before the next token. No two blocks write the same row.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...kernels.mosaic import THREADS, await_prior_kernel, interpreter, row_addressable, strided
from ...kernels.pallas import Ref, round_up
from ...metadata import AttentionMetadata
from ..backend import AttentionPlan, QueryBuffer
from ..config import AttentionConfig
from ..tasks import INITIAL_ROW_MAX
from ..work import Merges, max_partials

# A turn issues all its loads at once. These bounds keep turns few where a request can have many splits, and registers
# few where it can't.
_WANTED_TURNS = 3
_MAX_PARTIALS_AT_ONCE = 32

# [width] weighted values, their highest log-sum-exp, and the sum of their weights.
type Sums = tuple[jax.Array, jax.Array, jax.Array]


def partial_shapes(
    config: AttentionConfig, metadata: AttentionMetadata, num_partitions: int
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Returns the shapes of the partial values and of their log-sum-exps.

    Some entries are spare, since a load of 128 columns may pass its head's end.
    """
    overhang = round_up(config.head_dim, THREADS) - config.head_dim
    spare = max(1, pl.cdiv(overhang, config.num_heads * config.head_dim))
    shape = max_partials(metadata, num_partitions) + spare, metadata.decode_query_len, config.num_heads
    return jax.ShapeDtypeStruct((*shape, config.head_dim), config.dtype), jax.ShapeDtypeStruct(shape, jnp.float32)


def merge(
    config: AttentionConfig, buffer: QueryBuffer, partials: QueryBuffer, plan: AttentionPlan, num_partitions: int
) -> None:
    """Writes the merged results to the refs in `buffer`. `partials` has the shapes from `partial_shapes`."""
    width = round_up(config.head_dim, THREADS)
    layout = strided(width)
    at_once = min(pl.cdiv(num_partitions, _WANTED_TURNS), _MAX_PARTIALS_AT_ONCE)
    rows_per_partial = plan.metadata.decode_query_len * config.num_heads

    def add_partials(flat: QueryBuffer, first_row: jax.Array, count: jax.Array, turn: jax.Array, sums: Sums) -> Sums:
        assert flat.lse is not None
        weighted, row_max, row_sum = sums
        lses = []
        values = []
        for offset in range(at_once):
            index = turn * at_once + offset
            row = first_row + jnp.minimum(index, count - 1) * rows_per_partial  # the last again, with no weight
            lses.append(jnp.where(index < count, flat.lse[row], -jnp.inf))
            columns = flat.data.at[pl.ds(row * config.head_dim, width)]
            values.append(plgpu.load(columns, layout=layout, optimized=False))
        new_row_max = functools.reduce(jnp.maximum, lses, row_max)
        decay = jnp.exp(row_max - new_row_max)
        weighted *= decay
        row_sum *= decay
        for lse, value in zip(lses, values, strict=True):
            weight = jnp.exp(lse - new_row_max)
            weighted += weight * value.astype(jnp.float32)
            row_sum += weight
        return weighted, new_row_max, row_sum

    def store(target: Ref, merged: jax.Array, smem: Ref) -> None:
        if width == config.head_dim:
            target[...] = merged
            return
        smem[...] = merged
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem.at[pl.ds(0, config.head_dim)], target)
        plgpu.wait_smem_to_gmem(0)

    def merge_kernel(flat: QueryBuffer, merges: Merges, query_starts: Ref, smem: Ref) -> None:
        await_prior_kernel(config.interpret)
        head = lax.axis_index("head")
        req, first_partial, count = (field[lax.axis_index("merge")] for field in merges)
        first_token = query_starts[req]

        @pl.loop(0, jnp.where(count > 0, query_starts[req + 1] - first_token, 0))
        def merge_token(token: jax.Array) -> None:
            first_row = first_partial * rows_per_partial + token * config.num_heads + head
            empty = (
                plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout),
                jnp.float32(INITIAL_ROW_MAX),
                jnp.float32(0),
            )
            add = functools.partial(add_partials, flat, first_row, count)
            weighted, row_max, row_sum = lax.fori_loop(0, pl.cdiv(count, at_once), add, empty)
            store(buffer.data.at[first_token + token, head], (weighted / row_sum).astype(config.dtype), smem)
            if buffer.lse is not None:
                buffer.lse[first_token + token, head] = row_max + jnp.log(row_sum)

    plgpu.kernel(
        merge_kernel,
        grid=(len(plan.work.merges.reqs), config.num_heads),
        grid_names=("merge", "head"),
        scratch_types=[row_addressable((width,), config.dtype)],
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpreter(config.interpret),
    )(jax.tree.map(jnp.ravel, partials), plan.work.merges, plan.metadata.query_starts)
