"""Log-probabilities of given tokens and of their likeliest rivals."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_ROWS_AT_ONCE = 64


class Scores(NamedTuple):
    logprobs: jax.Array  # [rows] of the given tokens
    ranks: jax.Array  # [rows] 1 is the likeliest
    top_ids: jax.Array  # [rows, top] likeliest first
    top_logprobs: jax.Array  # [rows, top]


def score(logits: jax.Array, token_ids: jax.Array, top: int) -> Scores:
    """[rows, vocab] logits and [rows] tokens."""
    normaliser = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    given = jnp.take_along_axis(logits, token_ids[:, None], axis=-1, mode="clip")
    top_logits, top_ids = lax.top_k(logits, top)
    ranks = 1 + (logits > given).sum(axis=-1, dtype=jnp.int32)
    return Scores((given - normaliser)[:, 0], ranks, top_ids, top_logits - normaliser)


def score_hidden(
    hidden: jax.Array, token_ids: jax.Array, to_logits: Callable[[jax.Array], jax.Array], top: int
) -> Scores:
    """Scores [rows, hidden] states a few rows at a time: a long prompt's logits would take gigabytes."""
    rows = len(hidden)
    at_once = min(rows, _ROWS_AT_ONCE)
    hidden = jnp.pad(hidden, ((0, -rows % at_once), (0, 0))).reshape(-1, at_once, hidden.shape[1])
    token_ids = jnp.pad(token_ids, (0, -rows % at_once)).reshape(-1, at_once)
    scores = lax.map(lambda part: score(to_logits(part[0]), part[1], top), (hidden, token_ids))
    return jax.tree.map(lambda field: lax.collapse(field, 0, 2)[:rows], scores)
