"""Fills a slot's rows of the logits processors' tables. They are as wide as the vocabulary, so no list has a limit."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ...engine.records import MAX_BAD_WORD_TOKENS, LogitsProcessors
from ...sampling.logits_processors import IN_PROMPT, IS_STOP, ONE_OUTPUT, ProcessorTables
from ..distributed.partitions import BY_REPLICA
from .program import program
from .spec import ProgramSpec


def table_shapes(num_slots: int, vocab_size: int) -> ProcessorTables:
    rows = pack_table_rows(LogitsProcessors(), [], vocab_size)
    return jax.tree.map(lambda row: jax.ShapeDtypeStruct((num_slots, len(row)), row.dtype), rows)


def pack_table_rows(processors: LogitsProcessors, token_ids: list[int], vocab_size: int) -> ProcessorTables:
    """One slot's rows, in NumPy. `token_ids` are its prompt and any replayed output."""
    rules = processors.rules
    bias: Any = np.zeros(vocab_size, np.float32)
    if rules.allowed is not None:
        bias[:] = -np.inf
        bias[list(rules.allowed)] = 0
    bias[list(rules.bias)] += np.array(list(rules.bias.values()), np.float32)

    token_stats: Any = np.zeros(vocab_size, np.uint32)
    token_stats[list(rules.stop_ids)] |= IS_STOP
    token_stats[token_ids[: processors.prompt_len]] |= IN_PROMPT
    np.add.at(token_stats, token_ids[processors.prompt_len :], ONE_OUTPUT)

    word_tokens: Any = np.full(MAX_BAD_WORD_TOKENS, vocab_size, np.int32)
    tokens_before: Any = np.zeros(MAX_BAD_WORD_TOKENS, np.int32)
    tokens_after: Any = np.zeros(MAX_BAD_WORD_TOKENS, np.int32)
    start = 0
    for word in rules.bad_words:
        own = slice(start, start + len(word))
        word_tokens[own] = word
        tokens_before[own] = range(len(word))
        tokens_after[own] = range(len(word))[::-1]
        start = own.stop
    return ProcessorTables(bias, token_stats, word_tokens, tokens_before, tokens_after)


@program(arrays={"tables": BY_REPLICA, "slot": BY_REPLICA, "rows": BY_REPLICA}, donate=["tables"], returns=BY_REPLICA)
def admit_processors(
    spec: ProgramSpec, *, tables: ProcessorTables, slot: jax.Array, rows: ProcessorTables
) -> ProcessorTables:
    """`slot` is [1]."""
    return jax.tree.map(lambda table, row: table.at[slot[0]].set(row, mode="drop"), tables, rows)


def pack_masks(masks: Mapping[int, bytes], rows: int, vocab_size: int) -> np.ndarray:
    """[rows, words] a grammar's bits for some rows, and all tokens for the others."""
    upload = np.full((rows, -(-vocab_size // 32)), 0xFFFFFFFF, np.uint32)
    for row, mask in masks.items():
        upload[row] = np.frombuffer(mask, np.uint32, upload.shape[1])
    return upload
