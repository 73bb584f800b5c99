"""The embeddings and heads that loaded adapters have in place of the model's.

They are too large to keep room for at every LoRA index, so each takes memory only while its adapter is loaded. Programs
get the model's own array where an adapter has none, and so the same programs serve all adapters.
"""

from collections.abc import Mapping

import jax
import numpy as np

from ...models.lora.targets import LOOKED_UP
from ...models.lora.tensors import Table
from ..distributed.placement import Placement
from ..step.adapters import LoRATables
from ..step.spec import Weights
from .stacks import LoRALayout

type _Parts = dict[jax.Device, jax.Array]  # of one table, on those of a replica's devices that this process has


class LoadedTables:
    def __init__(self, layout: LoRALayout, placement: Placement) -> None:
        self._layout = layout
        self._placement = placement
        self._parts: dict[int, dict[tuple[int, str], _Parts]] = {}  # by LoRA index, and by replica and path

    def clear(self) -> None:
        self._parts = {}

    def load(self, tables: Mapping[str, Table], replica: int, lora_index: int, weights: Weights) -> None:
        """Uploads an adapter's tables, once those of the adapter that had its index are freed."""
        kept = {key: parts for key, parts in self._parts.pop(lora_index, {}).items() if key[0] != replica}
        uploaded: dict[int, _Parts] = {}  # a tied embedding and head may be one table
        for path, table in tables.items():
            if id(table) not in uploaded:
                uploaded[id(table)] = self._upload(table, self._layout.targets.leaves[path], replica, weights)
            kept[replica, path] = uploaded[id(table)]
        if kept:
            self._parts[lora_index] = kept

    def with_own_heads(self) -> list[int]:
        """Returns the LoRA indices at which some replica's adapter has its own head."""
        return [index for index, own in self._parts.items() if any(path not in LOOKED_UP for _, path in own)]

    def for_look_ups(self, weights: Weights) -> LoRATables:
        """Returns the embedding tables that the model's program looks tokens up in, by path and by LoRA index."""
        indices = range(self._layout.num_table_owners)
        paths = (path for path in LOOKED_UP if path in self._layout.targets.leaves)
        return {path: tuple(self._table(weights, index, path) for index in indices) for path in paths}

    def with_head(self, weights: Weights, lora_index: int) -> Weights:
        """Returns the weights for a program that applies only the head, with this adapter's head among them."""
        paths = {path for _, path in self._parts.get(lora_index, ()) if path not in LOOKED_UP}
        own = {self._layout.targets.leaves[path]: self._table(weights, lora_index, path) for path in paths}
        return [own.get(leaf, weight) for leaf, weight in enumerate(weights)] if own else weights

    def _table(self, weights: Weights, lora_index: int, path: str) -> jax.Array:
        base = weights[self._layout.targets.leaves[path]]
        by_replica = [parts for (_, other), parts in self._parts.get(lora_index, {}).items() if other == path]
        if not by_replica:
            return base
        # The array's sharding says that the replicas are alike, though each has its own adapter at an index. That does
        # no harm, since a program reads only its own device's part.
        own = {device: part for parts in by_replica for device, part in parts.items()}
        parts = [own.get(shard.device, shard.data) for shard in base.addressable_shards]
        return jax.make_array_from_single_device_arrays(base.shape, base.sharding, parts)

    def _upload(self, table: Table, leaf: int, replica: int, weights: Weights) -> _Parts:
        mesh = self._placement.mesh
        split = self._layout.shards.splits[leaf]
        parts = {}
        for shard in weights[leaf].addressable_shards:
            if mesh is None or shard.device in mesh.devices[replica].flat:
                own_rows = np.arange(len(shard.data)) if split is None else split.indices.ravel()[shard.index[0]]
                if table.rows is not None:
                    values = jax.device_get(shard.data).copy()
                    _, places, trained = np.intersect1d(own_rows, table.rows, return_indices=True)
                    values[places] = table.values[trained]
                else:
                    values = table.values if split is None else table.values[own_rows]
                parts[shard.device] = jax.device_put(values, shard.device)
        return parts
