"""A delta net's convolution, its SiLU, and the norms of its queries and keys, in one pass over the tokens.

A block takes one head of a piece of one request's tokens, from global memory to registers and back. The padding counts
as one more request, whose inputs are zeros.

Barriers: only a request's first piece reads the inputs that its slot has kept, and that block also replaces them. It
syncs between the two, since another warp may read what one writes.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ...kernels.fragment import Fragment
from ...kernels.pallas import Ref
from ...kernels.warpgroup import Warpgroup, launch
from ...metadata import AttentionMetadata
from ...ragged import expand_counts
from ..config import RecurrentBackend, ScanShape
from ..convolution import Heads, with_length

_PIECE_LEN = 32
_VALUE_COLUMNS = 128  # of a block; values have no norm, so their heads don't matter
_LONGEST_RUN = 8  # 16 bytes


class _Pieces(NamedTuple):
    """The blocks' work: arrays outside the kernel, and refs inside. All fields are [pieces]."""

    first_token: Ref  # of the request
    num_tokens: Ref  # of the request
    offset: Ref  # of the piece among those; at least their number if it is unused
    pool_row: Ref  # negative for the padding
    has_state: Ref


class _Part(NamedTuple):
    """The queries, the keys or the values."""

    first_channel: int
    size: int
    width: int  # of a block
    length: float | None  # of each block's rows; None: they aren't normalised

    @property
    def num_blocks(self) -> int:
        return pl.cdiv(self.size, self.width)


def convolve_heads(
    shape: ScanShape,
    backend: RecurrentBackend,
    inputs: jax.Array,
    taps: jax.Array,
    pool: jax.Array,
    metadata: AttentionMetadata,
    first_row: jax.Array,
) -> tuple[Heads, jax.Array]:
    key_size = shape.num_groups * shape.key_dim
    parts = Heads(
        _Part(0, key_size, shape.key_dim, shape.key_dim**-0.5),
        _Part(key_size, key_size, shape.key_dim, 1.0),
        _Part(2 * key_size, shape.num_heads * shape.value_dim, _VALUE_COLUMNS, None),
    )
    kept = len(taps) - 1
    piece_len = max(_PIECE_LEN, kept)
    run = math.gcd(shape.key_dim, taps.shape[1], _LONGEST_RUN)
    blocks_per_piece = sum(part.num_blocks for part in parts)
    pool_ref = jax.new_ref(pool)

    def convolve_piece(
        warpgroup: Warpgroup, inputs: Ref, taps: Ref, piece: _Pieces, part: _Part, block: jax.Array, output: Ref
    ) -> None:
        first_column = block * part.width
        channel = part.first_channel + first_column
        num_columns = jnp.minimum(part.size - first_column, part.width)

        def is_column(tile: Fragment) -> jax.Array:
            return tile.indices(1) < num_columns

        def load(tile: Fragment, first: jax.Array, end: jax.Array, reaches_back: bool) -> jax.Array:
            """Returns the request's inputs from `first` to `end`. Those before its tokens of this step were kept."""
            within = first + tile.indices(0)
            is_wanted = is_column(tile) & (within < end) & (piece.pool_row >= 0)
            new = tile.gather(inputs, (piece.first_token + first, channel), is_wanted & (within >= 0), along=(0, 1))
            if not reaches_back:
                return new
            is_kept = is_wanted & (within < 0) & (piece.has_state > 0)
            old = tile.gather(pool_ref, (piece.pool_row, kept + first, channel), is_kept, along=(1, 2))
            return jnp.where(within < 0, old, new)

        def write_outputs(reaches_back: bool) -> None:
            tile = warpgroup.by_rows(piece_len, part.width, run)
            end = jnp.minimum(piece.offset + piece_len, piece.num_tokens)
            # All loads come first, so that their latencies overlap.
            terms = [load(tile, piece.offset - kept + age, end, reaches_back) for age in range(kept + 1)]
            weights = [tile.gather_row(taps, (age, channel), num_columns) for age in range(kept + 1)]
            products = (term.astype(jnp.float32) * tap for term, tap in zip(terms, weights, strict=True))
            results = jax.nn.silu(functools.reduce(jnp.add, products))
            if part.length is not None:
                results = with_length(results, part.length)
            is_real = is_column(tile) & (piece.offset + tile.indices(0) < end)
            tile.scatter(output, (piece.first_token + piece.offset, first_column), results, is_real, along=(0, 1))

        def start_request() -> None:
            tile = warpgroup.by_rows(kept, part.width, run)
            newest = load(tile, piece.num_tokens - kept, piece.num_tokens, reaches_back=True)
            write_outputs(reaches_back=True)
            warpgroup.sync()
            is_kept = is_column(tile) & (tile.indices(0) < kept) & (piece.pool_row >= 0)
            tile.scatter(pool_ref, (piece.pool_row, 0, channel), newest, is_kept, along=(1, 2))

        lax.cond(piece.offset == 0, start_request, lambda: write_outputs(reaches_back=False))

    def scan_convolution_kernel(warpgroup: Warpgroup, refs: tuple[Ref, Ref, _Pieces], outputs: Heads, _: None) -> None:
        inputs, taps, pieces = refs
        block = lax.rem(warpgroup.block[0], blocks_per_piece)
        piece = _Pieces(*(field[lax.div(warpgroup.block[0], blocks_per_piece)] for field in pieces))
        for part, output in zip(parts, outputs, strict=True):
            is_own = (piece.offset < piece.num_tokens) & (block >= 0) & (block < part.num_blocks)
            pl.when(is_own)(functools.partial(convolve_piece, warpgroup, inputs, taps, piece, part, block, output))
            block -= part.num_blocks

    pieces = _list_pieces(metadata, len(inputs), piece_len, first_row)
    # Prefill multiplies a bfloat16 model's queries and keys as they are, and its outputs replace the values.
    key_type = jnp.bfloat16 if shape.dtype == "bfloat16" else jnp.float32
    types = key_type, key_type, jnp.float32
    out_type = Heads(
        *(jax.ShapeDtypeStruct((len(inputs), part.size), kind) for part, kind in zip(parts, types, strict=True))
    )
    grid = (len(pieces.offset) * blocks_per_piece,)
    outputs = launch(scan_convolution_kernel, backend.gpu, grid, (inputs, taps, pieces), out_type)
    return outputs, jax.freeze(pool_ref)


def _list_pieces(metadata: AttentionMetadata, num_tokens: int, piece_len: int, first_row: jax.Array) -> _Pieces:
    starts = metadata.query_starts
    lens = jnp.diff(starts, append=num_tokens)
    num_runs = min(len(lens), num_tokens)
    reqs, index = expand_counts(-(-lens // piece_len), num_runs + (num_tokens - num_runs) // piece_len)
    is_request = reqs < metadata.num_reqs
    slots, seq_lens = (field.at[reqs].get(mode="clip") for field in (metadata.table_rows, metadata.seq_lens))
    return _Pieces(
        first_token=starts[reqs],
        num_tokens=lens[reqs],
        offset=index * piece_len,
        pool_row=jnp.where(is_request, first_row + slots, -1),
        has_state=(seq_lens > lens[reqs]).astype(jnp.int32),
    )
