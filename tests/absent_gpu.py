"""Compiles for an H100 that isn't there. Needs the CUDA plugin, and a process of its own with JAX_PLATFORMS=cpu."""

import jax
from jax.experimental import topologies

_H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_core": 233472,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "l2_cache_size": 52428800,
    "memory_bandwidth": 3352320000000,
    "device_memory_size": 84942979072,
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.9.1"',
    "compile_time_toolkit_version": '"12.9.1"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


def compile_for_h100(jitted, *args, **compiler_options):
    fields = " ".join(f"{name}: {value}" for name, value in _H100.items())
    target = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    mesh = topologies.make_mesh(topology, (1,), ("device",))
    sharding = jax.NamedSharding(mesh, jax.P())
    args = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args)
    with jax.default_device(mesh.devices[0]), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jitted.lower(*args).compile(compiler_options)
