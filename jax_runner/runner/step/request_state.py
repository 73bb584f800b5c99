"""What the device knows of each running request, by slot."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ...engine.records import Admission, Limits
from ...sampling.logits_processors import ProcessorSettings
from ...sampling.sample import SamplingSettings

# A record of 32-bit fields. As one array it adds less to each launch's time than six would, and few steps need it.
PROCESSOR_FIELDS = np.dtype(
    [
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("repetition_penalty", np.float32),
        ("prompt_len", np.int32),
        ("min_tokens", np.int32),
        ("is_enabled", np.int32),
    ]
)


class SlotField(NamedTuple):
    """An int32 array that a kind of model keeps for each request, and that admission fills."""

    value_of: Callable[[Admission], Any]
    shape: tuple[int, ...] = ()


type SlotFields = Mapping[str, SlotField]


class RequestState(NamedTuple):
    """A free slot keeps its last request's values. No row of a step points to it."""

    token_ids: jax.Array  # [slots, max_model_len] the history: the prompt, and each token as it is sampled
    page_table: jax.Array  # [tables * slots, max pages]
    num_computed: jax.Array  # [slots]
    prefill_lens: jax.Array  # [slots] the prompt plus any output replayed after a preemption
    sampling: SamplingSettings  # [slots]
    processors: jax.Array  # [slots, words] PROCESSOR_FIELDS
    max_computed: jax.Array | None  # [slots] where drafts must end; None without drafts
    num_drafts: jax.Array | None  # [slots] those proposed for this step, which follow the last token; None likewise
    lora_indices: jax.Array | None  # [slots] None without adapters
    extras: dict[str, jax.Array]  # [slots, ...] by name, the `SlotFields` of this kind of model

    @classmethod
    def shapes(cls, limits: Limits, fields: SlotFields) -> "RequestState":
        def per_slot(dtype: DTypeLike, *shape: int, num_tables: int = 1) -> Any:
            return jax.ShapeDtypeStruct((num_tables * limits.max_num_seqs, *shape), dtype)

        max_pages = -(-limits.max_model_len // limits.page_size)
        return cls(
            token_ids=per_slot(jnp.int32, limits.max_model_len),
            page_table=per_slot(jnp.int32, max_pages, num_tables=num_tables(limits)),
            num_computed=per_slot(jnp.int32),
            prefill_lens=per_slot(jnp.int32),
            sampling=SamplingSettings(
                temperature=per_slot(jnp.float32),
                min_p=per_slot(jnp.float32),
                top_k=per_slot(jnp.int32),
                top_p=per_slot(jnp.float32),
                seed=per_slot(jnp.uint32, 2),
            ),
            processors=per_slot(jnp.int32, num_words(PROCESSOR_FIELDS)),
            max_computed=per_slot(jnp.int32) if limits.num_drafts else None,
            num_drafts=per_slot(jnp.int32) if limits.num_drafts else None,
            lora_indices=per_slot(jnp.int32) if limits.max_loras else None,
            extras={name: per_slot(jnp.int32, *field.shape) for name, field in fields.items()},
        )

    @property
    def num_slots(self) -> int:
        """Also the slot of padding: it is out of range, so writes to it are dropped."""
        return len(self.num_computed)

    def processor_settings(self, slots: jax.Array) -> ProcessorSettings:
        fields = gather_slots(read_fields(self.processors, PROCESSOR_FIELDS), slots)
        return ProcessorSettings(**fields | {"is_enabled": fields["is_enabled"] != 0})


def gather_slots[Tree](by_slot: Tree, slots: jax.Array) -> Tree:
    """These slots' rows of an array, or of each in a tree. Padding gets the last slot's, which mean nothing to it."""
    # Wrapping negative indices would take a launch.
    return jax.tree.map(lambda array: array.at[slots].get(mode="clip", wrap_negative_indices=False), by_slot)


def num_tables(limits: Limits) -> int:
    """The metadata needs a table even where no layer reads it."""
    return max(1, len(limits.windows))


def num_words(record: np.dtype) -> int:
    return record.itemsize // 4


def read_fields(words: jax.Array, record: np.dtype) -> dict[str, jax.Array]:
    """From [rows, words] int32 records to [rows] arrays by name. A field of several words stays [rows, its words]."""
    fields = {}
    for name, (dtype, offset, *_) in (record.fields or {}).items():
        own = words[:, offset // 4 : offset // 4 + num_words(dtype)]
        fields[name] = lax.bitcast_convert_type(own[:, 0], dtype) if num_words(dtype) == 1 else own
    return fields
