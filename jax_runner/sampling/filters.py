"""Exact min-p, top-k and top-p, without sorting. Tokens that tie at a cut-off are all kept.

A CPU bisects for a cut-off, since passes over its cache are cheap. On a GPU each pass is a launch, so it uses the few
of histograms.py instead.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .histograms import filter_by_histograms

_CPU_ROWS_AT_ONCE = 4  # so that all passes over them run from the cache


def apply_min_p(logits: jax.Array, min_p: jax.Array, row_max: float | None = None) -> jax.Array:
    """Filters [rows, vocab] logits by [rows] min-p, of which 0 keeps all. `row_max` is all rows' maximum, if known."""
    return _drop_under(logits, (logits.max(axis=-1) if row_max is None else row_max) + jnp.log(min_p))


def apply_top_k_and_top_p(logits: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Applies top-k and then top-p to [rows, vocab] logits whose maximum is 0 in every row."""
    return lax.platform_dependent(logits, top_k, top_p, cpu=filter_by_bisection, default=filter_by_histograms)


def filter_by_bisection(logits: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    def filter_row(row: tuple[jax.Array, ...]) -> jax.Array:
        logits, top_k, top_p = (field[None] for field in row)
        return apply_top_p(apply_top_k(logits, top_k), top_p)[0]

    return lax.map(filter_row, (logits, top_k, top_p), batch_size=min(_CPU_ROWS_AT_ONCE, len(logits)))


def apply_top_k(logits: jax.Array, top_k: jax.Array) -> jax.Array:
    """Keeps each row's `top_k` highest logits. 0 keeps everything."""
    # A CPU sums floats faster than integers, and they are exact up to 2^24.
    cutoff = _highest_cutoff(logits, lambda kept: kept.astype(jnp.float32).sum(axis=-1) >= top_k)
    return _drop_under(logits, jnp.where(top_k > 0, cutoff, -jnp.inf))


def apply_top_p(logits: jax.Array, top_p: jax.Array) -> jax.Array:
    """Keeps the fewest likeliest tokens that have `top_p` of the probability. 1 keeps everything."""
    row_max = logits.max(axis=-1, keepdims=True)
    weights = jnp.exp(logits - row_max)
    # The likeliest token weighs 1, so the lower bound keeps it even if top_p has underflowed.
    wanted = jnp.maximum(top_p * weights.sum(axis=-1), 0.5)
    cutoff = _highest_cutoff(logits, lambda kept: jnp.where(kept, weights, 0).sum(axis=-1) >= wanted)
    return _drop_under(logits, jnp.where(top_p < 1, cutoff, -jnp.inf))


def _drop_under(logits: jax.Array, cutoff: jax.Array) -> jax.Array:
    return jnp.where(logits < cutoff[:, None], -jnp.inf, logits)


def _highest_cutoff(logits: jax.Array, is_enough: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Finds bit by bit [rows] the largest float32 at which `logits >= cutoff` is enough, or NaN, which keeps all."""

    def try_bit(step: jax.Array, found: jax.Array) -> jax.Array:
        trial = found | (jnp.uint32(1 << 31) >> step.astype(jnp.uint32))
        return jnp.where(is_enough(logits >= _float_at_rank(trial)[:, None]), trial, found)

    return _float_at_rank(lax.fori_loop(0, 32, try_bit, jnp.zeros(len(logits), jnp.uint32)))


def _float_at_rank(rank: jax.Array) -> jax.Array:
    """Returns the float32 at this place in increasing order, with NaNs at both ends."""
    sign = jnp.uint32(1 << 31)
    return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
