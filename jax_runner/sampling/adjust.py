"""Changes logits by each request's rules and history: bias and bans, penalties, and its grammar's mask."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_NO_TOKEN = jnp.iinfo(jnp.int32).max  # out of range, so it isn't counted
# The bits of a token's grade.
_ALLOWED = np.int8(1)
_UNBANNED_AND_ALLOWED = np.int8(2)
_UNBANNED_AND_NO_BAD_WORD = np.int8(4)


class AdjustmentSettings(NamedTuple):
    presence_penalty: jax.Array  # [rows] float32
    frequency_penalty: jax.Array  # [rows] float32
    repetition_penalty: jax.Array  # [rows] float32
    prompt_len: jax.Array  # [rows]
    min_tokens: jax.Array  # [rows]
    has_rules: jax.Array  # [rows] bool; where it is false, the row of the tables is someone else's


class RuleTables(NamedTuple):
    bias: jax.Array  # [rows, vocab] float32; minus infinity bans a token
    is_stop: jax.Array  # [rows, vocab] bool
    # Bad words lie end to end.
    word_tokens: jax.Array  # [rows, width] the vocabulary's size where unused
    tokens_before: jax.Array  # [rows, width] how many of the same word come before each
    tokens_after: jax.Array  # [rows, width]


class _TokenCounts(NamedTuple):
    in_prompt: jax.Array  # [rows, vocab]
    in_output: jax.Array  # [rows, vocab]
    as_bad_word: jax.Array  # [rows, vocab] the bad words that the token would complete


def adjust(
    logits: jax.Array,  # [rows, vocab] float32
    settings: AdjustmentSettings,
    rules: RuleTables,
    masks: jax.Array,  # [rows, words] uint32, a bit for each token that the row's grammar allows
    history: jax.Array,  # [rows, max_model_len] the prompt and the output, and then anything
    lengths: jax.Array,  # [rows]
) -> jax.Array:
    vocab = logits.shape[1]
    counts = _count_tokens(settings, history, lengths, _due_bad_words(settings, rules, history, lengths), vocab)
    biased = _bias(logits, settings, rules, lengths)
    is_allowed = _unpack_masks(masks, vocab)

    # Something must be sampled. So bad words give way where they would leave nothing, and all adjustments give way
    # where they leave nothing that the grammar allows. A row's best grade decides both, in one pass.
    is_unbanned = biased != -jnp.inf
    grades = (
        jnp.where(is_unbanned & (counts.as_bad_word == 0), _UNBANNED_AND_NO_BAD_WORD, 0)
        | jnp.where(is_unbanned & is_allowed, _UNBANNED_AND_ALLOWED, 0)
        | jnp.where(is_allowed, _ALLOWED, 0)
    )
    best = grades.max(axis=1, keepdims=True)
    adjusted = jnp.where(grades == best, _penalise(biased, settings, counts), -jnp.inf)
    # Token by token from the grades, since a second reading of the masks or a test by row would each take a launch.
    allowed = grades & _ALLOWED
    keeps_adjustments = best & (allowed * _UNBANNED_AND_ALLOWED) != 0
    return jnp.where(allowed != 0, jnp.where(keeps_adjustments, adjusted, logits), -jnp.inf)


def _bias(logits: jax.Array, settings: AdjustmentSettings, rules: RuleTables, lengths: jax.Array) -> jax.Array:
    is_early = lengths - settings.prompt_len < settings.min_tokens
    biased = jnp.where(is_early[:, None] & rules.is_stop, -jnp.inf, logits + rules.bias)
    return jnp.where(settings.has_rules[:, None], biased, logits)


def _due_bad_words(
    settings: AdjustmentSettings, rules: RuleTables, history: jax.Array, lengths: jax.Array
) -> jax.Array:
    """[rows, width] the last token of each bad word whose other tokens end the output; elsewhere, no token."""
    positions = lengths[:, None] - rules.tokens_after
    found = jnp.take_along_axis(history, positions, axis=1, mode="clip")
    differs = (rules.tokens_after > 0) & ((found != rules.word_tokens) | (positions < settings.prompt_len[:, None]))
    entries = jnp.arange(differs.shape[1], dtype=jnp.int32)[None]
    last_difference = lax.cummax(jnp.where(differs, entries, -1), axis=1)
    is_matched = last_difference < entries - rules.tokens_before
    is_due = settings.has_rules[:, None] & (rules.tokens_after == 0) & is_matched
    return jnp.where(is_due, rules.word_tokens, _NO_TOKEN)


def _count_tokens(
    settings: AdjustmentSettings, history: jax.Array, lengths: jax.Array, bad_tokens: jax.Array, vocab: int
) -> _TokenCounts:
    """All three in one scatter, since each array would take a launch to clear and one to fill."""
    positions = jnp.arange(history.shape[1], dtype=jnp.int32)[None]
    tokens = jnp.concatenate([jnp.where(positions < lengths[:, None], history, _NO_TOKEN), bad_tokens], axis=1)
    in_output = (positions >= settings.prompt_len[:, None]).astype(jnp.int32)
    fields = jnp.concatenate([in_output, jnp.full_like(bad_tokens, _TokenCounts._fields.index("as_bad_word"))], axis=1)
    rows = jnp.arange(len(history), dtype=jnp.int32)[:, None]
    counts = jnp.zeros((len(history), len(_TokenCounts._fields), vocab), jnp.int32)
    return _TokenCounts(*jnp.unstack(counts.at[rows, fields, tokens].add(1, mode="drop"), axis=1))


def _penalise(logits: jax.Array, settings: AdjustmentSettings, counts: _TokenCounts) -> jax.Array:
    repetition = settings.repetition_penalty[:, None]
    repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(counts.in_prompt + counts.in_output > 0, repeated, logits)
    logits -= settings.frequency_penalty[:, None] * counts.in_output.astype(jnp.float32)
    logits -= jnp.where(counts.in_output > 0, settings.presence_penalty[:, None], 0)
    return jnp.maximum(logits, jnp.finfo(jnp.float32).min)  # a penalty that overflows must not ban the last token


def _unpack_masks(masks: jax.Array, vocab: int) -> jax.Array:
    """[rows, vocab] bool."""
    bits = (masks[..., None] >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
    return bits.reshape(len(masks), -1)[:, :vocab] != 0
