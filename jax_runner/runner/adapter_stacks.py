"""The adapters' slots on the device, and the program that fills one."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..models.adapters import Adapter, first_rows
from ..models.layers import LowRank
from ..models.layout import Piece
from ..models.shards import Shards
from .cache_groups import Cache
from .spec import ProgramSpec


def slot_shapes(shards: Shards, pieces: list[Piece], max_rank: int) -> dict[str, LowRank]:
    """Of one slot on one device, by module."""
    leaves, shapes = jax.tree.leaves(shards.local), {}
    for leaf, path in {piece.leaf: piece.path for piece in pieces}.items():
        (layers, rows, columns), width = leaves[leaf].shape, len(first_rows(pieces, leaf)) * max_rank
        halves = (layers, width, columns), (layers, rows, width)
        shapes[_module(path)] = LowRank(*(jax.ShapeDtypeStruct(half, leaves[leaf].dtype) for half in halves))  # type: ignore[arg-type]
    return shapes


def blank_stacks(one_slot: Mapping[str, LowRank], num_slots: int) -> dict[str, LowRank]:
    def side_by_side(half: Any, axis: int) -> jax.Array:
        return jnp.zeros(half.shape, half.dtype).repeat(num_slots, axis)

    return {
        path: LowRank(side_by_side(shrink, 1), side_by_side(expand, 2)) for path, (shrink, expand) in one_slot.items()
    }


def pack_adapter(adapter: Adapter, shards: Shards, pieces: list[Piece]) -> list[dict[str, LowRank]]:
    """Each shard's part. The half that touches a weight's split side is split with it, so no sum is added."""
    paths, packed = {piece.leaf: _module(piece.path) for piece in pieces}, []
    for shard in range(shards.local.config.num_shards):
        stacks = {}
        for leaf, (shrink, expand) in adapter.stacks.items():
            if (split := shards.splits[leaf]) is not None:
                take: Any = functools.partial(np.take, indices=split.indices[shard], axis=split.axis)
                shrink, expand = (take(shrink), expand) if split.axis == -1 else (shrink, take(expand))
            stacks[paths[leaf]] = LowRank(shrink, expand)
        packed.append(stacks)
    return packed


def load_adapter(spec: ProgramSpec, cache: Cache, slot: jax.Array, shards: dict[str, LowRank]) -> tuple[Cache]:
    """`slot` is [1], and out of range on a replica that loads nothing."""
    assert cache.adapters is not None
    stacks = {}
    for path, (shrink, expand) in cache.adapters.items():
        width = shrink.shape[1] // spec.num_adapter_slots
        own = slot[0] * width + jnp.arange(width, dtype=jnp.int32)
        shrink = shrink.at[:, own].set(shards[path].shrink, mode="drop")
        stacks[path] = LowRank(shrink, expand.at[:, :, own].set(shards[path].expand, mode="drop"))
    return (cache._replace(adapters=stacks),)


def attach_adapters(model: Any, stacks: Mapping[str, LowRank]) -> None:
    """They become part of the blocks, and so are sliced by layer along with the weights."""
    for path, stack in stacks.items():
        _, group, *names = path.split(".")
        functools.reduce(getattr, names, model.blocks[int(group)]).adapters = nnx.data(stack)


def _module(path: str) -> str:
    return path.removesuffix(".weight")
