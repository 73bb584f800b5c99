"""A step's one upload, and the model's inputs that the device derives from it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from ...attention import AttentionMetadata, build_metadata
from ...engine.records import Limits, ScheduledBatch
from .buckets import Bucket
from .request_state import RequestState, gather_slots

_NO_ENTRY = np.iinfo(np.int32).max  # out of range, so the write is dropped


class InputBatch(NamedTuple):
    """The model's inputs. `num_actual_tokens <= num_attn_tokens <= num_input_tokens`, as `Bucket` explains."""

    token_ids: jax.Array  # [num_input_tokens] 0 on padding
    positions: jax.Array  # [num_input_tokens] 0 on padding
    next_token_ids: jax.Array  # [num_attn_tokens] the token after each; it means something only inside a prefill
    sampling_slots: jax.Array  # [reqs] the slot of each request that has reached its last token; else out of range
    token_slots: jax.Array  # [num_input_tokens] each token's request slot; out of range on padding
    metadata: AttentionMetadata  # over num_attn_tokens

    @property
    def num_actual_tokens(self) -> jax.Array:
        """The tokens scheduled, less drafts that weren't found. Only this count is data rather than a shape."""
        return self.metadata.query_starts[-1]

    @property
    def num_attn_tokens(self) -> int:
        return self.metadata.num_tokens

    @property
    def num_input_tokens(self) -> int:
        return len(self.token_ids)


def pack_step(batch: ScheduledBatch, bucket: Bucket, limits: Limits) -> np.ndarray:
    """Returns a step's upload: the rows' slots, the rows' token counts, and each new page's table row, entry and id.

    The array is new each step, so padding can't inherit anything, and an upload in progress is never overwritten.
    """
    num_reqs = bucket.num_reqs
    num_rows = len(batch.slots)
    chunk_pages = bucket.num_input_tokens // limits.page_size if bucket.kind == "mixed" else 0
    max_new_pages = sum(num_reqs + (chunk_pages if window else 0) for window in limits.windows)
    upload = np.zeros(2 * num_reqs + 3 * max_new_pages, np.int32)

    slots = upload[:num_reqs]
    slots[:num_rows] = batch.slots
    slots[num_rows:] = limits.max_num_seqs
    query_lens = upload[num_reqs : 2 * num_reqs]
    query_lens[:num_rows] = batch.query_lens
    new_pages = upload[2 * num_reqs :].reshape(-1, 3)
    new_pages[:] = _NO_ENTRY
    if batch.new_pages:
        new_pages[: len(batch.new_pages)] = [
            (table * limits.max_num_seqs + slot, entry, page * limits.page_strides[table])
            for table, slot, entry, page in batch.new_pages
        ]
    return upload


def unpack_step(state: RequestState, upload: jax.Array, bucket: Bucket) -> tuple[jax.Array, jax.Array, RequestState]:
    """Returns [reqs] slots, [reqs] token counts, and the state with the new pages in its tables."""
    slots, query_lens, new_pages = jnp.split(upload, [bucket.num_reqs, 2 * bucket.num_reqs])
    table_rows, entries, pages = rearrange(new_pages, "(page field) -> field page", field=3)
    page_table = state.page_table.at[table_rows, entries].set(pages, mode="drop")
    return slots, query_lens, state._replace(page_table=page_table)


@functools.partial(jax.jit, static_argnames=("bucket", "page_size", "decode_query_len"), donate_argnames="state")
def prepare_inputs(
    state: RequestState, upload: jax.Array, bucket: Bucket, page_size: int, decode_query_len: int
) -> tuple[InputBatch, RequestState]:
    """Returns the step's inputs, and the state as it will be once they are computed."""
    slots, query_lens, state = unpack_step(state, upload, bucket)
    if state.num_drafts is not None and state.max_computed is not None:
        # The host made room for all drafts, and may not know yet that the last ones took a request to its end.
        verified = jnp.minimum(1 + state.num_drafts, state.max_computed - state.num_computed)
        by_slot = jnp.where(state.num_computed < state.prefill_lens, bucket.num_attn_tokens, verified)
        query_lens = jnp.minimum(query_lens, gather_slots(by_slot, slots))
        slots = jnp.where(query_lens > 0, slots, state.num_slots)
    metadata = build_metadata(
        query_lens=query_lens,
        num_computed=gather_slots(state.num_computed, slots),
        prompt_lens=gather_slots(state.prefill_lens, slots),
        page_table=state.page_table,
        table_rows=slots,
        num_tokens=bucket.num_attn_tokens,
        page_size=page_size,
        decode_query_len=decode_query_len,
        mixed=bucket.kind == "mixed",
    )
    is_real = jnp.arange(bucket.num_attn_tokens) < metadata.query_starts[-1]
    token_slots = jnp.where(is_real, slots[metadata.token_reqs], state.num_slots)

    def history(offset: int) -> jax.Array:
        return state.token_ids.at[token_slots, metadata.positions + offset].get(mode="fill", fill_value=0)

    spare_rows = (0, bucket.num_input_tokens - bucket.num_attn_tokens)
    inputs = InputBatch(
        token_ids=jnp.pad(history(0), spare_rows),
        positions=jnp.pad(metadata.positions, spare_rows),
        next_token_ids=history(1),
        sampling_slots=jnp.where(metadata.seq_lens >= metadata.prompt_lens, slots, state.num_slots),
        token_slots=jnp.pad(token_slots, spare_rows, constant_values=state.num_slots),
        metadata=metadata,
    )
    num_computed = state.num_computed.at[slots].set(metadata.seq_lens, mode="drop")
    return inputs, state._replace(num_computed=num_computed)
