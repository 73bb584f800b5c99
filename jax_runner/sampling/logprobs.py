"""Log-probabilities of given tokens and of the likeliest ones."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A prompt is scored in parts, since its logits would take gigabytes. A CPU takes the smallest.
_MIN_ROWS_AT_ONCE = 64
# On a GPU, each part costs a read of the whole head and nine launches, so its logits take up to these 1.3 GiB: three
# parts for 8,192 tokens of Llama 3. A small model may have little memory, so they also follow its size.
_MAX_LOGITS_AT_ONCE = 360_000_000
_WEIGHTS_PER_LOGIT = 20
_MAX_UNROLLED_PARTS = 4

type HeadInputs = Any  # [rows, hidden] states, or a tree of them and other arrays by row
type ToLogits = Callable[[HeadInputs], jax.Array]


class LogprobsTensors(NamedTuple):
    logprobs: jax.Array  # [rows] of the given tokens
    ranks: jax.Array  # [rows] 1 is the likeliest
    top_ids: jax.Array  # [rows, top] likeliest first
    top_logprobs: jax.Array  # [rows, top]


class _Summary(NamedTuple):
    """All that is needed of some rows' logits."""

    given: jax.Array  # [rows] the given tokens' logits
    num_above: jax.Array  # [rows] how many logits are higher
    row_sum: jax.Array  # [rows] the sum of exp(logit - the highest)
    candidates: jax.Array  # [rows, top, width] the logits of the groups with the best maxima, which hold the best
    groups: jax.Array  # [rows, top] those groups


def compute_logprobs(logits: jax.Array, token_ids: jax.Array, top: int) -> LogprobsTensors:
    """Returns the logprobs of [rows] tokens and of the `top` likeliest, from [rows, vocab] logits."""
    return lax.platform_dependent(
        cpu=lambda: _logprobs_by_top_k(logits, token_ids, top),
        default=lambda: logprobs_by_groups(logits, token_ids, top),
    )


def logprobs_by_groups(logits: jax.Array, token_ids: jax.Array, top: int) -> LogprobsTensors:
    """Computes logprobs by sorting groups' maxima and then the best groups. On a GPU, `lax.top_k` may sort all."""
    return _finish(_summarise(logits, token_ids, top), top)


def gpu_rows_at_once(vocab_size: int, weights: Sequence[jax.Array]) -> int:
    num_weights = sum(weight.size for weight in weights)
    num_logits = min(_MAX_LOGITS_AT_ONCE, num_weights // _WEIGHTS_PER_LOGIT)
    return max(1, num_logits // vocab_size // _MIN_ROWS_AT_ONCE) * _MIN_ROWS_AT_ONCE


def logprobs_from_hidden(
    hidden: HeadInputs, token_ids: jax.Array, to_logits: ToLogits, top: int, at_once: int = _MIN_ROWS_AT_ONCE
) -> LogprobsTensors:
    """Scores [rows, hidden] states in a loop over parts."""
    rows = len(token_ids)
    at_once = min(rows, at_once)

    def in_parts(array: jax.Array) -> jax.Array:
        padding = [(0, -rows % at_once)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, at_once, *array.shape[1:])

    parts = jax.tree.map(in_parts, (hidden, token_ids))
    by_part = lax.map(lambda part: compute_logprobs(to_logits(part[0]), part[1], top), parts)
    return jax.tree.map(lambda field: lax.collapse(field, 0, 2)[:rows], by_part)


def logprobs_from_hidden_on_gpu(
    hidden: HeadInputs, token_ids: jax.Array, to_logits: ToLogits, top: int, at_once: int
) -> LogprobsTensors:
    """Scores [rows, hidden] states in parts. A few parts are unrolled and finished together, in half the launches."""
    if len(token_ids) > _MAX_UNROLLED_PARTS * at_once:
        return logprobs_from_hidden(hidden, token_ids, to_logits, top, at_once)
    summaries: list[_Summary] = []
    for start in range(0, len(token_ids), at_once):
        # The barrier keeps the parts in turn, so that only one's logits are alive.
        hidden, summaries = lax.optimization_barrier((hidden, summaries))
        own_hidden, own_ids = jax.tree.map(operator.itemgetter(slice(start, start + at_once)), (hidden, token_ids))
        summaries.append(_summarise(to_logits(own_hidden), own_ids, top))
    return _finish(jax.tree.map(lambda *parts: jnp.concatenate(parts), *summaries), top)


def _logprobs_by_top_k(logits: jax.Array, token_ids: jax.Array, top: int) -> LogprobsTensors:
    normaliser = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    normaliser = jnp.where(jnp.isfinite(normaliser), normaliser, jnp.nan)  # an overflow must not pass for a ban
    given = jnp.take_along_axis(logits, token_ids[:, None], axis=-1, mode="clip")
    top_logits, top_ids = lax.top_k(logits, top)
    ranks = 1 + (logits > given).sum(axis=-1, dtype=jnp.int32)
    return LogprobsTensors((given - normaliser)[:, 0], ranks, top_ids, top_logits - normaliser)


def _summarise(logits: jax.Array, token_ids: jax.Array, top: int) -> _Summary:
    rows, vocab = logits.shape
    num_kept = max(top, 1)  # the best group also gives the maximum
    width = 1 << (math.isqrt(vocab // num_kept).bit_length() - 1)  # so that the two sorts are about as long
    groups = jnp.pad(logits, ((0, 0), (0, -vocab % width)), constant_values=-jnp.inf).reshape(rows, -1, width)
    group_ids = lax.broadcasted_iota(jnp.int32, groups.shape[:2], 1)
    maxima, best_groups = _take_best(groups.max(axis=-1), group_ids, num_kept)
    candidates = jnp.take_along_axis(groups, best_groups[:, :, None], axis=1, mode="clip")
    given = jnp.take_along_axis(logits, token_ids[:, None], axis=-1, mode="clip")
    terms = (logits > given).astype(jnp.int32), jnp.exp(logits - maxima[:, :1])
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    # As one reduction, the two sums share their launches.
    num_above, row_sum = lax.reduce(terms, zeros, lambda one, other: tuple(map(lax.add, one, other)), (1,))
    return _Summary(given[:, 0], num_above, row_sum, candidates, best_groups)


def _finish(summary: _Summary, top: int) -> LogprobsTensors:
    rows, num_kept, width = summary.candidates.shape
    token_ids = summary.groups[:, :, None] * width + lax.broadcasted_iota(jnp.int32, summary.candidates.shape, 2)
    best_logits, best_ids = _take_best(summary.candidates.reshape(rows, -1), token_ids.reshape(rows, -1), num_kept)
    normaliser = best_logits[:, 0] + jnp.log(summary.row_sum)
    top_logprobs = best_logits[:, :top] - normaliser[:, None]
    return LogprobsTensors(summary.given - normaliser, 1 + summary.num_above, best_ids[:, :top], top_logprobs)


def _take_best(values: jax.Array, ids: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns the [rows, k] highest of [rows, n] values, and their ids. Of equal values, the lower id comes first."""
    negated, ids = lax.sort((-values, ids), is_stable=False, num_keys=2)
    return -negated[:, :k], ids[:, :k]
