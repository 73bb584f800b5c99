"""What attention needs to know about a ragged batch. Every array lives on the device."""

import dataclasses

import jax
import jax.numpy as jnp

NO_SLOT = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionMetadata:
    """Requests' tokens lie end to end in one array. A request with no tokens is padding."""

    query_starts: jax.Array  # [reqs + 1] first token of each request; the last entry counts the real tokens
    seq_lens: jax.Array  # [reqs] cached tokens plus this step's; 0 on padding
    prompt_lens: jax.Array  # [reqs] prompt plus replayed output, which selects the RoPE factors; 0 on padding
    is_prefilling: jax.Array  # [reqs] bool, computed < prompt_lens before the step; false on padding
    page_table: jax.Array  # [table rows, max pages] only the entries under seq_lens mean anything
    table_rows: jax.Array  # [reqs] each request's row, so that no step gathers the whole table
    token_reqs: jax.Array  # [tokens] each token's request; 0 on padding
    positions: jax.Array  # [tokens] 0 on padding
    cache_slots: jax.Array  # [tokens] page * page_size + offset; NO_SLOT on padding
    # The most tokens that a request has when it is not prefilling.
    decode_query_len: int = dataclasses.field(metadata={"static": True})
    # False promises that no request is prefilling, so the prefill kernel is left out.
    mixed: bool = dataclasses.field(metadata={"static": True})

    @property
    def num_reqs(self) -> int:
        return self.seq_lens.shape[0]

    @property
    def num_tokens(self) -> int:
        return self.positions.shape[0]


def build_metadata(
    *,
    query_lens: jax.Array,  # [reqs] tokens in this step; 0 marks padding, whose other entries are ignored
    num_computed: jax.Array,  # [reqs] tokens already in the cache
    prompt_lens: jax.Array,  # [reqs]
    page_table: jax.Array,  # [table rows, max pages]
    table_rows: jax.Array,  # [reqs]
    num_tokens: int,
    page_size: int,
    decode_query_len: int = 1,
    mixed: bool = True,
) -> AttentionMetadata:
    """Derives the metadata of a step that is padded to `num_tokens`."""
    num_computed, prompt_lens, table_rows = (
        jnp.where(query_lens > 0, field, 0) for field in (num_computed, prompt_lens, table_rows)
    )
    query_starts = jnp.cumulative_sum(query_lens, include_initial=True, dtype=jnp.int32)
    token = jnp.arange(num_tokens, dtype=jnp.int32)
    is_real = token < query_starts[-1]
    token_reqs = jnp.where(is_real, owners(query_starts, token), 0)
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
        cache_slots=jnp.where(is_real, pages * page_size + positions % page_size, NO_SLOT),
        decode_query_len=decode_query_len,
        mixed=mixed,
    )


def owners(starts: jax.Array, index: jax.Array) -> jax.Array:
    """For each index, the `i` with `starts[i] <= index < starts[i + 1]`, or the last one."""
    # The default method is a loop, which would be several launches on a GPU.
    return jnp.searchsorted(starts[1:-1], index, side="right", method="compare_all").astype(jnp.int32)
