"""Copies a request's recurrent state between its slot and a snapshot, in place."""

import jax
import jax.numpy as jnp
import numpy as np

from ...engine.records import StateCopy
from ..distributed.partitions import BY_DEVICE, BY_REPLICA
from .cache_groups import RecurrentStates
from .program import program
from .request_state import gather_slots
from .spec import ProgramSpec

_ARRAYS = {"states": BY_DEVICE, "snapshots": BY_DEVICE, "upload": BY_REPLICA}


def pack_copy(copy: StateCopy | None) -> np.ndarray:
    """Returns the upload: slot, snapshot, and whether to copy. None stands for a replica with nothing to copy."""
    return np.array([0, 0, False] if copy is None else [copy.slot, copy.snapshot, True], np.int32)


@program(arrays=_ARRAYS, donate=["snapshots"], returns=BY_DEVICE)
def save_snapshot(
    spec: ProgramSpec, *, states: RecurrentStates, snapshots: RecurrentStates, upload: jax.Array
) -> RecurrentStates:
    slot, snapshot, is_real = upload
    return _copy(spec, states, slot, snapshots, snapshot, is_real)


@program(arrays=_ARRAYS, donate=["states"], returns=BY_DEVICE)
def load_snapshot(
    spec: ProgramSpec, *, states: RecurrentStates, snapshots: RecurrentStates, upload: jax.Array
) -> RecurrentStates:
    slot, snapshot, is_real = upload
    return _copy(spec, snapshots, snapshot, states, slot, is_real)


def _copy(
    spec: ProgramSpec,
    sources: RecurrentStates,
    source_index: jax.Array,
    targets: RecurrentStates,
    target_index: jax.Array,
    is_real: jax.Array,
) -> RecurrentStates:
    def copy_rows(source: jax.Array, target: jax.Array, num_layers: int) -> jax.Array:
        layers = jnp.arange(num_layers, dtype=jnp.int32)
        source_rows = layers * (len(source) // num_layers) + source_index
        target_rows = jnp.where(is_real, layers * (len(target) // num_layers) + target_index, len(target) + layers)
        rows = gather_slots(source, source_rows)
        return target.at[target_rows].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)

    return {
        group: {name: copy_rows(sources[group][name], pool, spec.groups.sizes[group]) for name, pool in pools.items()}
        for group, pools in targets.items()
    }
