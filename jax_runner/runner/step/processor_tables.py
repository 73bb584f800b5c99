"""Fills a slot's rows of the logits processors' tables. They are as wide as the vocabulary, so no list has a limit."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...engine.records import MAX_BAD_WORD_TOKENS, NO_RULES, TokenRules
from ...sampling.logits_processors import IN_PROMPT, IS_STOP, ProcessorTables, count_outputs
from ..distributed.partitions import BY_REPLICA
from .admission import read_segments
from .program import program
from .request_state import PROCESSOR_FIELDS, gather_slots, read_fields
from .spec import ProgramSpec


def table_shapes(num_slots: int, vocab_size: int) -> ProcessorTables:
    rows = pack_rules(NO_RULES, vocab_size)
    return jax.tree.map(lambda row: jax.ShapeDtypeStruct((num_slots, len(row)), row.dtype), rows)


@program(arrays={"tables": BY_REPLICA, "upload": BY_REPLICA}, donate=["tables"], returns=BY_REPLICA)
def admit_token_counts(spec: ProgramSpec, *, tables: ProcessorTables, upload: jax.Array) -> ProcessorTables:
    """Resets the rows of new requests that have processors, and counts their tokens from `admit_requests`' upload.

    Sharing that upload means that penalties cost none of their own. A request's segments come in order.
    """
    num_slots, vocab_size = tables.bias.shape
    header, token_ids, _ = read_segments(spec, upload)
    settings = read_fields(header["processors"], PROCESSOR_FIELDS)
    slots = jnp.where(settings["is_enabled"] != 0, header["slot"], num_slots)

    new_slots = jnp.where(header["segment"] == 0, slots, num_slots)
    tables = jax.tree.map(lambda table: table.at[new_slots].set(0, mode="drop"), tables)
    tables = tables._replace(word_tokens=tables.word_tokens.at[new_slots].set(vocab_size, mode="drop"))

    segment_len = token_ids.shape[1]
    positions = header["segment"][:, None] * segment_len + jnp.arange(segment_len, dtype=jnp.int32)[None]
    is_prompt = positions < settings["prompt_len"][:, None]
    is_output = ~is_prompt & (positions < header["prefill_len"][:, None])
    # The maximum sets the bit, since no output has been counted before the prompt's end.
    prompt_ids = jnp.where(is_prompt, token_ids, vocab_size)
    token_stats = tables.token_stats.at[slots[:, None], prompt_ids].max(IN_PROMPT, mode="drop")
    return count_outputs(tables._replace(token_stats=token_stats), slots[:, None], jnp.where(is_output, token_ids, -1))


def pack_rules(rules: TokenRules, vocab_size: int) -> ProcessorTables:
    """Returns one slot's row of each table, in NumPy."""
    bias: Any = np.zeros(vocab_size, np.float32)
    if rules.allowed is not None:
        bias[:] = -np.inf
        bias[list(rules.allowed)] = 0
    bias[list(rules.bias)] += np.array(list(rules.bias.values()), np.float32)

    token_stats: Any = np.zeros(vocab_size, np.uint32)
    token_stats[list(rules.stop_ids)] = IS_STOP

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
def admit_rules(
    spec: ProgramSpec, *, tables: ProcessorTables, slot: jax.Array, rows: ProcessorTables
) -> ProcessorTables:
    """Writes a request's bias, bans and stop tokens to its [1] `slot`. It runs after `admit_token_counts`."""
    rows = rows._replace(token_stats=rows.token_stats | gather_slots(tables.token_stats, slot[0]))
    return jax.tree.map(lambda table, row: table.at[slot[0]].set(row, mode="drop"), tables, rows)


def pack_masks(masks: Mapping[int, bytes], rows: int, vocab_size: int) -> np.ndarray:
    """Returns [rows, words] bit masks: a grammar's for the given rows, and all ones for the others."""
    upload = np.full((rows, -(-vocab_size // 32)), 0xFFFFFFFF, np.uint32)
    for row, mask in masks.items():
        upload[row] = np.frombuffer(mask, np.uint32, upload.shape[1])
    return upload
