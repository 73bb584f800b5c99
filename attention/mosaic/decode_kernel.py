"""Attention for the real requests whose `is_prefilling` is false.

One block takes one request and one KV head. The rows of its tile are that head's query group, token after token, so
keys and values are read once for the whole group. A group too large for one tile is split over blocks. Queries pass
through untiled shared memory, because TMA can't fill swizzled rows in counts like 3.

Barriers: each token's queries are awaited on `loaded` before the next are requested. One `commit_smem` orders the
swizzled copy before the first wgmma, and another orders the results before the stores, which are awaited. See
context.py for the loop over pages.
"""

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..cache import PagedCache
from ..metadata import AttentionMetadata
from .compat import Ref, interpreter, store_untiled
from .context import TILE_LEN, Batch, Ring, attend_context
from .tiles import ROWS, indices, load_untiled, swizzled, untiled


def decode(
    queries: jax.Array, cache: PagedCache, metadata: AttentionMetadata, layer: jax.Array, interpret: bool
) -> jax.Array:
    _, heads, head_dim = queries.shape
    group = heads // cache.num_kv_heads
    block_heads = max(n for n in range(1, ROWS // metadata.decode_query_len + 1) if group % n == 0)
    rows_ref = jax.new_ref(queries)

    def decode_kernel(batch: Batch, staging_smem: Ref, queries_smem: Ref, loaded: Ref, ring: Ring) -> None:
        req, first_head = lax.axis_index("req"), lax.axis_index("heads") * block_heads
        start = batch.query_starts[req]
        query_len = batch.query_starts[req + 1] - start

        def in_global(token: jax.Array) -> Ref:
            return rows_ref.at[start + token, pl.ds(first_head, block_heads)]

        def in_shared(token: jax.Array) -> Ref:
            return staging_smem.at[pl.ds(token * block_heads, block_heads)]

        @pl.when((query_len > 0) & (batch.is_prefilling[req] == 0))
        def attend_request() -> None:
            @pl.loop(0, query_len)
            def load(token: jax.Array) -> None:
                plgpu.copy_gmem_to_smem(in_global(token), in_shared(token), loaded)
                plgpu.barrier_wait(loaded)

            queries_smem[...] = load_untiled(staging_smem)
            plgpu.commit_smem()

            seq_len = batch.seq_lens[req]
            positions = lax.div(indices((ROWS, TILE_LEN), 0), block_heads) + (seq_len - query_len)
            results = attend_context(queries_smem, positions, seq_len, req, first_head // group, batch, ring)

            store_untiled(staging_smem, results.astype(queries.dtype))
            plgpu.commit_smem()
            pl.loop(0, query_len)(lambda token: plgpu.copy_smem_to_gmem(in_shared(token), in_global(token)))
            plgpu.wait_smem_to_gmem(0)

    tile = (ROWS, head_dim), queries.dtype
    plgpu.kernel(
        decode_kernel,
        grid=(metadata.num_reqs, heads // block_heads),
        grid_names=("req", "heads"),
        scratch_types=[untiled(*tile), swizzled(*tile), plgpu.Barrier(), Ring.scratch(cache)],
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpreter(interpret),
    )(Batch.of(cache, metadata, layer))
    return jax.freeze(rows_ref)
