"""The devices that an engine runs on, and how arrays get to and from them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from ...compilation.stored_jit import zeros
from ...config.engine import EngineConfig
from ...models.layers.axes import SHARD_AXES
from ...models.loading.layout import CpuWeightLayout, WeightLayout
from ...models.sharding.mesh_layout import MeshWeightLayout
from ...models.sharding.shards import Shards
from ..device.cpu_pool import empty
from . import peers
from .partitions import BY_REPLICA, on_mesh


class Placement:
    """Moves arrays to and from an engine's one device. `MeshPlacement` does so for several."""

    mesh: Mesh | None = None
    has_peers = False  # other processes have some of the devices

    def __init__(self, device: jax.Device) -> None:
        self.device = device  # this process's first
        self.devices = [device]  # all of this process's

    def layout(self, shards: Shards) -> WeightLayout:
        return (CpuWeightLayout if self.device.platform == "cpu" else WeightLayout)(shards.whole, self.device)

    def zeros(self, shapes: Any, partition: PartitionSpec) -> Any:
        """Returns arrays of zeros, of which each device holds these shapes."""
        return jax.tree.map(lambda leaf: zeros(leaf.shape, leaf.dtype, self.device), shapes)

    def empty(self, shapes: Any, partition: PartitionSpec) -> Any:
        """Returns arrays like those of `zeros`, which may hold any values."""
        if self.device.platform != "cpu" or self.mesh is not None:
            return self.zeros(shapes, partition)
        return jax.tree.map(lambda leaf: empty(leaf.shape, leaf.dtype, self.device), shapes)

    def upload(self, parts: Sequence[Any], partition: PartitionSpec = BY_REPLICA) -> Any:
        """Turns each replica's or shard's NumPy arrays into one argument of a program."""
        return parts[0]  # the launch uploads it, in a fraction of the time that `device_put` takes

    def put(self, arrays: Any, partition: PartitionSpec) -> Any:
        """Moves whole arrays from any devices to the engine's, with no trip through the host."""
        return jax.device_put(arrays, self.device if self.mesh is None else jax.NamedSharding(self.mesh, partition))

    def download(self, array: jax.Array) -> jax.Array:
        """Starts to copy a result to the host, where it will hold all replicas' parts end to end."""
        array.copy_to_host_async()
        return array

    def barrier(self, call: str) -> None:
        """Waits until all processes have made this call, whose collectives would hang if one made it alone."""
        if self.has_peers and len(set(peers.exchange(call))) > 1:
            raise RuntimeError(f"every process must call {call} at the same point, and not all did")

    @contextlib.contextmanager
    def failing_together(self, call: str) -> Iterator[None]:
        """Waits for all processes at the end, and raises in all of them if any has raised."""
        try:
            yield
        except Exception as error:
            if self.has_peers:
                peers.exchange(f"{type(error).__name__}: {error}")
            raise
        for process, outcome in enumerate(peers.exchange("done") if self.has_peers else ()):
            if outcome != "done":
                raise RuntimeError(f"{call} failed in process {process}: {outcome}")

    def least(self, size: int) -> int:
        """Returns the least of all processes' values."""
        return min(map(int, peers.exchange(str(size)))) if self.has_peers else size


class MeshPlacement(Placement):
    mesh: Mesh

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.device = mesh.local_devices[0]
        self.devices = mesh.local_devices
        self.has_peers = mesh.is_multi_process

    def layout(self, shards: Shards) -> WeightLayout:
        return MeshWeightLayout(shards.whole, shards.splits, self.mesh)

    def zeros(self, shapes: Any, partition: PartitionSpec) -> Any:
        whole = jax.tree.map(lambda leaf: on_mesh(self.mesh, leaf, partition), shapes)
        return jax.tree.map(lambda leaf: zeros(leaf.shape, leaf.dtype, leaf.sharding), whole)

    def upload(self, parts: Sequence[Any], partition: PartitionSpec = BY_REPLICA) -> Any:
        def send(*arrays: np.ndarray) -> jax.Array:
            whole = np.concatenate(arrays)
            return jax.make_array_from_callback(whole.shape, jax.NamedSharding(self.mesh, partition), whole.__getitem__)

        return jax.tree.map(send, *parts)

    def download(self, array: jax.Array) -> jax.Array:
        return super().download(_gather(self.mesh)(array) if self.has_peers else array)


def place(device: jax.Device, options: EngineConfig) -> Placement:
    """Chooses an engine's devices: this process's if it has enough, and otherwise those of all processes."""
    wanted = options.num_devices
    own = jax.local_devices(backend=device.platform)
    if wanted == 1:
        return Placement(device)
    devices = own[:wanted] if wanted <= len(own) else jax.devices(device.platform)
    if wanted != len(devices):
        advice = "an engine on several hosts must take all of them" if wanted < len(devices) else "lower them"
        if device.platform == "cpu" and wanted > len(devices):
            advice += f", or set JAX_NUM_CPU_DEVICES={wanted} for virtual devices"
        raise ValueError(
            f"tensor_parallel_size={options.tensor_parallel_size} and data_parallel_size={options.data_parallel_size} "
            f"take {wanted} devices, and JAX has {len(devices)}; {advice}"
        )
    return MeshPlacement(make_mesh(sorted(devices, key=lambda one: (one.process_index, one.id)), options))


def make_mesh(devices: Sequence[Any], options: EngineConfig) -> Mesh:
    """Returns a mesh in which neighbouring devices form a replica, so that its traffic tends to stay on one host."""
    shape = options.data_parallel_size, -1, options.decode_context_parallel_size
    return Mesh(np.array(devices).reshape(shape), ("data", *SHARD_AXES))


@contextlib.contextmanager
def engine_jax_config() -> Iterator[None]:
    """Lifts any mesh or transfer guard that a trainer has put in force around a call of the engine."""
    with jax.set_mesh(None), jax.transfer_guard_host_to_device("allow"):
        yield


@functools.lru_cache(maxsize=8)
def _gather(mesh: Mesh) -> Any:
    return jax.jit(lambda array: array, out_shardings=jax.NamedSharding(mesh, jax.P()))
