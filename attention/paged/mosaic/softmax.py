"""A compute warpgroup's loop: 64 query rows against a ring of keys and values, with an online softmax.

Each turn issues two wgmmas, this step's scores and then the last step's weighted values, and computes the softmax of
the first while the second runs.

Barriers: a turn starts with its keys awaited, and waits for its values. It releases the keys once the first wgmma has
finished, waits for the next step's after the softmax, and releases the values after `run_state` has awaited the second.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...kernels.mosaic import MAX_COLUMNS, ROWS, across_columns, filled, indices
from ...kernels.pallas import Ref
from ..config import AttentionConfig
from ..tasks import INITIAL_ROW_MAX, LOG2_E, cap_scores
from .ring import Ring
from .staging import RowShape

_STRIPE_WIDTH = 8


class Softmax(NamedTuple):
    weights: jax.Array  # [ROWS, context tile] of the latest step, not yet multiplied by its values
    row_max: jax.Array  # [ROWS] the highest score so far, scaled for base 2
    row_sum: jax.Array  # [ROWS] the sum of all weights so far


def start_softmax(
    sinks: Ref | None, first_head: jax.Array, rows: RowShape, counts_sinks: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns [ROWS] `row_max` and `row_sum` before the first key. A sink counts as a seen score with no value."""
    if sinks is None:
        return filled((ROWS,), INITIAL_ROW_MAX), filled((ROWS,), 0)
    stripe = ROWS, _STRIPE_WIDTH
    row_heads = lax.rem(indices(stripe, 0), jnp.int32(rows.rows_per_token))
    logits = filled(stripe, INITIAL_ROW_MAX)
    for head in range(rows.heads):  # a warpgroup can't gather
        logit = jnp.maximum(sinks[first_head + head].astype(jnp.float32) * LOG2_E, INITIAL_ROW_MAX)
        logits = jnp.where(row_heads == head, jnp.where(counts_sinks, logit, INITIAL_ROW_MAX), logits)
    return logits.max(axis=1), filled((ROWS,), 0) + jnp.where(counts_sinks, 1.0, 0.0)


def attend(
    config: AttentionConfig,
    query_tiles: Ref,  # [row parts, ROWS, head_dim]
    row_part: jax.Array,
    first_position: jax.Array,
    rows_per_token: int,
    keys: Ring,
    values: Ring,
    start: tuple[jax.Array, jax.Array],  # from `start_softmax`
    masks_all: bool,  # False: only the tiles that need a mask get one
) -> tuple[jax.Array, jax.Array]:
    """Returns [ROWS, values' width] results and their [ROWS] log-sum-exp. A row that sees nothing gives 0 and -inf."""
    tiles = keys.tiles
    shape = (ROWS, keys.tile_len)
    last_seen = first_position if config.is_causal else keys.task.context_end - 1  # by the first token

    def opaque(index: jax.Array) -> jax.Array:
        """Hides an index from JAX 0.11.2, which would keep a wide tile's wgmma descriptors in registers, and spill."""
        widest_safe = 128 if config.has_fp8_cache else MAX_COLUMNS
        return lax.optimization_barrier(index) if config.head_dim > widest_safe else index

    def update(
        step: jax.Array, scores: jax.Array, row_max: jax.Array, row_sum: jax.Array, masked: bool
    ) -> tuple[Softmax, jax.Array]:
        """Adds a step's scores to the softmax. Also returns the factor by which earlier weights have shrunk."""
        scores, scale = cap_scores(config, scores)
        if masked:
            first_column = last_seen - (tiles.start + step) * shape[1]
            if masks_all:  # otherwise decode would keep parts of the mask between steps, and spill with heads of 256
                first_column = lax.optimization_barrier(first_column)
            is_visible = _visibility(config, shape, first_column, rows_per_token)
            scores = jnp.where(is_visible, scores, -jnp.inf)
        new_row_max = jnp.maximum(row_max, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - across_columns(new_row_max, shape))
        decay = jnp.exp2(row_max - new_row_max)
        return Softmax(weights, new_row_max, row_sum * decay + weights.sum(axis=1)), decay

    def rounded(softmax: Softmax) -> Softmax:
        """Rounds the weights to the config's type. Under a running wgmma, that would make ptxas serialise them all."""
        return softmax._replace(weights=softmax.weights.astype(config.dtype))

    def turn(step: jax.Array, carry: tuple[jax.Array, Softmax], masked: bool) -> tuple[jax.Array, Softmax]:
        weighted, last = carry
        queries = query_tiles.at[opaque(row_part)]
        key_tile = keys.tile(step)
        value_tile = values.wait(step - 1)

        def multiply_and_update(refs: tuple[Ref, Ref, Softmax, Ref]) -> None:
            scores_ref, weighted_ref, softmax_refs, decay_ref = refs
            plgpu.wgmma(scores_ref, queries, key_tile.transpose((1, 0)))
            plgpu.wgmma(weighted_ref, last.weights, value_tile)
            scores = plgpu.wgmma_accumulator_load(scores_ref, wait_n=1)
            keys.release(step)
            # Either compiler would wait for the second wgmma before the softmax, and so lose the overlap. The
            # optimization barrier stops LLVM, and the wait for the next keys, being a loop, stops ptxas.
            softmax, decay_ref[...] = lax.optimization_barrier(update(step, scores, last.row_max, last.row_sum, masked))
            keys.wait_for_next(step)
            for ref, value in zip(softmax_refs, softmax, strict=True):
                ref[...] = value

        results = last._replace(weights=filled(shape, 0)), last.row_max
        state = plgpu.ACC.init(filled(shape, 0)), plgpu.ACC.init(weighted), *results
        _, weighted, softmax, decay = pl.run_state(multiply_and_update)(state)
        values.release(step - 1)
        return weighted * across_columns(decay, weighted.shape), rounded(softmax)

    queries = query_tiles.at[opaque(row_part)]
    key_tile = keys.wait(opaque(jnp.int32(0))).transpose((1, 0))
    scores = pl.run_state(lambda ref: plgpu.wgmma(ref, queries, key_tile))(plgpu.ACC.init(filled(shape, 0)))
    keys.release(jnp.int32(0))
    softmax, _ = update(jnp.int32(0), scores, *start, masked=True)
    keys.wait_for_next(jnp.int32(0))

    carry = filled((ROWS, values.width), 0), rounded(softmax)
    one, clear_start, clear_end, end = (jnp.maximum(tile - tiles.start, 1) for tile in tiles)
    if masks_all:
        clear_end = one
    else:
        if config.sliding_window is not None:
            carry = lax.fori_loop(one, clear_start, functools.partial(turn, masked=True), carry)
        carry = lax.fori_loop(clear_start, clear_end, functools.partial(turn, masked=False), carry)
    weighted, (weights, row_max, row_sum) = lax.fori_loop(clear_end, end, functools.partial(turn, masked=True), carry)

    value_tile = values.wait(end - 1)
    weighted = pl.run_state(lambda ref: plgpu.wgmma(ref, weights, value_tile))(plgpu.ACC.init(weighted))
    values.release(end - 1)
    reciprocal = 1 / jnp.maximum(row_sum, 1e-30)
    return weighted * across_columns(reciprocal, weighted.shape), row_max * math.log(2) + jnp.log(row_sum)


def _visibility(
    config: AttentionConfig, shape: tuple[int, int], first_column: jax.Array, rows_per_token: int
) -> jax.Array:
    """Returns which columns of a tile each row sees. `first_column` has the last key that the first token sees.

    A thread has the same places in every stripe of 8 columns. So its part is computed for one stripe, and compared with
    the stripes' starts, which are constants. Otherwise the compiler would keep registers for every stripe, and spill.
    """
    stripe = shape[0], _STRIPE_WIDTH
    own_column = first_column
    if config.is_causal:
        own_column += lax.div(indices(stripe, 0), jnp.int32(rows_per_token))
    last_start = jnp.concatenate([own_column - indices(stripe, 1)] * (shape[1] // _STRIPE_WIDTH), axis=1)
    starts = indices(shape, 1) & -_STRIPE_WIDTH
    if config.sliding_window is None:
        return starts <= last_start
    return (starts <= last_start) & (starts + config.sliding_window > last_start)
