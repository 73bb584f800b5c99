"""What scripts ask about the machine. Only an engine starts JAX, since it knows how much memory to take."""

import gc

from ..runner.device import driver
from ..runner.device.startup import has_cuda_plugin, may_use_gpu


def cleanup_dist_env_and_memory() -> None:
    """Collects reference cycles, which are all that can keep a dropped engine's memory."""
    gc.collect()


class CurrentPlatform:
    def is_cuda(self) -> bool:
        return may_use_gpu() and has_cuda_plugin() and driver.status().works

    is_cuda_alike = is_cuda

    def is_cpu(self) -> bool:
        return not self.is_cuda()

    def is_rocm(self) -> bool:
        return False  # the engine runs on NVIDIA's GPUs and on CPUs only

    is_tpu = is_rocm
    is_xpu = is_rocm

    def empty_cache(self) -> None:
        cleanup_dist_env_and_memory()


current_platform = CurrentPlatform()
