"""Changes logits by each request's rules and history: bias and bans, then penalties."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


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


def adjust(
    logits: jax.Array,  # [rows, vocab] float32
    settings: AdjustmentSettings,
    rules: RuleTables,
    history: jax.Array,  # [rows, max_model_len] the prompt and the output, and then anything
    lengths: jax.Array,  # [rows]
) -> jax.Array:
    return _penalise(_apply_rules(logits, settings, rules, history, lengths), settings, history, lengths)


def _apply_rules(
    logits: jax.Array, settings: AdjustmentSettings, rules: RuleTables, history: jax.Array, lengths: jax.Array
) -> jax.Array:
    is_early = lengths - settings.prompt_len < settings.min_tokens
    ruled = jnp.where(is_early[:, None] & rules.is_stop, -jnp.inf, logits + rules.bias)

    # A word's last token is banned when the output ends in all its others.
    positions = lengths[:, None] - rules.tokens_after
    found = jnp.take_along_axis(history, positions, axis=1, mode="clip")
    differs = (rules.tokens_after > 0) & ((found != rules.word_tokens) | (positions < settings.prompt_len[:, None]))
    differences = jnp.cumulative_sum(differs.astype(jnp.int32), axis=1, include_initial=True)
    starts = jnp.arange(differs.shape[1])[None] - rules.tokens_before
    is_due = (rules.tokens_after == 0) & (
        differences[:, 1:] == jnp.take_along_axis(differences, starts, 1, mode="clip")
    )
    banned = jnp.where(is_due, rules.word_tokens, logits.shape[1])
    without_words = ruled.at[jnp.arange(len(logits))[:, None], banned].set(-jnp.inf, mode="drop")
    # Something must be sampled, so bad words give way where they would leave nothing.
    ruled = jnp.where(without_words.max(axis=1, keepdims=True) > -jnp.inf, without_words, ruled)
    return jnp.where(settings.has_rules[:, None], ruled, logits)


def _penalise(logits: jax.Array, settings: AdjustmentSettings, history: jax.Array, lengths: jax.Array) -> jax.Array:
    (rows, vocab), positions = logits.shape, jnp.arange(history.shape[1])[None]
    part = (positions >= settings.prompt_len[:, None]).astype(jnp.int32)
    where = jnp.arange(rows)[:, None], part, jnp.where(positions < lengths[:, None], history, vocab)
    in_prompt, in_output = jnp.unstack(jnp.zeros((rows, 2, vocab), jnp.float32).at[where].add(1, mode="drop"), axis=1)
    presence, frequency, repetition = (penalty[:, None] for penalty in settings[:3])
    logits = jnp.where(
        in_prompt + in_output > 0, jnp.where(logits > 0, logits / repetition, logits * repetition), logits
    )
    return logits - frequency * in_output - presence * (in_output > 0)


def apply_masks(adjusted: jax.Array, logits: jax.Array, masks: jax.Array) -> jax.Array:
    """`masks` is [rows, words] uint32, a bit for each token. Bans give way where they leave nothing that it allows."""
    bits = (masks[..., None] >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
    is_allowed = bits.reshape(len(masks), -1)[:, : logits.shape[1]] != 0
    adjusted = jnp.where(is_allowed, adjusted, -jnp.inf)
    return jnp.where(adjusted.max(axis=1, keepdims=True) > -jnp.inf, adjusted, jnp.where(is_allowed, logits, -jnp.inf))
