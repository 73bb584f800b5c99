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

# The logits processors' settings. Few steps need them, and one array adds less to each launch's time than six would.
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
    """The running requests' state. A free slot keeps its last request's values, but no row of a step points to it."""

    token_ids: jax.Array  # [slots, max_model_len] the history: the prompt, and each token as it is sampled
    page_table: jax.Array  # [tables * slots, max pages]
    num_computed: jax.Array  # [slots]
    prefill_lens: jax.Array  # [slots] the prompt plus any output replayed after a preemption
    sampling: SamplingSettings  # [slots]
    processors: jax.Array  # [slots, words] PROCESSOR_FIELDS
    max_computed: jax.Array | None  # [slots] where drafts must end; None without drafts
    num_drafts: jax.Array | None  # [slots] how many follow the last token in this step; None without drafts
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
        """The number of slots, which is also padding's slot: it is out of range, so writes to it are dropped."""
        return len(self.num_computed)

    def processor_settings(self, slots: jax.Array) -> ProcessorSettings:
        fields = gather_slots(read_fields(self.processors, PROCESSOR_FIELDS), slots)
        return ProcessorSettings(**fields | {"is_enabled": fields["is_enabled"] != 0})


def gather_slots[Tree](by_slot: Tree, slots: jax.Array) -> Tree:
    """Returns these slots' rows of an array, or of each in a tree. Padding gets the last slot's, and ignores them."""
    # Wrapping negative indices would take a launch.
    return jax.tree.map(lambda array: array.at[slots].get(mode="clip", wrap_negative_indices=False), by_slot)


def num_tables(limits: Limits) -> int:
    """Returns the number of page tables. The metadata needs one even if no layer reads it."""
    return max(1, len(limits.windows))


def num_words(record: np.dtype) -> int:
    return record.itemsize // 4


def read_fields(words: jax.Array, record: np.dtype) -> dict[str, jax.Array]:
    """Splits [rows, words] int32 records into [rows] arrays by name. A wider field stays [rows, its words]."""
    fields = {}
    for name, (dtype, offset, *_) in (record.fields or {}).items():
        own = words[:, offset // 4 : offset // 4 + num_words(dtype)]
        fields[name] = lax.bitcast_convert_type(own[:, 0], dtype) if num_words(dtype) == 1 else own
    return fields
