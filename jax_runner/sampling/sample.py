"""Chooses one token per row. Every setting is data, so requests with different settings share a program."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .filters import apply_min_p, apply_top_k_and_top_p

NON_FINITE = -3  # the token of a row that has a NaN, or no finite maximum; `engine.records` has it for the host


class SamplingSettings(NamedTuple):
    temperature: jax.Array  # [rows] float32; 0 is greedy
    min_p: jax.Array  # [rows] float32
    top_k: jax.Array  # [rows] int32; 0 is off
    top_p: jax.Array  # [rows] float32
    seed: jax.Array  # [rows, 2] uint32


def greedy(logits: jax.Array) -> jax.Array:
    """Returns [rows] the likeliest tokens. It finds their groups first: a CPU finds a maximum faster than its place."""
    groups = _in_groups(_nan_as_infinity(logits))
    width = groups.shape[-1]
    group = _argmax(groups.max(axis=-1))
    members = groups[jnp.arange(len(groups)), group]  # [rows, width]
    tokens = group[:, None] * width + jnp.arange(width, dtype=jnp.int32)[None]
    return jax.vmap(_token_of_max)(members, jnp.where(jnp.isfinite(members), tokens, NON_FINITE))


def sample(
    logits: jax.Array,  # [rows, vocab] float32
    settings: SamplingSettings,
    positions: jax.Array,  # [rows] of the new tokens
    filtered: bool,  # false promises that no row uses top-k or top-p
    apply_filters: Callable[..., jax.Array] = apply_top_k_and_top_p,  # one platform's way saves tracing the other's
) -> tuple[jax.Array, jax.Array]:
    """Returns [rows] tokens, and the logits that they were drawn from.

    The noise depends only on seed and position, so batching and preemption can't change it.
    """
    is_greedy = settings.temperature == 0
    logits = _nan_as_infinity(logits)
    row_max = logits.max(axis=-1, keepdims=True)
    # What follows needs a maximum of exactly 0. XLA may fuse the subtraction with a product that scaled the logits.
    centred = jnp.where(logits == row_max, 0, logits - row_max)
    scaled = centred / jnp.where(is_greedy, 1, settings.temperature)[:, None]
    scaled = apply_min_p(scaled, settings.min_p, row_max=0.0)
    if filtered:
        scaled = apply_filters(scaled, settings.top_k, settings.top_p)
    return jax.vmap(_draw)(scaled, is_greedy, jnp.isfinite(row_max[:, 0]), settings.seed, positions), scaled


def _draw(
    logits: jax.Array, is_greedy: jax.Array, is_finite: jax.Array, seed: jax.Array, position: jax.Array
) -> jax.Array:
    """Draws a group of tokens and then one of its members: exact, with noise for 2 * sqrt(vocab) values only.

    One uniform draw against cumulative sums would need less still, but rounding in any logit would move every
    boundary after it, and seeded requests would not repeat across batch sizes.
    """
    groups = _in_groups(logits[None])[0]
    width = groups.shape[1]
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
    noise = jax.random.gumbel(key, (len(groups) + width,), jnp.float32)
    # A greedy row shares these launches. With no noise, it takes the first group that holds the maximum, which is 0.
    # The barrier keeps the choice in the noise's own launch.
    noise = lax.optimization_barrier(jnp.where(is_greedy, 0, noise))
    masses = jnp.where(is_greedy & (groups < 0), 0, jnp.exp(groups)).sum(axis=-1)
    group = _argmax(jnp.log(jnp.minimum(masses, jnp.where(is_greedy, 1, jnp.inf))) + noise[width:])
    tokens = jnp.where(is_finite, group * width + jnp.arange(width, dtype=jnp.int32), NON_FINITE)
    return _token_of_max(groups[group] + noise[:width], tokens)


def _nan_as_infinity(logits: jax.Array) -> jax.Array:
    """Turns NaN into infinity, so that a row's maximum tells whether it is finite, and no filter meets a NaN."""
    return jnp.where(jnp.isnan(logits), jnp.inf, logits)


def _in_groups(logits: jax.Array) -> jax.Array:
    """Reshapes logits to [rows, groups, width], where both are near the square root of the vocabulary's size."""
    rows, vocab = logits.shape
    width = 1 << math.isqrt(vocab).bit_length()
    return jnp.pad(logits, ((0, 0), (0, -vocab % width)), constant_values=-jnp.inf).reshape(rows, -1, width)


def _argmax(values: jax.Array) -> jax.Array:
    return jnp.argmax(values, axis=-1).astype(jnp.int32)


def _token_of_max(values: jax.Array, tokens: jax.Array) -> jax.Array:
    """Returns `tokens[argmax(values)]`, in one launch."""

    def better(one: tuple[jax.Array, ...], other: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        value, token = one
        other_value, other_token = other
        is_one = (value > other_value) | ((value == other_value) & (token < other_token))
        return lax.select(is_one, value, other_value), lax.select(is_one, token, other_token)

    worst = np.float32(-np.inf), np.int32(np.iinfo(np.int32).max)
    return lax.reduce((values, tokens), worst, better, (0,))[1]
