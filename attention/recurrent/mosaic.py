"""The scan for Hopper GPUs: decode in Pallas's Mosaic GPU dialect, and prefill with the Triton backend's kernels.

Decode reads each request's state once and writes it once, in place. A block takes 64 rows of one head's state. TMA
brings them into shared memory, and takes them back from there. Several blocks fit an SM, so one's copies cover
another's arithmetic.

Barriers: the load arrives on `loaded`, which is awaited before the buffer is read. `commit_smem` orders the new state
before its store. That store is awaited before the next request's load refills the buffer, and before the block ends.
No two blocks touch the same rows of a state, or of the values.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..kernels.mosaic import (
    PER_COLUMN,
    PER_ROW,
    ROWS,
    across_columns,
    across_rows,
    await_prior_kernel,
    interpreter,
    load_any,
    store_any,
    swizzled,
)
from ..kernels.pallas import Ref
from . import triton
from .config import ScanShape
from .work import LayerScan, Runs, ScanTokens, blocks_per_part, for_each_run

TILE_COLUMNS = 32  # float32 numbers in the 128 bytes of a swizzle

prefill = triton.prefill


def unsupported_reason(shape: ScanShape, capability: str | None) -> str | None:
    if shape.value_dim % ROWS or shape.key_dim % TILE_COLUMNS:
        return f"takes states in multiples of {ROWS} by {TILE_COLUMNS}, not {shape.value_dim} by {shape.key_dim}"
    return triton.unsupported_reason(shape, capability)


def decode(layer: LayerScan, decodes: Runs) -> tuple[jax.Array, jax.Array]:
    shape, backend, tokens, pool, first_row = layer
    parts_per_head = shape.value_dim // ROWS
    num_parts = shape.num_heads * parts_per_head
    stride = blocks_per_part(decodes, num_parts)
    part_shape = ROWS, shape.key_dim
    buffer_ref = jax.new_ref(tokens.values)
    pool_ref = jax.new_ref(pool)

    def scan_decode_kernel(refs: ScanTokens, runs: Runs, first_row_ref: Ref, smem: Ref, loaded: Ref) -> None:
        await_prior_kernel(backend.interpret)
        head = lax.div(lax.axis_index("part"), parts_per_head)
        group = lax.div(head, shape.group_size)
        rows = pl.ds(lax.rem(lax.axis_index("part"), parts_per_head) * ROWS, ROWS)

        def step(run: Runs) -> None:
            token = run.first_token
            state_ref = pool_ref.at[first_row_ref[0] + run.slot, head, rows]
            values_ref = buffer_ref.at[token, head, rows]
            plgpu.copy_gmem_to_smem(state_ref, smem, loaded)
            keys = across_rows(load_any(refs.keys.at[token, group], PER_COLUMN), part_shape)
            queries = across_rows(load_any(refs.queries.at[token, group], PER_COLUMN), part_shape)
            update = load_any(values_ref, PER_ROW)
            decay = jnp.exp(refs.log_decay[token, head])
            beta = None if refs.beta is None else refs.beta[token, head]

            plgpu.barrier_wait(loaded)
            has_state = jnp.full(part_shape, run.has_state) > 0
            state = jnp.where(has_state, decay * smem[...], 0.0)
            if beta is not None:
                update = beta * (update - (state * keys).sum(axis=1))
            state += across_columns(update, part_shape) * keys
            smem[...] = state
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem, state_ref)
            store_any(values_ref, (state * queries).sum(axis=1))
            plgpu.wait_smem_to_gmem(0)

        for_each_run(runs, lax.axis_index("run"), stride, step)

    plgpu.kernel(
        scan_decode_kernel,
        grid=(stride, num_parts),
        grid_names=("run", "part"),
        scratch_types=[swizzled(part_shape, jnp.float32, TILE_COLUMNS), plgpu.Barrier()],
        interpret=interpreter(backend.interpret),
    )(tokens._replace(values=None), decodes, first_row[None])
    return jax.freeze(buffer_ref), jax.freeze(pool_ref)
