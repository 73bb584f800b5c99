"""The interface of whatever makes drafts.

A proposer's programs run before the model's. They write drafts into a request's history, after its last token, so the
model and the penalties read them as they would any other. The sampler decides which are kept.
"""

import abc
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...engine.records import ABSENT, Limits, ScheduledBatch
from ..distributed.partitions import BY_DEVICE, BY_REPLICA
from ..step.buckets import Bucket, Dispatcher
from ..step.program import ProgramKey, like_draft_weights, program
from ..step.request_state import RequestState, gather_slots

# A proposer's program returns the cache, the state, and [rows, num_drafts] drafts for the grammars, or None for none.
proposer_program = program(
    arrays={"weights": like_draft_weights, "cache": BY_DEVICE, "state": BY_REPLICA, "upload": BY_REPLICA},
    donate=["cache", "state"],
    returns=(BY_DEVICE, BY_REPLICA, BY_REPLICA),
)


class ProposerCall(NamedTuple):
    key: ProgramKey
    uploads: list[np.ndarray]  # by replica


class Proposer(abc.ABC):
    """Names the programs that make drafts and packs their uploads, for steps and for the list of programs alike."""

    def __init__(self, limits: Limits, dispatcher: Dispatcher) -> None:
        self._limits = limits
        self._dispatcher = dispatcher

    @abc.abstractmethod
    def calls(self, batches: Sequence[ScheduledBatch], bucket: Bucket) -> list[Iterator[ProposerCall]]:
        """Returns the launches for a step of these replicas' batches, whose smallest fitting bucket is `bucket`.

        A launch is a series of calls: the smallest that fits, and then the larger ones that could take its place.
        """

    @abc.abstractmethod
    def dummy_calls(self, bucket: Bucket) -> list[ProposerCall]:
        """Returns calls on padding alone, with the costliest last. All buckets' calls together cover every program."""


def room_for_drafts(state: RequestState, slots: jax.Array, num_drafts: int) -> tuple[jax.Array, jax.Array]:
    """Returns [rows] the histories' lengths, and [rows] how many drafts may follow each. Both are 0 on padding."""
    assert state.max_computed is not None
    lengths = gather_slots(state.num_computed, slots) + 1
    counts = jnp.clip(gather_slots(state.max_computed, slots) - lengths, 0, num_drafts)
    is_real = slots < state.num_slots
    return jnp.where(is_real, lengths, 0), jnp.where(is_real, counts, 0)


def record_drafts(
    state: RequestState, slots: jax.Array, counts: jax.Array, drafts: jax.Array
) -> tuple[RequestState, jax.Array]:
    """Stores how many drafts each row has. Returns the state, and `drafts` with ABSENT after each row's last."""
    assert state.num_drafts is not None
    state = state._replace(num_drafts=state.num_drafts.at[slots].set(counts, mode="drop"))
    return state, jnp.where(jnp.arange(drafts.shape[1])[None] < counts[:, None], drafts, ABSENT)
