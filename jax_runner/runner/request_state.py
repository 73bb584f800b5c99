"""What the device knows of each running request, by slot, and how a request gets there."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ..engine.records import Adjustments, Admission, Limits
from ..sampling.adjust import AdjustmentSettings
from ..sampling.sample import SamplingSettings

# An admission is cut into segments, so that one small program takes prompts of any length.
_SEGMENT_LEN = 512  # or the next multiple of a page
_SEGMENTS_PER_UPLOAD = 16
_HEADER = np.dtype(
    [
        ("slot", np.int32),
        ("start", np.int32),
        ("num_computed", np.int32),
        ("prefill_len", np.int32),
        ("max_computed", np.int32),
        ("adapter_slot", np.int32),
        ("temperature", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("seed", np.uint64),
        ("penalties", np.float32, 3),
        ("prompt_len", np.int32),
        ("min_tokens", np.int32),
        ("has_rules", np.int32),
    ]
)
_HEADER_LEN = _HEADER.itemsize // 4
_UNADJUSTED = Adjustments(0.0, 0.0, 1.0, 0, 0, False)


class RequestState(NamedTuple):
    """A free slot keeps its last request's values. No row of a step points to it."""

    token_ids: jax.Array  # [slots, max_model_len] the prompt, and each token as it is sampled
    page_table: jax.Array  # [tables * slots, max pages]
    num_computed: jax.Array  # [slots]
    prefill_lens: jax.Array  # [slots] the prompt plus any output replayed after a preemption
    sampling: SamplingSettings  # [slots]
    adjustments: jax.Array  # [slots, fields] as uploaded: every array adds to a launch's time, and few steps need these
    max_computed: jax.Array | None  # [slots] where drafts must end; None without drafts
    num_drafts: jax.Array | None  # [slots] those proposed for this step, which follow the last token; None likewise
    adapter_slots: jax.Array | None  # [slots] None without adapters

    @classmethod
    def zeros(cls, limits: Limits) -> "RequestState":
        def per_slot(dtype: DTypeLike, *shape: int) -> jax.Array:
            return jnp.zeros((limits.max_num_seqs, *shape), dtype)

        table_shape = _num_tables(limits) * limits.max_num_seqs, -(-limits.max_model_len // limits.page_size)
        return cls(
            token_ids=per_slot(jnp.int32, limits.max_model_len),
            page_table=jnp.zeros(table_shape, jnp.int32),
            num_computed=per_slot(jnp.int32),
            prefill_lens=per_slot(jnp.int32),
            sampling=SamplingSettings(
                temperature=per_slot(jnp.float32),
                min_p=per_slot(jnp.float32),
                top_k=per_slot(jnp.int32),
                top_p=per_slot(jnp.float32),
                seed=per_slot(jnp.uint32, 2),
            ),
            adjustments=per_slot(jnp.int32, len(_UNADJUSTED)),
            max_computed=per_slot(jnp.int32) if limits.num_drafts else None,
            num_drafts=per_slot(jnp.int32) if limits.num_drafts else None,
            adapter_slots=per_slot(jnp.int32) if limits.num_adapter_slots else None,
        )

    def adjustments_of(self, slots: jax.Array) -> AdjustmentSettings:
        *penalties, prompt_len, min_tokens, has_rules = self.adjustments.at[slots].get(mode="clip").T
        presence, frequency, repetition = (lax.bitcast_convert_type(bits, jnp.float32) for bits in penalties)
        return AdjustmentSettings(presence, frequency, repetition, prompt_len, min_tokens, has_rules != 0)

    @property
    def num_slots(self) -> int:
        """Also the slot of padding: it is out of range, so writes to it are dropped."""
        return len(self.num_computed)


def _num_tables(limits: Limits) -> int:
    """The metadata needs a table even where no layer reads it."""
    return max(1, len(limits.windows))


def _segment_len(page_size: int) -> int:
    return _SEGMENT_LEN + -_SEGMENT_LEN % page_size


def blank_admissions(limits: Limits) -> np.ndarray:
    """[segments, header + tokens + each table's pages] an upload that admits nobody."""
    length = _segment_len(limits.page_size)
    num_pages = _num_tables(limits) * length // limits.page_size
    upload = np.zeros((_SEGMENTS_PER_UPLOAD, _HEADER_LEN + length + num_pages), np.int32)
    upload[:, 0] = limits.max_num_seqs
    return upload


def pack_admissions(admissions: Sequence[Admission], limits: Limits) -> Iterator[np.ndarray]:
    length = _segment_len(limits.page_size)
    segments = [(one, start) for one in admissions for start in range(0, len(one.token_ids), length)]
    for first in range(0, len(segments), _SEGMENTS_PER_UPLOAD):
        upload = blank_admissions(limits)
        for row, (one, start) in zip(upload, segments[first:], strict=False):
            tokens = one.token_ids[start : start + length]
            place = one.slot, start, one.num_computed, len(one.token_ids), one.max_computed, one.adapter_slot
            adjustments = one.adjustments or _UNADJUSTED
            row[:_HEADER_LEN].view(_HEADER)[0] = (*place, *one.sampling, adjustments[:3], *adjustments[3:])
            row[_HEADER_LEN:][: len(tokens)] = tokens
            by_table = row[_HEADER_LEN + length :].reshape(-1, length // limits.page_size)
            for entries, table in zip(by_table, one.pages, strict=False):
                pages = table[start // limits.page_size : (start + length) // limits.page_size]
                entries[: len(pages)] = pages
        yield upload


def admit(state: RequestState, upload: jax.Array, page_size: int) -> RequestState:
    length = _segment_len(page_size)
    header, tokens, pages = jnp.split(upload, [_HEADER_LEN, _HEADER_LEN + length], axis=1)
    header, adjustments = jnp.split(header, [_HEADER_LEN - len(_UNADJUSTED)], axis=1)
    slots, starts, num_computed, prefill_lens, max_computed, adapter_slots, temperature, min_p, top_k, top_p = header[
        :, :-2
    ].T
    temperature, min_p, top_p = (lax.bitcast_convert_type(bits, jnp.float32) for bits in (temperature, min_p, top_p))
    sampling = SamplingSettings(temperature, min_p, top_k, top_p, lax.bitcast_convert_type(header[:, -2:], jnp.uint32))

    def set_rows(field: jax.Array, values: jax.Array) -> jax.Array:
        return field.at[slots].set(values, mode="drop")

    def set_segments(tables: jax.Array, values: jax.Array) -> jax.Array:
        by_table = tables.reshape(-1, state.num_slots, tables.shape[1])
        values = values.reshape(len(slots), len(by_table), -1).swapaxes(0, 1)
        width = values.shape[2]
        columns = (starts // length * width)[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
        return by_table.at[:, slots[:, None], columns].set(values, mode="drop").reshape(tables.shape)

    return RequestState(
        token_ids=set_segments(state.token_ids, tokens),
        page_table=set_segments(state.page_table, pages),
        num_computed=set_rows(state.num_computed, num_computed),
        prefill_lens=set_rows(state.prefill_lens, prefill_lens),
        sampling=jax.tree.map(set_rows, state.sampling, sampling),
        adjustments=set_rows(state.adjustments, adjustments),
        max_computed=None if state.max_computed is None else set_rows(state.max_computed, max_computed),
        num_drafts=state.num_drafts,
        adapter_slots=None if state.adapter_slots is None else set_rows(state.adapter_slots, adapter_slots),
    )
