"""What attention needs to know about a ragged batch. Every array lives on the device."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .ragged import segment_ids

type Integers = jax.Array | np.ndarray | Sequence[int] | Sequence[Sequence[int]]

NO_CACHE_SLOT = -1
MAX_DECODE_QUERY_LEN = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionMetadata:
    """A batch whose requests' tokens lie end to end in one array. A request with no tokens is padding."""

    query_starts: jax.Array  # [reqs + 1] first token of each request; the last entry counts the real tokens
    seq_lens: jax.Array  # [reqs] cached tokens plus this step's; 0 on padding
    prompt_lens: jax.Array  # [reqs] prompt plus replayed output, which selects the RoPE factors; 0 on padding
    is_prefilling: jax.Array  # [reqs] bool, computed < prompt_lens before the step; false on padding
    page_table: jax.Array  # [table rows, max pages] only the entries under seq_lens mean anything
    table_rows: jax.Array  # [reqs] each request's row, so that no step gathers the whole table
    token_reqs: jax.Array  # [tokens] each token's request; 0 on padding
    positions: jax.Array  # [tokens] 0 on padding
    cache_slots: jax.Array  # [tokens] page * page_size + offset; NO_CACHE_SLOT on padding
    page_size: int = dataclasses.field(metadata={"static": True})
    # The most tokens that a request has when it is not prefilling. 0 promises that all are, and leaves decode out.
    decode_query_len: int = dataclasses.field(metadata={"static": True})
    # False promises that no request is prefilling, so the prefill kernel is left out.
    mixed: bool = dataclasses.field(metadata={"static": True})
    # [reqs] for cross-attention: how many keys a request's row of the table holds, whatever its seq_lens; 0 on padding.
    # None: requests attend to their own tokens.
    encoder_seq_lens: jax.Array | None = None

    @property
    def num_reqs(self) -> int:
        return self.seq_lens.shape[0]

    @property
    def num_tokens(self) -> int:
        return self.positions.shape[0]

    @property
    def context_lens(self) -> jax.Array:
        """[reqs] the number of keys that each request attends to."""
        return self.seq_lens if self.encoder_seq_lens is None else self.encoder_seq_lens

    def attending_lens(self) -> jax.Array:
        """Returns [reqs] tokens in this step. A request with no keys counts as padding, since a task needs a tile."""
        query_lens = jnp.diff(self.query_starts)
        return query_lens if self.encoder_seq_lens is None else jnp.where(self.encoder_seq_lens > 0, query_lens, 0)

    def with_table_rows(self, table_rows: jax.Array) -> "AttentionMetadata":
        """Returns the same step's metadata for layers whose pages are in other rows of the table."""
        pages = self.page_table[table_rows[self.token_reqs], self.positions // self.page_size]
        cache_slots = jnp.where(
            self.cache_slots == NO_CACHE_SLOT, NO_CACHE_SLOT, pages * self.page_size + self.positions % self.page_size
        )
        return dataclasses.replace(self, table_rows=table_rows, cache_slots=cache_slots)


def build_metadata(
    *,
    query_lens: Integers,  # [reqs] tokens in this step; 0 marks padding, whose other entries are ignored
    num_computed: Integers,  # [reqs] tokens already in the cache
    prompt_lens: Integers,  # [reqs]
    page_table: Integers,  # [table rows, max pages]
    table_rows: Integers | None = None,  # [reqs]; None: request i has row i
    num_tokens: int,
    page_size: int,
    decode_query_len: int = 1,
    mixed: bool = True,
    encoder_seq_lens: Integers | None = None,  # [reqs] keys in each request's row; None: this is self-attention
) -> AttentionMetadata:
    """Derives the metadata of a step that is padded to `num_tokens`. Lists and NumPy arrays are checked."""
    if not (0 if mixed else 1) <= decode_query_len <= MAX_DECODE_QUERY_LEN:
        allowed = f"between 1 and {MAX_DECODE_QUERY_LEN}, not {decode_query_len}"
        raise ValueError(f"decode_query_len must be {allowed}; with mixed=True, 0 says that all requests prefill")
    page_table = jnp.asarray(page_table, jnp.int32)
    lengths = query_lens, num_computed, prompt_lens, table_rows, encoder_seq_lens
    if not any(isinstance(field, jax.Array) for field in jax.tree.leaves(lengths)):
        _check(*lengths, page_table, num_tokens, page_size, decode_query_len, mixed)
    query_lens = jnp.asarray(query_lens, jnp.int32)
    num_computed, prompt_lens, table_rows = (
        jnp.where(query_lens > 0, jnp.asarray(field, jnp.int32), 0)
        for field in (num_computed, prompt_lens, range(len(query_lens)) if table_rows is None else table_rows)
    )
    if encoder_seq_lens is not None:
        encoder_seq_lens = jnp.where(query_lens > 0, jnp.asarray(encoder_seq_lens, jnp.int32), 0)
    query_starts = jnp.cumulative_sum(query_lens, include_initial=True, dtype=jnp.int32)
    token = jnp.arange(num_tokens, dtype=jnp.int32)
    is_real = token < query_starts[-1]
    token_reqs = jnp.where(is_real, segment_ids(query_starts, token), 0)
    positions = jnp.where(is_real, num_computed[token_reqs] + token - query_starts[token_reqs], 0)
    pages = page_table[table_rows[token_reqs], positions // page_size]
    return AttentionMetadata(
        query_starts=query_starts,
        seq_lens=num_computed + query_lens,
        prompt_lens=prompt_lens,
        is_prefilling=num_computed < prompt_lens,
        page_table=page_table,
        table_rows=table_rows,
        token_reqs=token_reqs,
        positions=positions,
        cache_slots=jnp.where(is_real, pages * page_size + positions % page_size, NO_CACHE_SLOT),
        page_size=page_size,
        decode_query_len=decode_query_len,
        mixed=mixed,
        encoder_seq_lens=encoder_seq_lens,
    )


def _check(
    query_lens: Integers,
    num_computed: Integers,
    prompt_lens: Integers,
    table_rows: Integers | None,
    encoder_seq_lens: Integers | None,
    table: jax.Array,
    num_tokens: int,
    page_size: int,
    decode_query_len: int,
    mixed: bool,
) -> None:
    """Checks lengths that are still on the host, where that costs nothing. Kernels trust their metadata."""
    lens, computed, prompts = map(np.asarray, (query_lens, num_computed, prompt_lens))
    rows = np.arange(lens.size) if table_rows is None else np.asarray(table_rows)
    encoded = np.ones(lens.size) if encoder_seq_lens is None else np.asarray(encoder_seq_lens)
    shapes = {field.shape for field in (lens, computed, prompts, rows, encoded)}
    if table.ndim != 2 or not lens.size or shapes != {(lens.size,)}:
        raise ValueError("page_table must be a matrix, and the other arrays must have one entry per request")
    if lens.sum() > num_tokens:
        raise ValueError(f"query_lens add up to {lens.sum()}, which is above num_tokens={num_tokens}")
    room = table.shape[1] * page_size
    is_prefilling = computed < prompts
    context_lens = computed + lens if encoder_seq_lens is None else encoded
    faults = {
        "has a negative length": (lens < 0) | (computed < 0),
        "has an encoder_seq_lens under 1": encoded < 1,
        f"has no row among page_table's {len(table)}": (rows < 0) | (rows >= len(table)),
        f"is longer than the {room} tokens that a row of page_table holds": context_lens > room,
        "is prefilling, and mixed=False": is_prefilling & (not mixed),
        f"is past its prompt, with more than {decode_query_len=} tokens": ~is_prefilling & (lens > decode_query_len),
    }
    for fault, is_faulty in faults.items():
        if (reqs := np.flatnonzero(is_faulty & (lens != 0))).size:
            raise ValueError(f"request {reqs[0]} {fault}")
