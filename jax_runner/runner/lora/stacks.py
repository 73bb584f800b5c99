"""The adapters on the device, side by side in stacks, and the program that loads one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...models.layers.linear import LoRAStacks, LoRAWeights
from ...models.loading.adapters import Adapter, first_rows
from ...models.loading.layout import Piece
from ...models.model import declared_weights
from ...models.sharding.shards import Shards
from ..distributed.partitions import BY_DEVICE, BY_REPLICA, BY_SHARD
from ..step.program import program
from ..step.spec import ProgramSpec


@dataclasses.dataclass(frozen=True)
class LoRALayout:
    shards: Shards
    pieces: list[Piece]  # the checkpoint's weights that an adapter may add to; none if adapters are off
    max_rank: int

    def shapes(self, num_adapters: int) -> LoRAStacks:
        """On one device."""
        leaves = dict(declared_weights(self.shards.local).values())
        shapes = {}
        for leaf, module in self.modules.items():
            num_layers, out_size, in_size = leaves[leaf].shape
            width = num_adapters * len(first_rows(self.pieces, leaf)) * self.max_rank
            shrink: Any = jax.ShapeDtypeStruct((num_layers, width, in_size), leaves[leaf].dtype)
            expand: Any = jax.ShapeDtypeStruct((num_layers, out_size, width), leaves[leaf].dtype)
            shapes[module] = LoRAWeights(shrink, expand)
        return shapes

    def pack(self, adapter: Adapter | None) -> list[LoRAStacks]:
        """Each shard's part, in NumPy. With None, it is zeros."""
        num_shards = self.shards.local.config.num_shards
        if adapter is None:
            return [jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.shapes(1))] * num_shards
        return [
            {module: self.shard_of(adapter.stacks[leaf], leaf, shard) for leaf, module in self.modules.items()}
            for shard in range(num_shards)
        ]

    @property
    def modules(self) -> dict[int, str]:
        """Their paths, by their weights' leaves."""
        return {piece.leaf: piece.path.removesuffix(".weight") for piece in self.pieces}

    def shard_of(self, whole: LoRAWeights, leaf: int, shard: int) -> LoRAWeights:
        """The half that touches a weight's split side is split with it, so no sum is added."""
        if (split := self.shards.declared_splits.get(leaf)) is None:
            return whole
        if split.axis == -1:
            return whole._replace(shrink=whole.shrink.take(split.indices[shard], split.axis))
        return whole._replace(expand=whole.expand.take(split.indices[shard], split.axis))


@program(arrays={"stacks": BY_DEVICE, "index": BY_REPLICA, "adapter": BY_SHARD}, donate=["stacks"], returns=BY_DEVICE)
def load_adapter(spec: ProgramSpec, *, stacks: LoRAStacks, index: jax.Array, adapter: LoRAStacks) -> LoRAStacks:
    """`index` is [1], and out of range on a replica that loads nothing."""
    loaded = {}
    for module, stack in stacks.items():
        width = stack.shrink.shape[1] // spec.max_loras
        columns = index[0] * width + jnp.arange(width, dtype=jnp.int32)
        loaded[module] = LoRAWeights(
            shrink=stack.shrink.at[:, columns].set(adapter[module].shrink, mode="drop"),
            expand=stack.expand.at[:, :, columns].set(adapter[module].expand, mode="drop"),
        )
    return loaded
