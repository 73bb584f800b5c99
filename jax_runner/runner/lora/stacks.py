"""The adapters on the device, side by side in stacks, and the program that loads one."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from ...models.layers.linear import LoRAWeights
from ...models.lora.reading import Adapter
from ...models.lora.targets import LARGE_TABLES, LOOKED_UP, AdapterTargets
from ...models.sharding.shards import Shards
from ..distributed.partitions import BY_DEVICE, BY_REPLICA, BY_SHARD
from ..step.adapters import LoRAStacks, LoRATables
from ..step.program import program
from ..step.spec import ProgramSpec

# The most adapters with their own tables. Every token is looked up in each embedding, and each head runs the sampler.
MAX_TABLE_OWNERS = 4


@dataclasses.dataclass(frozen=True)
class LoRALayout:
    """The shapes that loaded adapters have on one device."""

    shards: Shards
    targets: AdapterTargets  # none if adapters are off
    max_rank: int
    num_table_owners: int  # how many of the first LoRA indices may hold an adapter with its own embedding or head
    max_large_tables: int = len(LARGE_TABLES)  # how many of those two each has room for

    @functools.cached_property
    def large_tables(self) -> list[str]:
        return [path for path in LARGE_TABLES if path in self.targets.leaves]

    def with_room_for(self, num_large_tables: int) -> Self:
        each = len(self.large_tables)
        num_owners = min(self.num_table_owners, max(1, num_large_tables // each))
        return dataclasses.replace(self, num_table_owners=num_owners, max_large_tables=min(each, num_large_tables))

    def shapes(self, num_adapters: int) -> LoRAStacks:
        return self.targets.stack_shapes(self.shards.local, self.max_rank, num_adapters)

    def table_shapes(self) -> LoRATables:
        """Returns the tables that the model's program takes."""
        return {path: (shape,) * self.num_table_owners for path, shape in self._tables.items() if path in LOOKED_UP}

    def small_table_shapes(self) -> list[Any]:
        """Returns the other weights that one adapter may have whole, beside the embedding and the head."""
        return [shape for path, shape in self._tables.items() if path not in LARGE_TABLES]

    def pack(self, adapter: Adapter | None) -> list[LoRAStacks]:
        """Returns each shard's part of an adapter, in NumPy. For None, it is an adapter that changes nothing."""
        stacks = self.targets.blank_stacks(self.shards.whole, self.max_rank) if adapter is None else adapter.stacks
        return [self.shard_of(stacks, shard) for shard in range(self.shards.local.config.num_shards)]

    def shard_of(self, stacks: Mapping[str, Any], shard: int) -> LoRAStacks:
        """Returns one shard's part. The half that touches a weight's split side is split too, so no sum is added."""

        def part_of(path: str, whole: Any) -> Any:
            if (split := self.shards.declared_splits.get(self.targets.leaves[path])) is None:
                return whole
            if not isinstance(whole, LoRAWeights):
                return whole.take(split.indices[shard], split.axis)
            if split.axis == -1:
                return whole._replace(shrink=whole.shrink.take(split.indices[shard], split.axis))
            return whole._replace(expand=whole.expand.take(split.indices[shard], split.axis))

        return {path: part_of(path, whole) for path, whole in stacks.items()}

    @functools.cached_property
    def _tables(self) -> dict[str, Any]:
        leaves = jax.tree.leaves(self.shards.local)
        return {target.path: leaves[target.leaf] for target in self.targets.tables}


@program(arrays={"stacks": BY_DEVICE, "index": BY_REPLICA, "adapter": BY_SHARD}, donate=["stacks"], returns=BY_DEVICE)
def load_adapter(spec: ProgramSpec, *, stacks: LoRAStacks, index: jax.Array, adapter: LoRAStacks) -> LoRAStacks:
    """Writes an adapter into the stacks. `index` is [1], and out of range on a replica that loads nothing."""

    def write(stack: jax.Array, own: jax.Array, axis: int) -> jax.Array:
        width = own.shape[axis]
        columns = index[0] * width + jnp.arange(width, dtype=jnp.int32)
        return (stack.at[..., columns] if axis == -1 else stack.at[..., columns, :]).set(own, mode="drop")

    def load(stack: Any, own: Any) -> Any:
        if isinstance(stack, LoRAWeights):
            return LoRAWeights(write(stack.shrink, own.shrink, -2), write(stack.expand, own.expand, -1))
        return write(stack, own, -1)

    return {path: load(stack, adapter[path]) for path, stack in stacks.items()}
