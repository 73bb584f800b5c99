"""Puts requests into their slots. A request is cut into segments, so that one small program takes any prompt."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax

from ...engine.records import Admission, Limits, LogitsProcessorParams
from ...sampling.sample import SamplingSettings
from ..distributed.partitions import BY_REPLICA
from .program import program
from .request_state import PROCESSOR_FIELDS, RequestState, SlotFields, num_tables, num_words, read_fields
from .spec import ProgramSpec

_SEGMENT_LEN = 512  # or the next multiple of a page
_SEGMENTS_PER_UPLOAD = 16
_HEADER = np.dtype(
    [
        ("slot", np.int32),
        ("segment", np.int32),
        ("num_computed", np.int32),
        ("prefill_len", np.int32),
        ("max_computed", np.int32),
        ("lora_index", np.int32),
        ("temperature", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("seed", np.uint64),
        ("processors", PROCESSOR_FIELDS),
    ]
)
_HEADER_WORDS = num_words(_HEADER)


def blank_admissions(limits: Limits, fields: SlotFields) -> np.ndarray:
    """Returns an upload that admits nobody: [segments, header + tokens + slot fields + each table's pages]."""
    length = _segment_len(limits.page_size)
    num_field_words = sum(math.prod(field.shape) for field in fields.values())
    num_pages = num_tables(limits) * length // limits.page_size
    upload = np.zeros((_SEGMENTS_PER_UPLOAD, _HEADER_WORDS + length + num_field_words + num_pages), np.int32)
    upload[:, :_HEADER_WORDS].view(_HEADER)["slot"] = limits.max_num_seqs
    return upload


def pack_admissions(admissions: Sequence[Admission], limits: Limits, fields: SlotFields) -> Iterator[np.ndarray]:
    length = _segment_len(limits.page_size)
    segments = [(one, segment) for one in admissions for segment in range(-(-len(one.token_ids) // length))]
    for first in range(0, len(segments), _SEGMENTS_PER_UPLOAD):
        upload = blank_admissions(limits, fields)
        for row, (admission, segment) in zip(upload, segments[first:], strict=False):
            _pack_segment(row, admission, segment, limits, fields)
        yield upload


def _pack_segment(row: np.ndarray, admission: Admission, segment: int, limits: Limits, fields: SlotFields) -> None:
    header = row[:_HEADER_WORDS].view(_HEADER)[0]
    header["slot"] = admission.slot
    header["segment"] = segment
    header["num_computed"] = admission.num_computed
    header["prefill_len"] = len(admission.token_ids)
    header["max_computed"] = admission.max_computed
    header["lora_index"] = admission.lora_index
    for name, value in admission.sampling._asdict().items():
        header[name] = value
    settings = (admission.processors or LogitsProcessorParams())._asdict()
    settings["is_enabled"] = admission.processors is not None
    header["processors"] = tuple(settings[name] for name in PROCESSOR_FIELDS.names or ())

    length = _segment_len(limits.page_size)
    tokens = admission.token_ids[segment * length : (segment + 1) * length]
    row[_HEADER_WORDS:][: len(tokens)] = tokens

    rest = row[_HEADER_WORDS + length :]
    for _, field in sorted(fields.items()):
        words, rest = np.split(rest, [math.prod(field.shape)])
        words.reshape(field.shape)[...] = field.value_of(admission)

    num_pages = length // limits.page_size
    by_table = rest.reshape(-1, num_pages)
    for entries, table, stride in zip(by_table, admission.pages, limits.page_strides, strict=False):
        pages = table[segment * num_pages : (segment + 1) * num_pages]
        entries[: len(pages)] = [page * stride for page in pages]


class Segments(NamedTuple):
    header: dict[str, jax.Array]  # [segments] by field
    token_ids: jax.Array  # [segments, segment_len]
    rest: jax.Array  # [segments, the slot fields in the order of their names + tables * pages of a segment]


def read_segments(spec: ProgramSpec, upload: jax.Array) -> Segments:
    words, token_ids, rest = jnp.split(upload, [_HEADER_WORDS, _HEADER_WORDS + _segment_len(spec.page_size)], axis=1)
    return Segments(read_fields(words, _HEADER), token_ids, rest)


@program(arrays={"state": BY_REPLICA, "upload": BY_REPLICA}, donate=["state"], returns=BY_REPLICA)
def admit_requests(spec: ProgramSpec, *, state: RequestState, upload: jax.Array) -> RequestState:
    header, token_ids, rest = read_segments(spec, upload)
    slots = header["slot"]
    sampling = SamplingSettings(
        temperature=header["temperature"],
        min_p=header["min_p"],
        top_k=header["top_k"],
        top_p=header["top_p"],
        seed=lax.bitcast_convert_type(header["seed"], jnp.uint32),
    )
    extras = {}
    for name, by_slot in sorted(state.extras.items()):
        words, rest = jnp.split(rest, [math.prod(by_slot.shape[1:])], axis=1)
        extras[name] = words.reshape(-1, *by_slot.shape[1:])

    def set_rows(by_slot: jax.Array, values: jax.Array) -> jax.Array:
        return by_slot.at[slots].set(values, mode="drop")

    def set_optional(by_slot: jax.Array | None, values: jax.Array) -> jax.Array | None:
        return None if by_slot is None else set_rows(by_slot, values)

    def set_segments(tables: jax.Array, values: jax.Array) -> jax.Array:
        tables = rearrange(tables, "(table slot) column -> table slot column", slot=state.num_slots)
        values = rearrange(values, "segment (table column) -> table segment column", table=len(tables))
        width = values.shape[2]
        columns = header["segment"][:, None] * width + jnp.arange(width, dtype=jnp.int32)[None]
        tables = tables.at[:, slots[:, None], columns].set(values, mode="drop")
        return rearrange(tables, "table slot column -> (table slot) column")

    return RequestState(
        token_ids=set_segments(state.token_ids, token_ids),
        page_table=set_segments(state.page_table, rest),
        num_computed=set_rows(state.num_computed, header["num_computed"]),
        prefill_lens=set_rows(state.prefill_lens, header["prefill_len"]),
        sampling=jax.tree.map(set_rows, state.sampling, sampling),
        processors=set_rows(state.processors, header["processors"]),
        max_computed=set_optional(state.max_computed, header["max_computed"]),
        num_drafts=state.num_drafts,
        lora_indices=set_optional(state.lora_indices, header["lora_index"]),
        extras=jax.tree.map(set_rows, state.extras, extras),
    )


def _segment_len(page_size: int) -> int:
    return _SEGMENT_LEN + -_SEGMENT_LEN % page_size
