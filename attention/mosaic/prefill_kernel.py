"""Attention for the requests whose `is_prefilling` is true.

One block owns one head of an aligned tile of ROWS tokens, because TMA can't start swizzled rows at a ragged offset.
It visits each prefilling request that reaches into the tile, and replaces that request's rows with their results.

Barriers: the tile is awaited on `loaded` before the first request. `commit_smem` follows each replacement, and orders
it before the next request's wgmma and before the store. See context.py for the loop over pages.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..cache import PagedCache
from ..metadata import AttentionMetadata
from .compat import Ref, interpreter
from .context import TILE_LEN, Batch, Ring, attend_context
from .tiles import MATRIX, ROWS, indices, round_up, swizzled


def prefill(
    queries: jax.Array, cache: PagedCache, metadata: AttentionMetadata, layer: jax.Array, interpret: bool
) -> jax.Array:
    num_tokens, heads, head_dim = queries.shape
    group, num_tiles = heads // cache.num_kv_heads, round_up(num_tokens, ROWS) // ROWS
    rows_ref = jax.new_ref(jnp.pad(queries, ((0, -num_tokens % ROWS), (0, 0), (0, 0))))

    def prefill_kernel(batch: Batch, token_reqs_ref: Ref, tile_smem: Ref, loaded: Ref, ring: Ring) -> None:
        # Late tiles have the longest contexts, so they start first.
        tile_start, head = (num_tiles - 1 - lax.axis_index("tile")) * ROWS, lax.axis_index("head")
        tile_end = jnp.minimum(tile_start + ROWS, batch.query_starts[metadata.num_reqs])
        tile_ref = rows_ref.at[pl.ds(tile_start, ROWS), head]

        def attend_request(req: jax.Array) -> None:
            start, end = batch.query_starts[req], batch.query_starts[req + 1]
            to_position = batch.seq_lens[req] - end
            positions = indices((ROWS, TILE_LEN), 0) + (tile_start + to_position)
            context_len = jnp.minimum(end, tile_end) + to_position
            results = attend_context(tile_smem, positions, context_len, req, head // group, batch, ring)
            token = indices(results.shape, 0) + tile_start
            others = plgpu.load(tile_smem, layout=MATRIX)
            tile_smem[...] = jnp.where((token >= start) & (token < end), results.astype(others.dtype), others)
            plgpu.commit_smem()

        @pl.when(tile_start < tile_end)
        def attend_tile() -> None:
            plgpu.copy_gmem_to_smem(tile_ref, tile_smem, loaded)
            plgpu.barrier_wait(loaded)

            @pl.loop(token_reqs_ref[tile_start], token_reqs_ref[tile_end - 1] + 1)
            def visit(req: jax.Array) -> None:
                pl.when(batch.is_prefilling[req] != 0)(lambda: attend_request(req))

            plgpu.copy_smem_to_gmem(tile_smem, tile_ref)
            plgpu.wait_smem_to_gmem(0)

    plgpu.kernel(
        prefill_kernel,
        grid=(num_tiles, heads),
        grid_names=("tile", "head"),
        scratch_types=[swizzled((ROWS, head_dim), queries.dtype), plgpu.Barrier(), Ring.scratch(cache)],
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpreter(interpret),
    )(Batch.of(cache, metadata, layer), metadata.token_reqs)
    return jax.freeze(rows_ref)[:num_tokens]
