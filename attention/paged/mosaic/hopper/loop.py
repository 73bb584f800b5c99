"""A compute warpgroup's loop: 64 query rows against a ring of keys and values, with an online softmax.

Each turn issues two wgmmas, this step's scores and then the last step's weighted values, and computes the softmax of
the first while the second runs.

Barriers: a turn starts with its keys awaited, and waits for its values. It releases the keys once the first wgmma has
finished, waits for the next step's after the softmax, and releases the values after `run_state` has awaited the second.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....kernels.fragment import wgmma_sums
from ....kernels.mosaic import MAX_COLUMNS, ROWS, across_columns
from ....kernels.pallas import Ref
from ...config import AttentionConfig
from ...tiles import Tile
from ..softmax import RowStats, Softmax, normalise
from .ring import Ring
from .staging import RowShape

_STRIPE_WIDTH = 8


class Progress(NamedTuple):
    weights: jax.Array  # [ROWS, context tile] of the latest step, not yet multiplied by its values
    stats: RowStats


def softmax_of(config: AttentionConfig, tile: Tile, rows: RowShape) -> Softmax:
    return Softmax(config, wgmma_sums((ROWS, tile.context)), _STRIPE_WIDTH, rows.rows_per_token)


def sinks_by_row(softmax: Softmax, sinks: Ref | None, first_head: jax.Array, rows: RowShape) -> jax.Array | None:
    """Returns [ROWS] each row's sink. They are read one by one, since the interpreter can't gather."""
    if sinks is None:
        return None
    row_heads = lax.rem(softmax.stripe.indices(0), jnp.int32(rows.rows_per_token))
    logits = softmax.stripe.filled(-jnp.inf)
    for head in range(rows.heads):
        logits = jnp.where(row_heads == head, sinks[first_head + head].astype(jnp.float32), logits)
    return logits.max(axis=1)


def attend(
    softmax: Softmax,
    query_tiles: Ref,  # [row parts, ROWS, head_dim]
    row_part: jax.Array,
    first_position: jax.Array,
    keys: Ring,
    values: Ring,
    start: RowStats,
    masks_all: bool,  # False: only the tiles that need a mask get one
) -> tuple[jax.Array, jax.Array]:
    """Returns [ROWS, values' width] results and their [ROWS] log-sum-exp. A row that sees nothing gives 0 and -inf."""
    config = softmax.config
    tiles = keys.tiles
    last_seen = first_position if config.is_causal else keys.task.context_end - 1  # by the first token

    def opaque(index: jax.Array) -> jax.Array:
        """Hides an index from JAX 0.11.2, which would keep a wide tile's wgmma descriptors in registers, and spill."""
        widest_safe = 128 if config.has_fp8_cache else MAX_COLUMNS
        return lax.optimization_barrier(index) if config.head_dim > widest_safe else index

    def update(step: jax.Array, scores: jax.Array, stats: RowStats, masked: bool) -> tuple[Progress, jax.Array]:
        """Adds a step's scores to the softmax. Also returns the factor by which earlier weights have shrunk."""
        scores = softmax.cap(scores)
        if masked:
            first_column = last_seen - (tiles.start + step) * keys.tile_len
            if masks_all:  # otherwise decode would keep parts of the mask between steps, and spill with heads of 256
                first_column = lax.optimization_barrier(first_column)
            scores = softmax.mask(scores, first_column)
        stats, weights, decay = softmax.update(stats, scores)
        return Progress(weights, stats), decay

    def rounded(progress: Progress) -> Progress:
        """Rounds the weights to the config's type. Under a running wgmma, that would make ptxas serialise them all."""
        return progress._replace(weights=progress.weights.astype(config.dtype))

    def turn(step: jax.Array, carry: tuple[jax.Array, Progress], masked: bool) -> tuple[jax.Array, Progress]:
        weighted, last = carry
        queries = query_tiles.at[opaque(row_part)]
        key_tile = keys.tile(step)
        value_tile = values.wait(step - 1)

        def multiply_and_update(refs: tuple[Ref, Ref, Progress, Ref]) -> None:
            scores_ref, weighted_ref, progress_refs, decay_ref = refs
            plgpu.wgmma(scores_ref, queries, key_tile.transpose((1, 0)))
            plgpu.wgmma(weighted_ref, last.weights, value_tile)
            scores = plgpu.wgmma_accumulator_load(scores_ref, wait_n=1)
            keys.release(step)
            # Either compiler would wait for the second wgmma before the softmax, and so lose the overlap. The
            # optimization barrier stops LLVM, and the wait for the next keys, being a loop, stops ptxas.
            progress, decay_ref[...] = lax.optimization_barrier(update(step, scores, last.stats, masked))
            keys.wait_for_next(step)
            for ref, value in zip(jax.tree.leaves(progress_refs), jax.tree.leaves(progress), strict=True):
                ref[...] = value

        results = last._replace(weights=softmax.scores.filled(0)), last.stats.row_max
        state = plgpu.ACC.init(softmax.scores.filled(0)), plgpu.ACC.init(weighted), *results
        _, weighted, progress, decay = pl.run_state(multiply_and_update)(state)
        values.release(step - 1)
        return weighted * across_columns(decay, weighted.shape), rounded(progress)

    queries = query_tiles.at[opaque(row_part)]
    key_tile = keys.wait(opaque(jnp.int32(0))).transpose((1, 0))
    scores = pl.run_state(lambda ref: plgpu.wgmma(ref, queries, key_tile))(plgpu.ACC.init(softmax.scores.filled(0)))
    keys.release(jnp.int32(0))
    progress, _ = update(jnp.int32(0), scores, start, masked=True)
    keys.wait_for_next(jnp.int32(0))

    carry = wgmma_sums((ROWS, values.width)).filled(0), rounded(progress)
    one, clear_start, clear_end, end = (jnp.maximum(tile - tiles.start, 1) for tile in tiles)
    if masks_all:
        clear_end = one
    else:
        if config.sliding_window is not None:
            carry = lax.fori_loop(one, clear_start, functools.partial(turn, masked=True), carry)
        carry = lax.fori_loop(clear_start, clear_end, functools.partial(turn, masked=False), carry)
    weighted, (weights, stats) = lax.fori_loop(clear_end, end, functools.partial(turn, masked=True), carry)

    value_tile = values.wait(end - 1)
    weighted = pl.run_state(lambda ref: plgpu.wgmma(ref, weights, value_tile))(plgpu.ACC.init(weighted))
    values.release(end - 1)
    return normalise(weighted, stats)
