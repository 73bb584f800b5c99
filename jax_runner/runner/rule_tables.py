"""Each slot's token rules on the device. The tables are as wide as the vocabulary, so no list has a limit."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ..engine.records import MAX_BAD_WORD_TOKENS, TokenRules
from ..sampling.adjust import RuleTables

NO_RULES = TokenRules({}, None, (), ())


def blank_rules(num_slots: int, vocab_size: int) -> RuleTables:
    rows = pack_rules(NO_RULES, vocab_size)
    return RuleTables(*(jnp.zeros((num_slots, len(row)), row.dtype) for row in rows))


def pack_rules(rules: TokenRules, vocab_size: int) -> tuple[np.ndarray, ...]:
    """One slot's row of each table."""
    bias, is_stop = np.zeros(vocab_size, np.float32), np.zeros(vocab_size, bool)
    if rules.allowed is not None:
        bias[:] = -np.inf
        bias[list(rules.allowed)] = 0
    bias[list(rules.bias)] += np.array(list(rules.bias.values()), np.float32)
    is_stop[list(rules.stop_ids)] = True
    entries = [(token, at, len(word) - 1 - at) for word in rules.bad_words for at, token in enumerate(word)]
    words = np.tile(np.array([vocab_size, 0, 0], np.int32), (MAX_BAD_WORD_TOKENS, 1))
    words[: len(entries)] = np.reshape(entries, (-1, 3))
    return bias, is_stop, *words.T


def set_rules(tables: RuleTables, slot: jax.Array, rows: tuple[jax.Array, ...]) -> RuleTables:
    """`slot` is [1]."""
    return RuleTables(*(table.at[slot[0]].set(row, mode="drop") for table, row in zip(tables, rows, strict=True)))


def pack_masks(masks: Mapping[int, bytes], rows: int, vocab_size: int) -> np.ndarray:
    """[rows, words] a grammar's bits for some rows, and all tokens for the others."""
    upload = np.full((rows, -(-vocab_size // 32)), 0xFFFFFFFF, np.uint32)
    for row, mask in masks.items():
        upload[row] = np.frombuffer(mask, np.uint32, upload.shape[1])
    return upload
