"""The suite's race detection is live."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_runner.attention.kernels.mosaic import interpreter
from tests.support.helpers import require_backend


def test_a_store_without_a_commit_is_caught(device):
    require_backend("hopper", device)
    if device.platform != "cpu":
        pytest.skip("is about the interpreter")

    def double(commits):
        def kernel(source, target, smem):
            smem[...] = source[...] * 2
            if commits:
                plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem, target)
            plgpu.wait_smem_to_gmem(0)

        ones = jnp.ones(128)
        scratch = [plgpu.SMEM(ones.shape, ones.dtype)]
        call = plgpu.kernel(kernel, out_type=jax.typeof(ones), scratch_types=scratch, interpret=interpreter(True))
        return call(ones).tolist()

    assert double(commits=True) == [2] * 128
    with pytest.raises(Exception, match=r"(?i)race"):
        double(commits=False)
