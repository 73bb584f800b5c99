"""Prefill's first kernel. A block takes one chunk, and some heads that share the products of its keys and queries.

Its matrices are the transposes of those in chunks.py: a row is the token that writes, and a column the one that reads.
Under the delta rule it multiplies the inverse into both terms that take the updates, so the walk goes from errors
straight to outputs and state. That saves the walk a product. It also keeps the updates from being rounded: where keys
are alike they nearly cancel, and their errors would not.

Barriers. Threads write the right operands in shared memory, and `sync_operands` comes before each one's product.
- `triangle` is written once, before the first chunk.
- A chunk starts with a `sync`, since other warps may still read the last one's keys. It then copies and awaits its own.
- Each product with `factor` syncs before it replaces that, since the one before it has read there.
- `to_end` is written before the inverse and read after it, and a head's last product syncs before the next write.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ...kernels.fragment import Fragment
from ...kernels.mosaic import across_columns, across_rows
from ...kernels.pallas import Ref, largest_divisor, round_up
from ...kernels.warpgroup import Product, Shared, Warpgroup, launch
from ..chunks import LEAST_LOG_DECAY, invert_unit_triangle
from ..config import ScanShape
from ..work import LayerScan, Runs, ScanTokens, blocks_per_part, for_each_run

CHUNK_LEN = 64
_HEADS_AT_ONCE = 4
_KEY_MULTIPLE = 32  # of the columns of keys in shared memory


class Prepared(NamedTuple):
    """The chunks' terms that don't depend on the state: arrays outside a kernel, and refs inside.

    A token's error is its value, less what the chunk's first state predicts of it under the delta rule.
    """

    decays: Any  # [chunks, heads, 2, CHUNK_LEN] float32: from the chunk's start through each token, and from there on
    to_outputs: Any  # [heads, tokens, CHUNK_LEN] how much of a token's error is in each output of its chunk
    to_state: Any | None  # [heads, tokens, key width] the same for the next state; None: its decayed key, as in Mamba-2


class _Buffers(NamedTuple):
    queries: Ref  # [CHUNK_LEN, key width]
    keys: Ref  # [CHUNK_LEN, key width]
    triangle: Ref  # [CHUNK_LEN, CHUNK_LEN] ones on and above the diagonal
    factor: Ref | None  # [CHUNK_LEN, CHUNK_LEN] a right operand in float16; None: no delta rule
    to_end: Ref | None  # [1, CHUNK_LEN] on their way from rows to columns; None: no delta rule


def operand_type(shape: ScanShape) -> Any:
    """Returns the type that prefill multiplies in. A state may outgrow float16. Only a CPU runs float32."""
    return jnp.float32 if shape.dtype == "float32" else jnp.bfloat16


def key_width(shape: ScanShape) -> int:
    return round_up(shape.key_dim, _KEY_MULTIPLE)


def copy_vectors(
    warpgroup: Warpgroup, vectors: Ref, group: jax.Array, first_token: jax.Array, end: jax.Array, ring: Ref, stage: Any
) -> None:
    """Starts to copy a chunk's keys or queries, up to the token `end`."""
    token = first_token + warpgroup.rows_of(ring).indices()
    warpgroup.copy(vectors, (token, group, 0), token < end, vectors.shape[2], ring, stage)


def prepare(warpgroup_type: type[Warpgroup], layer: LayerScan, chunks: Runs) -> Prepared:
    shape, backend, tokens, *_ = layer
    dtype = operand_type(shape)
    # The decays' logarithms and the inverse stay in float16's range, and it has three more bits.
    fine_type = jnp.float32 if dtype == jnp.float32 else jnp.float16
    heads_at_once = largest_divisor(shape.group_size, _HEADS_AT_ONCE)
    num_parts = shape.num_heads // heads_at_once
    stride = blocks_per_part(chunks, num_parts)

    def scan_prepare_kernel(
        warpgroup: Warpgroup, inputs: tuple[ScanTokens, Runs], prepared: Prepared, buffers: _Buffers
    ) -> None:
        refs, runs = inputs
        first_chunk, part = warpgroup.block
        first_head = part * heads_at_once
        square = warpgroup.sums(CHUNK_LEN, CHUNK_LEN)
        square.store(buffers.triangle, jnp.where(square.indices(0) <= square.indices(1), 1.0, 0.0).astype(fine_type))

        def multiply_finely(left: jax.Array, right: jax.Array) -> jax.Array:
            warpgroup.sync()
            square.store(buffers.factor, right.astype(fine_type))
            warpgroup.sync_operands()
            return warpgroup.multiply(square.filled(0), warpgroup.as_left(left, fine_type), buffers.factor)

        def multiply_keys(chunk: Runs) -> Sequence[jax.Array]:
            """Returns the products of the chunk's keys with its queries, and under the delta rule with themselves."""
            end = chunk.first_token + chunk.num_tokens
            warpgroup.sync()
            for vectors, ring in ((refs.queries, buffers.queries), (refs.keys, buffers.keys)):
                copy_vectors(warpgroup, vectors, lax.div(first_head, shape.group_size), chunk.first_token, end, ring, 0)
            warpgroup.commit_copies()
            warpgroup.await_copies(0)
            warpgroup.sync_operands()
            keys = warpgroup.left(*buffers.keys.shape).load(buffers.keys)
            rings = (buffers.queries, buffers.keys) if shape.has_delta_rule else (buffers.queries,)
            return warpgroup.multiply_all(*(Product(square.filled(0), keys, ring, True) for ring in rings))

        def weigh_keys(weights: jax.Array) -> jax.Array:
            """Returns `weights @ keys`. The keys' type has too few bits for the weights, so those go in two parts."""
            sums = warpgroup.sums(*buffers.keys.shape).filled(0)
            for part in (weights, weights - weights.astype(dtype).astype(jnp.float32)):
                sums = warpgroup.multiply(sums, warpgroup.as_left(part, dtype), buffers.keys)
            return sums

        def prepare_head(index: jax.Array, chunk: Runs, products: Sequence[jax.Array], head: jax.Array) -> None:
            row, column = square.indices(0), square.indices(1)

            def by_token(fragment: Fragment, ref: Ref) -> jax.Array:
                """Loads a value for each token, along the fragment's last axis."""
                is_token = fragment.indices(len(fragment.shape) - 1) < chunk.num_tokens
                return fragment.gather(ref, (chunk.first_token, head), is_token, along=(0,))

            def store(ref: Ref, matrix: jax.Array) -> None:
                fragment = square.resized(*matrix.shape)
                is_token = fragment.indices(0) < chunk.num_tokens
                fragment.scatter(ref, (head, chunk.first_token, 0), matrix, is_token, along=(1, 2))

            log_decay = jnp.maximum(by_token(square, refs.log_decay), LEAST_LOG_DECAY)
            later = jnp.where(row < column, log_decay, 0.0)
            from_start = jnp.exp(jnp.where(row >= column, log_decay, 0.0).sum(axis=1))
            to_end = jnp.exp(later.sum(axis=1))
            for which, decay in enumerate((from_start, to_end)):
                square.per_row.scatter(prepared.decays, (index, head, which, 0), decay)
            # Each span is summed by itself. A difference of running sums would lose a small decay after a large one.
            spans = warpgroup.multiply(square.filled(0), warpgroup.as_left(later, fine_type), buffers.triangle)
            decays = jnp.where(row <= column, jnp.exp(spans), 0.0)
            if not shape.has_delta_rule:
                store(prepared.to_outputs, decays * products[0])
                return
            overlaps = jnp.where(row < column, by_token(square, refs.beta) * decays * products[1], 0.0)
            scores = (decays * products[0]).astype(fine_type)
            beta = across_columns(by_token(square.per_row, refs.beta), square.shape)
            square.per_row.store(buffers.to_end.at[0], to_end)
            solver = beta * invert_unit_triangle(overlaps, multiply_finely)
            to_end = across_rows(square.per_column.load(buffers.to_end.at[0]), square.shape)
            store(prepared.to_state, weigh_keys(solver * to_end))
            store(prepared.to_outputs, multiply_finely(solver, scores))

        def prepare_chunk(index: jax.Array, chunk: Runs) -> None:
            products = multiply_keys(chunk)
            pl.loop(first_head, first_head + heads_at_once)(lambda head: prepare_head(index, chunk, products, head))

        for_each_run(runs, first_chunk, stride, prepare_chunk)

    by_token = shape.num_heads, len(tokens.values)
    to_outputs, to_state = (jax.ShapeDtypeStruct((*by_token, width), dtype) for width in (CHUNK_LEN, key_width(shape)))
    decays = jax.ShapeDtypeStruct((len(chunks.slot), shape.num_heads, 2, CHUNK_LEN), jnp.float32)
    vectors = Shared((CHUNK_LEN, key_width(shape)), dtype)
    operand = Shared((CHUNK_LEN, CHUNK_LEN), fine_type)
    for_delta_rule = (operand, Shared((1, CHUNK_LEN), jnp.float32)) if shape.has_delta_rule else (None, None)
    return launch(
        scan_prepare_kernel,
        backend.gpu,
        (stride, num_parts),
        (tokens._replace(values=None), chunks),
        Prepared(decays, to_outputs, to_state if shape.has_delta_rule else None),
        _Buffers(vectors, vectors, operand, *for_delta_rule),
        warpgroup_type=warpgroup_type,
    )
