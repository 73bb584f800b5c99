"""Applies the heads that adapters have in place of the model's.

A program that applies the head runs once for each head that a step's rows have, with that head among its weights. The
host then takes each row's result from its own run. So rows without such an adapter never pay for a second product.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...engine.records import NO_LORA, Admission, Limits, ScheduledBatch
from ..distributed.partitions import BY_REPLICA
from ..step.program import program
from ..step.spec import ProgramSpec
from .tables import LoadedTables


class HeadPass(NamedTuple):
    """One run of a program that applies the head."""

    lora_index: int  # of the adapter whose head it applies, or NO_LORA for the model's
    others: tuple[int, ...] = ()  # for the model's head, the indices that have passes of their own

    def takes(self, lora_indices: np.ndarray) -> np.ndarray:
        """Returns a mask of the rows, given by their LoRA indices, whose results come from this pass."""
        if self.lora_index == NO_LORA:
            return np.isin(lora_indices, self.others, invert=True)
        return lora_indices == self.lora_index


BASE_PASS = HeadPass(NO_LORA)


class HeadPasses:
    """Knows each request slot's LoRA index, and so which heads a step needs."""

    def __init__(self, limits: Limits, tables: LoadedTables) -> None:
        self._by_slot = np.full((limits.num_replicas, limits.max_num_seqs), NO_LORA)
        self._tables = tables

    def admit(self, replica: int, admission: Admission) -> None:
        self._by_slot[replica, admission.slot] = admission.lora_index

    def of(self, slots: Sequence[Sequence[int]]) -> list[HeadPass]:
        """Returns the passes for these slots of each replica. There is at least one."""
        if not (with_heads := self._tables.with_own_heads()):
            return [BASE_PASS]
        used = {
            index for by_slot, own in zip(self._by_slot, slots, strict=True) for index in by_slot[list(own)].tolist()
        }
        own_heads = tuple(sorted(used.intersection(with_heads)))
        passes = [HeadPass(index) for index in own_heads]
        return passes if passes and len(passes) == len(used) else [HeadPass(NO_LORA, own_heads), *passes]

    def lora_indices(self, batches: Sequence[ScheduledBatch]) -> np.ndarray:
        """Returns [replicas, max_num_seqs], the index of each of a step's rows."""
        by_row = np.full_like(self._by_slot, NO_LORA)
        for replica, batch in enumerate(batches):
            by_row[replica, : len(batch.slots)] = self._by_slot[replica, list(batch.slots)]
        return by_row


@program(arrays={"slots": BY_REPLICA, "is_kept": BY_REPLICA}, returns=BY_REPLICA)
def keep_rows(spec: ProgramSpec, *, slots: jax.Array, is_kept: jax.Array) -> jax.Array:
    """Returns [max_num_seqs] slots, out of range where a row isn't kept, so that a sampler leaves its request alone."""
    return jnp.where(is_kept != 0, slots, len(slots))


@dataclasses.dataclass(frozen=True)
class _Joined:
    """Stands for one result of several passes. Nothing is read from the device until it is made an array."""

    passes: Sequence[HeadPass]
    parts: Sequence[jax.Array]  # by pass, [rows, ...]
    lora_indices: Any  # [rows]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        joined = np.array(self.parts[0], dtype)
        for one, part in zip(self.passes[1:], self.parts[1:], strict=True):
            is_own = one.takes(np.asarray(self.lora_indices))
            joined[is_own] = np.asarray(part)[is_own]
        return joined


def join_passes[Result](passes: Sequence[HeadPass], results: Sequence[Result], lora_indices: Any) -> Result:
    """Returns a result in which each row is its own pass's. `lora_indices` are the rows', and may be on a device."""
    return jax.tree.map(lambda *parts: _Joined(passes, parts, lora_indices), *results)
