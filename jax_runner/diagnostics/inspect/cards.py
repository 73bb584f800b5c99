"""The GPUs that programs can be compiled for without having one."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    threads_per_sm: int
    shared_bytes_per_sm: int
    l2_bytes: int
    bytes_per_second: int
    memory_bytes: int
    nvlinks: int  # to the other GPUs of its machine; 0 if it has only PCIe


# An A6000 has NVLink only where a bridge joins two of them.
CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 2048, 233472, 52428800, 3_352_000_000_000, 84942979072, 18),
    "a100": Card("NVIDIA A100-SXM4-80GB", 2048, 167936, 41943040, 2_039_000_000_000, 85100068864, 12),
    "a6000": Card("NVIDIA RTX A6000", 1536, 102400, 6291456, 768_000_000_000, 51041271808, 0),
    "l4": Card("NVIDIA L4", 1536, 102400, 50331648, 300_000_000_000, 23659151360, 0),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", 1536, 102400, 100663296, 1_792_000_000_000, 33669513216, 0),
    "b200": Card("NVIDIA B200", 2048, 233472, 132644864, 7_672_000_000_000, 191502876672, 18),
    "t4": Card("Tesla T4", 1024, 65536, 4194304, 320_000_000_000, 15828320256, 0),
}


# The environment of a process that compiles for an absent GPU.
COMPILING_ONLY = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false", "MOSAIC_GPU_DUMP_PTXAS": "1"}
