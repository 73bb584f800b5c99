"""Changes logits by each request's rules and history: bias and bans, penalties, and its grammar's mask.

Penalties read a running count of each token, and never the history itself, so their cost doesn't follow its width.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax

# The bits of `ProcessorTables.token_stats`.
IS_STOP = np.uint32(1)
IN_PROMPT = np.uint32(2)
_ONE_BAD_WORD = np.uint32(1 << 2)  # ten bits count the bad words that the token would complete; only within a step
ONE_OUTPUT = np.uint32(1 << 12)  # twenty bits count the token in the output, so a count wraps to 0 after 1,048,575

_NO_TOKEN = jnp.iinfo(jnp.int32).max  # out of range, so it isn't counted

# The bits of a token's priority.
_ALLOWED = np.int8(1)
_UNBANNED_AND_ALLOWED = np.int8(2)
_UNBANNED_AND_NO_BAD_WORD = np.int8(4)


class ProcessorSettings(NamedTuple):
    """The penalties and limits of each row. A row is one sample, and a request with drafts has several."""

    presence_penalty: jax.Array  # [rows] float32
    frequency_penalty: jax.Array  # [rows] float32
    repetition_penalty: jax.Array  # [rows] float32
    prompt_len: jax.Array  # [rows]
    min_tokens: jax.Array  # [rows]
    is_enabled: jax.Array  # [rows] bool; where it is false, penalties are neutral and the tables are someone else's


class ProcessorTables(NamedTuple):
    """Biases, token counts and bad words. The device keeps a row for each slot, which a sampler gathers by sample."""

    bias: jax.Array  # [rows, vocab] float32; minus infinity bans a token
    token_stats: jax.Array  # [rows, vocab] uint32
    # Bad words lie end to end.
    word_tokens: jax.Array  # [rows, width] the vocabulary's size where unused
    tokens_before: jax.Array  # [rows, width] how many of the same word come before each
    tokens_after: jax.Array  # [rows, width]


class History(NamedTuple):
    """The tokens that come before each row's sample."""

    token_ids: jax.Array  # [slots, max_model_len] the prompt, the output, any drafts, and then anything
    slots: jax.Array  # [rows]
    lengths: jax.Array  # [rows]
    rows_per_slot: int  # a slot's rows lie together, and the one with index i follows i drafts

    def look_back(self, distances: jax.Array) -> jax.Array:
        """Returns [rows, n] the tokens that lie this far before each row's sample."""
        positions = self.lengths[:, None] - distances
        return self.token_ids.at[self.slots[:, None], positions].get(mode="clip", wrap_negative_indices=False)


def apply_logits_processors(
    logits: jax.Array,  # [rows, vocab] float32
    settings: ProcessorSettings,
    tables: ProcessorTables,
    masks: jax.Array,  # [rows, words] uint32, a bit for each token that the row's grammar allows
    history: History,
) -> jax.Array:
    vocab_size = logits.shape[1]
    stats = _count_bad_words_and_drafts(
        tables.token_stats, _last_tokens_of_bad_words(settings, tables, history), _drafts(history)
    )
    is_bad_word = stats & (ONE_OUTPUT - _ONE_BAD_WORD) != 0
    biased = _apply_bias(logits, settings, tables.bias, stats & IS_STOP != 0, history.lengths)
    penalised = _apply_penalties(biased, settings, stats & IN_PROMPT != 0, stats // ONE_OUTPUT)
    is_allowed = _unpack_masks(masks, vocab_size)

    # Something must be sampled. So bad words give way where they would leave nothing, and all processors give way
    # where they leave nothing that the grammar allows. A row's best priority decides both, in one pass.
    is_unbanned = biased != -jnp.inf
    priorities = (
        jnp.where(is_unbanned & ~is_bad_word, _UNBANNED_AND_NO_BAD_WORD, 0)
        | jnp.where(is_unbanned & is_allowed, _UNBANNED_AND_ALLOWED, 0)
        | jnp.where(is_allowed, _ALLOWED, 0)
    )
    best = priorities.max(axis=1, keepdims=True)
    processed = jnp.where(priorities == best, penalised, -jnp.inf)
    # Token by token from the priorities, since a second reading of the masks or a test by row would each take a launch.
    allowed = priorities & _ALLOWED
    keeps_processors = (best & (allowed << 1)) != 0  # the shift turns _ALLOWED into _UNBANNED_AND_ALLOWED
    processed = jnp.where(allowed != 0, jnp.where(keeps_processors, processed, logits), -jnp.inf)
    return jnp.where(logits < jnp.inf, processed, logits)  # no ban may hide a NaN or an overflow from the sampler


def count_outputs(tables: ProcessorTables, slots: jax.Array, tokens: jax.Array) -> ProcessorTables:
    """Adds [rows] sampled tokens to the tables of all slots. Negative ones are left out."""
    token_stats = tables.token_stats.at[slots, tokens].add(ONE_OUTPUT, mode="drop", wrap_negative_indices=False)
    return tables._replace(token_stats=token_stats)


def _apply_bias(
    logits: jax.Array, settings: ProcessorSettings, bias: jax.Array, is_stop: jax.Array, lengths: jax.Array
) -> jax.Array:
    is_early = lengths - settings.prompt_len < settings.min_tokens
    biased = jnp.where(is_early[:, None] & is_stop, -jnp.inf, logits + bias)
    return jnp.where(settings.is_enabled[:, None], biased, logits)


def _last_tokens_of_bad_words(settings: ProcessorSettings, tables: ProcessorTables, history: History) -> jax.Array:
    """Returns [rows, width] the last token of each bad word whose other tokens end the output, and else no token."""
    is_last = tables.tokens_after == 0
    is_in_prompt = history.lengths[:, None] - tables.tokens_after < settings.prompt_len[:, None]
    differs = ~is_last & ((history.look_back(tables.tokens_after) != tables.word_tokens) | is_in_prompt)
    entries = jnp.arange(differs.shape[1], dtype=jnp.int32)[None]
    last_difference = lax.cummax(jnp.where(differs, entries, -1), axis=1)
    is_matched = last_difference < entries - tables.tokens_before
    return jnp.where(settings.is_enabled[:, None] & is_last & is_matched, tables.word_tokens, _NO_TOKEN)


def _drafts(history: History) -> jax.Array:
    """Returns [rows, rows_per_slot - 1] the drafts before each row, which no table has counted, and else no token."""
    distances = jnp.arange(1, history.rows_per_slot, dtype=jnp.int32)[None]
    num_drafts = jnp.arange(len(history.slots), dtype=jnp.int32)[:, None] % history.rows_per_slot
    return jnp.where(distances <= num_drafts, history.look_back(distances), _NO_TOKEN)


def _count_bad_words_and_drafts(token_stats: jax.Array, bad_tokens: jax.Array, drafts: jax.Array) -> jax.Array:
    """Adds the bad words' last tokens and the drafts to the counts, in one scatter and so in one launch."""
    tokens = jnp.concatenate([bad_tokens, drafts], axis=1)
    amounts = jnp.where(jnp.arange(tokens.shape[1]) < bad_tokens.shape[1], _ONE_BAD_WORD, ONE_OUTPUT)
    rows = jnp.arange(len(tokens), dtype=jnp.int32)[:, None]
    return token_stats.at[rows, tokens].add(amounts[None], mode="drop")


def _apply_penalties(
    logits: jax.Array, settings: ProcessorSettings, is_in_prompt: jax.Array, output_counts: jax.Array
) -> jax.Array:
    is_in_output = output_counts > 0
    repetition = settings.repetition_penalty[:, None]
    repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(is_in_prompt | is_in_output, repeated, logits)
    logits -= settings.frequency_penalty[:, None] * output_counts.astype(jnp.float32)
    logits -= jnp.where(is_in_output, settings.presence_penalty[:, None], 0)
    return jnp.maximum(logits, jnp.finfo(jnp.float32).min)  # a penalty that overflows must not ban the last token


def _unpack_masks(masks: jax.Array, vocab_size: int) -> jax.Array:
    """Turns [rows, words] bit masks into [rows, vocab] booleans."""
    bits = (masks[..., None] >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
    return rearrange(bits, "row word bit -> row (word bit)")[:, :vocab_size] != 0
