"""Copies a request's recurrent state between its slot and a snapshot, in place."""

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax

from ...engine.records import StateCopy
from ..distributed.partitions import BY_DEVICE, BY_REPLICA
from .cache_groups import RecurrentStates
from .program import program
from .spec import ProgramSpec

_ARRAYS = {"states": BY_DEVICE, "snapshots": BY_DEVICE, "upload": BY_REPLICA}


def pack_copy(copy: StateCopy | None) -> np.ndarray:
    """The slot, the snapshot, and whether to copy at all. None is for a replica that has nothing to copy."""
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
        source = rearrange(source, "(layer index) ... -> layer index ...", layer=num_layers)
        target = rearrange(target, "(layer index) ... -> layer index ...", layer=num_layers)
        new = lax.dynamic_slice_in_dim(source, source_index, 1, axis=1, allow_negative_indices=False)
        old = lax.dynamic_slice_in_dim(target, target_index, 1, axis=1, allow_negative_indices=False)
        rows = jnp.where(is_real, new, old)
        target = lax.dynamic_update_slice_in_dim(target, rows, target_index, axis=1, allow_negative_indices=False)
        return rearrange(target, "layer index ... -> (layer index) ...")

    return {
        group: {name: copy_rows(sources[group][name], pool, spec.groups.sizes[group]) for name, pool in pools.items()}
        for group, pools in targets.items()
    }
