"""Prefill's second kernel. A block walks one request's chunks, with 64 rows of one head's state in its registers.

The state stays in float32, and is rounded only as an operand. It is every product's left operand or its sums, so tokens
are the columns of the results, and all that comes from memory is a right operand.

Barriers. Chunk c's queries, keys and decays live in stage c % 2. There is room for only one stage of the rest.
- A request starts with a `sync`, since other warps may still read the last one's chunk, and then copies its first.
- Chunk c awaits its queries and keys, and calls `sync_operands`. All warps are then done with chunk c - 1. It starts
  two groups of copies: the rest of its own, and the next chunk's queries and keys.
- After the products with the state, it awaits the first of those groups and calls `sync_operands` again.
- A value is read and then replaced by one thread, and no two blocks touch the same rows of a state or of the values.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ...kernels.mosaic import ROWS, across_rows
from ...kernels.pallas import Ref
from ...kernels.warpgroup import Product, Shared, Warpgroup, launch
from ..work import LayerScan, Runs, ScanTokens, blocks_per_part, for_each_run
from .prepare import CHUNK_LEN, Prepared, copy_vectors, key_width, operand_type

_STAGES = 2
_VALUES_BY_TOKEN = (2, 0)  # the dimensions of [tokens, heads, value_dim] along which a chunk's results lie


class _Inputs(NamedTuple):
    tokens: ScanTokens  # only the queries and keys
    prepared: Prepared
    prefills: Runs
    first_chunks: Ref  # [runs] of each, among the prepared ones
    first_row: Ref  # [1]


class _Rings(NamedTuple):
    queries: Ref  # [stages, CHUNK_LEN, key width]
    keys: Ref  # [stages, CHUNK_LEN, key width]
    decays: Ref  # [stages, 2, CHUNK_LEN]
    to_outputs: Ref  # [CHUNK_LEN, CHUNK_LEN]
    to_state: Ref | None  # [CHUNK_LEN, key width]; None: no delta rule


def walk(
    warpgroup_type: type[Warpgroup], layer: LayerScan, prepared: Prepared, prefills: Runs
) -> tuple[jax.Array, jax.Array]:
    """Returns the values with the prefilling requests' replaced by outputs, and the new pool."""
    shape, backend, tokens, pool, first_row = layer
    dtype = operand_type(shape)
    parts_per_head = pl.cdiv(shape.value_dim, ROWS)
    num_parts = shape.num_heads * parts_per_head
    stride = blocks_per_part(prefills, num_parts)
    buffer_ref = jax.new_ref(tokens.values)
    pool_ref = jax.new_ref(pool)

    def walk_request(warpgroup: Warpgroup, inputs: _Inputs, rings: _Rings, index: jax.Array, run: Runs) -> None:
        # Otherwise the part's addresses would be computed once for all runs, in registers that the loop needs.
        part = warpgroup.block[1] + jnp.minimum(run.num_tokens, 0)
        head = lax.div(part, parts_per_head)
        first_value = lax.rem(part, parts_per_head) * ROWS
        end = run.first_token + run.num_tokens
        num_chunks = lax.div(run.num_tokens + (CHUNK_LEN - 1), CHUNK_LEN)
        first_chunk = inputs.first_chunks[index]
        by_token = warpgroup.sums(ROWS, CHUNK_LEN)
        by_key = warpgroup.sums(ROWS, key_width(shape))

        def copy_vectors_and_decays(chunk: jax.Array) -> None:
            stage = lax.rem(chunk, _STAGES)
            start = run.first_token + chunk * CHUNK_LEN
            for vectors, ring in ((inputs.tokens.queries, rings.queries), (inputs.tokens.keys, rings.keys)):
                copy_vectors(warpgroup, vectors, lax.div(head, shape.group_size), start, end, ring, stage)
            which = warpgroup.rows_of(rings.decays).indices()
            place = first_chunk + chunk, head, which, 0
            warpgroup.copy(inputs.prepared.decays, place, which < 2, CHUNK_LEN, rings.decays, stage)

        def copy_matrices(chunk: jax.Array) -> None:
            stacks = inputs.prepared.to_outputs, inputs.prepared.to_state
            for stack, ring in zip(stacks, (rings.to_outputs, rings.to_state), strict=True):
                if ring is not None:
                    token = run.first_token + chunk * CHUNK_LEN + warpgroup.rows_of(ring).indices()
                    warpgroup.copy(stack, (head, token, 0), token < end, ring.shape[1], ring)

        def locate_values(chunk: jax.Array) -> tuple[tuple[jax.Array, ...], jax.Array]:
            start = run.first_token + chunk * CHUNK_LEN
            is_real = (by_token.indices(0) < shape.value_dim - first_value) & (by_token.indices(1) < end - start)
            return (start, head, first_value), is_real

        def load_values(chunk: jax.Array) -> jax.Array:
            return by_token.gather(buffer_ref, *locate_values(chunk), along=_VALUES_BY_TOKEN)

        def advance(chunk: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            state, values = carry
            stage = lax.rem(chunk, _STAGES)
            warpgroup.await_copies(0)
            warpgroup.sync_operands()
            copy_matrices(chunk)
            warpgroup.commit_copies()
            pl.when(chunk + 1 < num_chunks)(lambda: copy_vectors_and_decays(chunk + 1))
            warpgroup.commit_copies()

            def decays(which: int) -> jax.Array:
                return across_rows(by_token.per_column.load(rings.decays.at[stage, which]), by_token.shape)

            rounded = warpgroup.as_left(state, dtype)
            read, predicted = (Product(by_token.filled(0), rounded, ring.at[stage], True) for ring in rings[:2])
            if rings.to_state is None:
                [outputs] = warpgroup.multiply_all(read)
                errors = warpgroup.as_left(values, dtype)
                written = warpgroup.as_left(values * decays(1), dtype), rings.keys.at[stage]
            else:
                outputs, predictions = warpgroup.multiply_all(read, predicted)
                errors = warpgroup.as_left(values - decays(0) * predictions, dtype)
                written = errors, rings.to_state
            outputs *= decays(0)
            state *= rings.decays[stage, 0, CHUNK_LEN - 1]
            next_values = load_values(chunk + 1)  # early, so that the products hide its latency
            warpgroup.await_copies(1)
            warpgroup.sync_operands()
            outputs, state = warpgroup.multiply_all(
                Product(outputs, errors, rings.to_outputs), Product(state, *written)
            )
            place, is_real = locate_values(chunk)
            by_token.scatter(buffer_ref, place, outputs, is_real, along=_VALUES_BY_TOKEN)
            return state, next_values

        warpgroup.sync()
        copy_vectors_and_decays(jnp.int32(0))
        warpgroup.commit_copies()
        in_pool = inputs.first_row[0] + run.slot, head, first_value, 0
        is_state = (by_key.indices(0) < shape.value_dim - first_value) & (by_key.indices(1) < shape.key_dim)
        state = by_key.gather(pool_ref, in_pool, is_state & (run.has_state > 0), along=(-2, -1))
        state, _ = lax.fori_loop(0, num_chunks, advance, (state, load_values(jnp.int32(0))))
        by_key.scatter(pool_ref, in_pool, state, is_state, along=(-2, -1))

    def scan_prefill_kernel(warpgroup: Warpgroup, inputs: _Inputs, _: None, rings: _Rings) -> None:
        def perform(index: jax.Array, run: Runs) -> None:
            walk_request(warpgroup, inputs, rings, index, run)

        for_each_run(inputs.prefills, warpgroup.block[0], stride, perform)

    counts = -(-prefills.num_tokens // CHUNK_LEN)
    vectors = ScanTokens(tokens.queries, tokens.keys, None, None, None)
    inputs = _Inputs(vectors, prepared, prefills, jnp.cumsum(counts) - counts, first_row[None])
    by_key = Shared((_STAGES, CHUNK_LEN, key_width(shape)), dtype)
    decays = Shared((_STAGES, 2, CHUNK_LEN), jnp.float32)
    to_state = Shared((CHUNK_LEN, key_width(shape)), dtype) if shape.has_delta_rule else None
    rings = _Rings(by_key, by_key, decays, Shared((CHUNK_LEN, CHUNK_LEN), dtype), to_state)
    launch(scan_prefill_kernel, backend.gpu, (stride, num_parts), inputs, (), rings, warpgroup_type=warpgroup_type)
    return jax.freeze(buffer_ref), jax.freeze(pool_ref)
