"""How arrays lie on the mesh, whose axes are "data" for the replicas and then the model's SHARD_AXES.

Each device runs a narrower model under `shard_map`. A replica's devices all have every token.
"""

import math
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from ...models.layers.axes import SHARD_AXES

BY_DEVICE = jax.P(("data", *SHARD_AXES))  # each device has its own, as with the cache
BY_REPLICA = jax.P("data")  # a replica's devices all have the same, as with tokens
BY_SHARD = jax.P(SHARD_AXES)  # all replicas have the same, as with an adapter's weights


def on_mesh(mesh: Mesh, local: Any, partition: PartitionSpec) -> Any:
    """Returns the whole array's shape, given one device's. An array that is on the mesh already stays as it is."""
    if isinstance(getattr(local, "sharding", None), jax.NamedSharding):
        return local
    shape = list(local.shape)
    for axis, names in enumerate(partition):
        shape[axis] *= math.prod(mesh.shape[name] for name in jax.tree.leaves(names))
    return jax.ShapeDtypeStruct(shape, local.dtype, sharding=jax.NamedSharding(mesh, partition))
