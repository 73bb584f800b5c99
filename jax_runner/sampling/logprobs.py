"""Log-probabilities of given tokens and of their likeliest rivals."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_CPU_ROWS_AT_ONCE = 64
# On a GPU, each part of a prompt costs a read of the whole head and nine launches. With these 1.3 GiB, a step of 8,192
# tokens has three parts for Llama 3's vocabulary.
_GPU_LOGITS_AT_ONCE = 360_000_000
_GPU_ROW_MULTIPLE = 64  # of the products' tiles

type ToLogits = Callable[[jax.Array], jax.Array]


class Scores(NamedTuple):
    logprobs: jax.Array  # [rows] of the given tokens
    ranks: jax.Array  # [rows] 1 is the likeliest
    top_ids: jax.Array  # [rows, top] likeliest first
    top_logprobs: jax.Array  # [rows, top]


class _Summary(NamedTuple):
    """All that is needed of some rows' logits."""

    given: jax.Array  # [rows] the given tokens' logits
    num_above: jax.Array  # [rows] how many logits are higher
    total: jax.Array  # [rows] the sum of exp(logit - the highest)
    candidates: jax.Array  # [rows, top, width] the logits of the groups with the best maxima, which hold the best
    groups: jax.Array  # [rows, top] those groups


def score(logits: jax.Array, token_ids: jax.Array, top: int) -> Scores:
    """[rows, vocab] logits and [rows] tokens."""
    return lax.platform_dependent(
        cpu=lambda: _score_by_top_k(logits, token_ids, top), default=lambda: score_by_groups(logits, token_ids, top)
    )


def score_by_groups(logits: jax.Array, token_ids: jax.Array, top: int) -> Scores:
    """The way for a GPU, where `lax.top_k` may sort the whole vocabulary."""
    return _finish(_summarise(logits, token_ids, top), top)


def score_hidden_in_a_loop(hidden: jax.Array, token_ids: jax.Array, to_logits: ToLogits, top: int) -> Scores:
    """Scores [rows, hidden] states a few rows at a time, for a CPU: a long prompt's logits would take gigabytes."""
    rows = len(hidden)
    at_once = min(rows, _CPU_ROWS_AT_ONCE)
    hidden = jnp.pad(hidden, ((0, -rows % at_once), (0, 0))).reshape(-1, at_once, hidden.shape[1])
    token_ids = jnp.pad(token_ids, (0, -rows % at_once)).reshape(-1, at_once)
    scores = lax.map(lambda part: score(to_logits(part[0]), part[1], top), (hidden, token_ids))
    return jax.tree.map(lambda field: lax.collapse(field, 0, 2)[:rows], scores)


def gpu_rows_at_once(vocab_size: int) -> int:
    return _GPU_LOGITS_AT_ONCE // vocab_size // _GPU_ROW_MULTIPLE * _GPU_ROW_MULTIPLE


def score_hidden_unrolled(
    hidden: jax.Array, token_ids: jax.Array, to_logits: ToLogits, top: int, at_once: int
) -> Scores:
    """The same for a GPU, in few launches: parts of `at_once` rows are summarised in turn, and finished together."""
    summaries: list[_Summary] = []
    for start in range(0, len(hidden), at_once):
        # The barrier keeps the parts in turn, so that only one's logits are alive.
        hidden, summaries = lax.optimization_barrier((hidden, summaries))
        part = slice(start, start + at_once)
        summaries.append(_summarise(to_logits(hidden[part]), token_ids[part], top))
    return _finish(jax.tree.map(lambda *parts: jnp.concatenate(parts), *summaries), top)


def _score_by_top_k(logits: jax.Array, token_ids: jax.Array, top: int) -> Scores:
    normaliser = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    given = jnp.take_along_axis(logits, token_ids[:, None], axis=-1, mode="clip")
    top_logits, top_ids = lax.top_k(logits, top)
    ranks = 1 + (logits > given).sum(axis=-1, dtype=jnp.int32)
    return Scores((given - normaliser)[:, 0], ranks, top_ids, top_logits - normaliser)


def _summarise(logits: jax.Array, token_ids: jax.Array, top: int) -> _Summary:
    rows, vocab = logits.shape
    num_kept = max(top, 1)  # the best group also gives the peak
    width = 1 << (math.isqrt(vocab // num_kept).bit_length() - 1)  # so that the two sorts are about as long
    groups = jnp.pad(logits, ((0, 0), (0, -vocab % width)), constant_values=-jnp.inf).reshape(rows, -1, width)
    group_ids = lax.broadcasted_iota(jnp.int32, groups.shape[:2], 1)
    maxima, best_groups = _take_best(groups.max(axis=-1), group_ids, num_kept)
    candidates = jnp.take_along_axis(groups, best_groups[:, :, None], axis=1, mode="clip")
    given = jnp.take_along_axis(logits, token_ids[:, None], axis=-1, mode="clip")
    terms = (logits > given).astype(jnp.int32), jnp.exp(logits - maxima[:, :1])
    # As one reduction, the two sums share their launches.
    num_above, total = lax.reduce(terms, (0, 0.0), lambda one, other: tuple(map(lax.add, one, other)), (1,))
    return _Summary(given[:, 0], num_above, total, candidates, best_groups)


def _finish(summary: _Summary, top: int) -> Scores:
    rows, num_kept, width = summary.candidates.shape
    token_ids = summary.groups[:, :, None] * width + lax.broadcasted_iota(jnp.int32, summary.candidates.shape, 2)
    best_logits, best_ids = _take_best(summary.candidates.reshape(rows, -1), token_ids.reshape(rows, -1), num_kept)
    normaliser = best_logits[:, 0] + jnp.log(summary.total)
    top_logprobs = best_logits[:, :top] - normaliser[:, None]
    return Scores(summary.given - normaliser, 1 + summary.num_above, best_ids[:, :top], top_logprobs)


def _take_best(values: jax.Array, ids: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """From [rows, n] to [rows, k]. Of equal values, the one with the lower id comes first."""
    negated, ids = lax.sort((-values, ids), is_stable=False, num_keys=2)
    return -negated[:, :k], ids[:, :k]
