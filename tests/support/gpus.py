"""The absent GPUs that tests compile for. This imports no flax, so that `make test-newest` can use it."""

import pytest

from jax_runner.runner.device.startup import has_cuda_plugin

needs_plugin = pytest.mark.skipif(not has_cuda_plugin(), reason="needs JAX's CUDA plugin: the cuda12 or cuda13 extra")
# The code that the emulator runs: each set of kernels, and for the portable one both sm_80's and sm_90's.
EMULATED = [("h100", "hopper"), ("a100", "portable"), ("h100", "portable")]
BLACKWELL = "rtx5090", "portable"  # its code has other instructions, and runs some of each suite
OTHER_GPUS = ["a6000", "l4", "h100", "b200", "rtx5090"]  # on which the portable kernels run, beside the A100
