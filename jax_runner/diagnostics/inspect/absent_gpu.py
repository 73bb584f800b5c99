"""Compiles for a GPU that isn't there, with the CUDA plugin and the variables in `cards.COMPILING_ONLY`.

A process must keep to one target, since a kernel cached for one can make another pass falsely. Nothing is autotuned,
so a real GPU may pick other matrix kernels. These programs must never be run, or reach the compilation cache.
"""

import functools
from typing import Any

import jax
from jax.experimental import topologies

from ...attention.kernels.backends import GPUS
from .cards import CARDS


@functools.cache
def absent_devices(gpu: str, count: int) -> list[Any]:
    return topologies.get_topology_desc(platform="cuda", target_config=_describe(gpu), topology=f"1x1x{count}").devices


def compile_for(gpu: str, jitted: Any, *arguments: Any, **compiler_options: Any) -> Any:
    """Compiles a function for the arguments' shapes, and for their shardings if they lie on `absent_devices`."""
    mesh: Any = getattr(getattr(jax.tree.leaves(arguments)[0], "sharding", None), "mesh", None)
    if mesh is None or mesh.size == 1:
        mesh = jax.sharding.Mesh(absent_devices(gpu, 1), ("device",))
        sharding = jax.NamedSharding(mesh, jax.P())
        arguments = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
        )
    # Pallas takes its target from these two, not from the arguments.
    with jax.default_device(mesh.devices.flat[0]), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jitted.lower(*arguments).compile(compiler_options)


def _describe(gpu: str) -> str:
    """Returns the card's description, as the text of XLA's GpuTargetConfigProto."""
    card = CARDS[gpu]
    major, minor = GPUS[gpu].capability.split(".")
    features = "feature_extension: ACCELERATED_FEATURES" if int(major) >= 9 else ""
    reserved_shared_bytes = 1024 if int(major) >= 8 else 0  # CUDA's own, in every block
    fields = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {features} }}",
        "core_count": GPUS[gpu].num_sms,
        "threads_per_core_limit": card.threads_per_sm,
        "shared_memory_per_core": card.shared_bytes_per_sm,
        "shared_memory_per_block_optin": card.shared_bytes_per_sm - reserved_shared_bytes,
        "l2_cache_size": card.l2_bytes,
        "memory_bandwidth": card.bytes_per_second,
        "device_memory_size": card.memory_bytes,
        # Over NVLink, XLA may sum small arrays with a kernel of its own, and not with NCCL.
        "device_interconnect_info": f"{{ active_links: {card.nvlinks} }}",
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "shared_memory_per_block": 49152,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        # These two only steer XLA's cost model.
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        # Without versions, XLA captures less in command buffers than it would on the card.
        "driver_version": '"13.0.0"',
        "runtime_version": '"12.9.1"',
        "compile_time_toolkit_version": '"12.9.1"',
    }
    info = " ".join(f"{name}: {value}" for name, value in fields.items())
    return f'gpu_device_info {{ {info} }} platform_name: "CUDA" device_description_str: "{card.name}"'
