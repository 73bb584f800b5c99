"""Attention over a context that is dealt out among devices, against the dense attention of the whole."""

import dataclasses

import jax
import numpy as np
import pytest
from einops import rearrange
from jax.sharding import Mesh, PartitionSpec

from jax_runner.attention import PagedCache
from jax_runner.attention.kernels.trial import TOLERANCES
from jax_runner.attention.paged.context_parallel import context_parallel_attention, plan_context_parallel
from jax_runner.attention.paged.reference import dense_attention
from jax_runner.attention.paged.samples import LAYER, pool_values
from jax_runner.attention.paged.suite import CASES
from tests.support.helpers import mostly_slow, pairwise

SIZE = 2
AXIS = "context"


@pytest.mark.parametrize("kv_cache_dtype", mostly_slow(["auto", "fp8"], quick=["auto"]))
@pytest.mark.parametrize(("backend", "write_cache"), pairwise(["xla", "portable"], [True, False], [("xla", False)]))
def test_a_sink_counts_once_and_a_reader_writes_nothing(device, backend, write_cache, kv_cache_dtype):
    if device.platform != "cpu":
        pytest.skip("needs several devices")
    case = CASES["sinks and a score cap, only reading"]
    whole = dataclasses.replace(case.config, num_kv_heads=1, kv_cache_dtype=kv_cache_dtype)
    case = dataclasses.replace(case, config=whole, write_cache=write_cache)
    config = dataclasses.replace(case.config_for(backend, None), page_size=whole.page_size // SIZE)
    sample = case.sample()
    qkv, cache, metadata = sample.inputs()

    def attend(queries, keys_and_values, pools, sinks, metadata):
        qkv = jax.numpy.concatenate([queries, keys_and_values], axis=1)
        plan = plan_context_parallel(config, metadata, AXIS)
        local = PagedCache(*pools[0], cache.num_layers)
        output, local = context_parallel_attention(
            config, qkv, local, plan, LAYER, AXIS, sinks=sinks, write_cache=write_cache
        )
        return output, jax.numpy.stack([local.keys, local.values])[None]

    def dealt_out(pools):
        return rearrange(pools, "kind page kv (slot device) dim -> device kind page kv slot dim", device=SIZE)

    by_head = PartitionSpec(None, AXIS)
    by_device = PartitionSpec(AXIS)
    sharded = jax.shard_map(
        attend,
        mesh=Mesh(np.array(jax.devices()[:SIZE]), (AXIS,)),
        in_specs=(by_head, PartitionSpec(), by_device, by_device, PartitionSpec()),
        out_specs=(by_head, by_device),
        check_vma=False,
    )
    pools = dealt_out(np.stack([cache.keys, cache.values]))
    parts = np.split(np.asarray(qkv), [whole.num_heads], axis=1)
    output, pools = jax.jit(sharded)(*parts, pools, sample.device_sinks(), metadata)

    expected = dense_attention(sample)
    tolerances = dict.fromkeys(["rtol", "atol"], TOLERANCES[whole.dtype])
    np.testing.assert_allclose(np.asarray(output, np.float64)[: sample.starts[-1]], expected.output, **tolerances)
    np.testing.assert_allclose(pool_values(np.asarray(pools)), dealt_out(expected.pool), **tolerances)
