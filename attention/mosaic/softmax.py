"""A compute warpgroup's loop: 64 query rows against a ring of keys and values, with an online softmax.

Each turn issues two wgmmas, this step's scores and then the last step's weighted values, and computes the softmax of
the first while the second runs. Leaving `run_state` waits for both, and only then are their tiles released.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..blocks import NO_PEAK, Ref
from ..config import AttentionConfig
from .layouts import ROWS, across_columns, filled, indices
from .ring import Ring


class Softmax(NamedTuple):
    weights: jax.Array  # [ROWS, context tile] of the latest step, not yet multiplied by its values
    peak: jax.Array  # [ROWS] the highest score so far, scaled for base 2
    total: jax.Array  # [ROWS] the sum of all weights so far


def attend(
    config: AttentionConfig, queries: Ref, first_position: jax.Array, rows_per_token: int, keys: Ring, values: Ring
) -> tuple[jax.Array, jax.Array]:
    """[ROWS, head_dim] results and their [ROWS] log-sum-exp. A row that sees nothing gives 0 and -inf."""
    tiles, shape = keys.tiles, (ROWS, keys.buffers.tiles.shape[1])
    scale = config.score_scale * math.log2(math.e)

    def update(
        step: jax.Array, scores: jax.Array, peak: jax.Array, total: jax.Array, masked: bool
    ) -> tuple[Softmax, jax.Array]:
        """Also returns the factor by which earlier weights have shrunk."""
        if masked:
            # A key's distance from the first query, counted in rows so that no row has to be divided into a token.
            ahead = (indices(shape, 1) + ((tiles.start + step) * shape[1] - first_position)) * rows_per_token
            is_visible = ahead <= indices(shape, 0)
            if config.sliding_window is not None:
                is_visible &= ahead + config.sliding_window * rows_per_token > indices(shape, 0)
            scores = jnp.where(is_visible, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)
        weights, decay = jnp.exp2(scores * scale - across_columns(new_peak, shape)), jnp.exp2(peak - new_peak)
        return Softmax(weights.astype(config.dtype), new_peak, total * decay + weights.sum(axis=1)), decay

    def first_scores(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, queries, keys.wait(jnp.int32(0)).transpose((1, 0)))
        return accumulator[...]

    def turn(step: jax.Array, carry: tuple[jax.Array, Softmax], masked: bool) -> tuple[jax.Array, Softmax]:
        weighted, last = carry
        key_tile, value_tile = keys.wait(step), values.wait(step - 1)

        def multiply_and_update(refs: tuple[Ref, Ref, Softmax, Ref]) -> None:
            scores_ref, weighted_ref, softmax_refs, decay_ref = refs
            plgpu.wgmma(scores_ref, queries, key_tile.transpose((1, 0)))
            plgpu.wgmma(weighted_ref, softmax_refs.weights[...], value_tile)
            scores = plgpu.wgmma_accumulator_load(scores_ref, wait_n=1)
            # The barrier keeps the compiler from moving the softmax past the wait for the second wgmma.
            softmax, decay_ref[...] = lax.optimization_barrier(
                update(step, scores, softmax_refs.peak[...], softmax_refs.total[...], masked)
            )
            for ref, value in zip(softmax_refs, softmax, strict=True):
                ref[...] = value

        start = plgpu.ACC.init(filled(shape, 0)), plgpu.ACC.init(weighted), last, last.peak
        _, weighted, softmax, decay = pl.run_state(multiply_and_update)(start)
        keys.release(step)
        values.release(step - 1)
        return weighted * across_columns(decay, weighted.shape), softmax

    scores = pl.run_scoped(first_scores, plgpu.ACC(shape, jnp.float32))
    keys.release(jnp.int32(0))
    softmax, _ = update(jnp.int32(0), scores, filled((ROWS,), NO_PEAK), filled((ROWS,), 0), masked=True)

    carry = filled((ROWS, config.head_dim), 0), softmax
    one, clear_start, clear_end, end = (jnp.maximum(tile - tiles.start, 1) for tile in tiles)
    if config.sliding_window is not None:
        carry = lax.fori_loop(one, clear_start, functools.partial(turn, masked=True), carry)
    carry = lax.fori_loop(clear_start, clear_end, functools.partial(turn, masked=False), carry)
    weighted, (weights, peak, total) = lax.fori_loop(clear_end, end, functools.partial(turn, masked=True), carry)

    value_tile = values.wait(end - 1)
    weighted = pl.run_state(lambda ref: plgpu.wgmma(ref, weights, value_tile))(plgpu.ACC.init(weighted))
    reciprocal = 1 / jnp.maximum(total, 1e-30)
    return weighted * across_columns(reciprocal, weighted.shape), peak * math.log(2) + jnp.log(total)
