"""What scripts ask about the machine. Nothing here starts JAX, which is left to the engine that knows its share."""

import gc

from ..runner.device import driver
from ..runner.device.startup import has_cuda_plugin, may_use_gpu


def cleanup_dist_env_and_memory() -> None:
    """An engine frees its memory with its last reference, which only a cycle can delay."""
    gc.collect()


class CurrentPlatform:
    def is_cuda(self) -> bool:
        return may_use_gpu() and has_cuda_plugin() and driver.status().works

    is_cuda_alike = is_cuda

    def is_cpu(self) -> bool:
        return not self.is_cuda()

    def is_rocm(self) -> bool:
        """The engine runs on NVIDIA's GPUs and on CPUs only."""
        return False

    is_tpu = is_rocm
    is_xpu = is_rocm

    def empty_cache(self) -> None:
        cleanup_dist_env_and_memory()


current_platform = CurrentPlatform()
