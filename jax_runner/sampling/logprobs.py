"""Log-probabilities of given tokens and of their likeliest rivals."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Of a prompt's logits. A GPU reads the whole head for each part, so it takes as many as 1 GiB holds.
CPU_ROWS_AT_ONCE = 64
GPU_LOGITS_AT_ONCE = 1 << 28


class Scores(NamedTuple):
    logprobs: jax.Array  # [rows] of the given tokens
    ranks: jax.Array  # [rows] 1 is the likeliest
    top_ids: jax.Array  # [rows, top] likeliest first
    top_logprobs: jax.Array  # [rows, top]


def score(logits: jax.Array, token_ids: jax.Array, top: int) -> Scores:
    """[rows, vocab] logits and [rows] tokens."""

    def on_cpu() -> tuple[jax.Array, ...]:
        # The maximum is found apart, since XLA sorts everything if a part of `top_k`'s result is taken.
        return *lax.top_k(logits, top), logits.max(axis=-1, keepdims=True)

    def on_gpu() -> tuple[jax.Array, ...]:
        best_logits, best_ids = top_k_by_groups(logits, max(top, 1))
        return best_logits[:, :top], best_ids[:, :top], best_logits[:, :1]

    top_logits, top_ids, peak = lax.platform_dependent(cpu=on_cpu, default=on_gpu)
    normaliser = peak + jnp.log(jnp.exp(logits - peak).sum(axis=-1, keepdims=True))
    given = jnp.take_along_axis(logits, token_ids[:, None], axis=-1, mode="clip")
    ranks = 1 + (logits > given).sum(axis=-1, dtype=jnp.int32)
    return Scores((given - normaliser)[:, 0], ranks, top_ids, top_logits - normaliser)


def score_hidden(
    hidden: jax.Array,
    token_ids: jax.Array,
    to_logits: Callable[[jax.Array], jax.Array],
    top: int,
    at_once: int = CPU_ROWS_AT_ONCE,
) -> Scores:
    """Scores [rows, hidden] states some rows at a time: a long prompt's logits would take gigabytes."""
    rows = len(hidden)
    if rows <= at_once:
        return score(to_logits(hidden), token_ids, top)
    hidden = jnp.pad(hidden, ((0, -rows % at_once), (0, 0))).reshape(-1, at_once, hidden.shape[1])
    token_ids = jnp.pad(token_ids, (0, -rows % at_once)).reshape(-1, at_once)
    scores = lax.map(lambda part: score(to_logits(part[0]), part[1], top), (hidden, token_ids))
    return jax.tree.map(lambda field: lax.collapse(field, 0, 2)[:rows], scores)


def top_k_by_groups(logits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`, which on a GPU may sort it all. The best k tokens lie in the k groups with the best maxima."""
    rows, vocab = logits.shape
    width = 1 << (math.isqrt(vocab // k).bit_length() - 1)  # so that the two sorts are about as long
    groups = jnp.pad(logits, ((0, 0), (0, -vocab % width)), constant_values=-jnp.inf).reshape(rows, -1, width)
    _, best_groups = _take_best(groups.max(axis=-1), lax.broadcasted_iota(jnp.int32, groups.shape[:2], 1), k)
    candidates = jnp.take_along_axis(groups, best_groups[:, :, None], axis=1, mode="clip")
    token_ids = best_groups[:, :, None] * width + lax.broadcasted_iota(jnp.int32, candidates.shape, 2)
    return _take_best(candidates.reshape(rows, -1), token_ids.reshape(rows, -1), k)


def _take_best(values: jax.Array, ids: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """From [rows, n] to [rows, k]. Of equal values, the one with the lower id comes first."""
    negated, ids = lax.sort((-values, ids), is_stable=False, num_keys=2)
    return -negated[:, :k], ids[:, :k]
