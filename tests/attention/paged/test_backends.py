"""One suite for every backend, against float64 NumPy. A CPU interprets Hopper's kernels, with race detection."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_runner.attention import AttentionConfig, paged_attention, plan_attention
from jax_runner.attention.kernels.backends import KERNEL_SETS, compute_capability
from jax_runner.attention.kernels.trial import HUGE_POOL, TOLERANCES
from jax_runner.attention.paged.backend import QueryBuffer, get_kernels
from jax_runner.attention.paged.reference import dense_attention
from jax_runner.attention.paged.samples import LAYER, PADDING, Sample, disagreement
from jax_runner.attention.paged.suite import CASES, long_rope
from tests.attention.paged.compiling import takes
from tests.support.helpers import mostly_slow, pairwise, require_backend


@pytest.fixture(params=KERNEL_SETS)
def backend(request, device):
    require_backend(request.param, device)
    return request.param


@pytest.fixture
def capability(device):
    return compute_capability(device)


def fault(case, backend, capability, sample=None):
    found = (sample or case.sample()).run(case.config_for(backend, capability))
    return disagreement(found, dense_attention(case.sample()), case.config.dtype)


# In `make test`, each feature runs on one backend at least. Mosaic's interpreter is slow; the emulator has others.
ON_HOPPER = ["cross-attention"]
ON_PORTABLE = [
    "bidirectional, head size 32",
    "several tasks a block, with drafts",
    "head size 16, pages of 24",
    "sinks and a score cap, only reading",
]
# XLA has no path of its own for these, but for the sizes of blocks that test_xla_prefill.py covers.
SHAPES_FOR_KERNELS = [
    "sinks of a group of 1",
    "sinks of a group of 16, with drafts",
    "head size 512, several tasks a block",
    "head size 512, with drafts, only reading",
    "head size 256, a quarter rotated",
    "a group of 12, half rotated",
    "head size 32",
    "head size 192, pages of 256",
    "head size 272, with drafts",
    "head size 48, pages of 8",
    "an odd number of rotated pairs",
    "head size 32, a lone head in every partition",
    "bidirectional",
    "bidirectional, a long prompt",
    "bidirectional, head size 32",
]
QUICK = [
    *(("xla", name) for name in CASES if name not in SHAPES_FOR_KERNELS and not CASES[name].config.has_fp8_cache),
    ("xla", "head size 96, FP8"),
    ("portable", "head size 96, FP8"),
    ("portable", "cross-attention at tile and page edges"),
    *(("portable", name) for name in ON_PORTABLE),
    *(("hopper", name) for name in ON_HOPPER),
]


@pytest.mark.parametrize(("backend", "name"), pairwise(KERNEL_SETS, CASES, QUICK), indirect=["backend"])
def test_matches_dense_attention(backend, capability, name):
    if not takes(backend, name):
        pytest.skip("only the portable kernels take this shape")
    assert fault(CASES[name], backend, capability) is None


@pytest.mark.parametrize("backend", ["xla", "portable"], indirect=True)
@pytest.mark.parametrize("kv_cache_dtype", mostly_slow(["auto", "fp8"], quick=["auto"]))
def test_float32_and_other_head_sizes(backend, capability, kv_cache_dtype):
    if capability and backend != "xla":
        pytest.skip("the kernels take float32 only on a CPU")
    types = {"dtype": "float32", "kv_cache_dtype": kv_cache_dtype}
    config = AttentionConfig(num_heads=3, num_kv_heads=1, head_dim=80, rope=long_rope(10), **types)
    assert fault(dataclasses.replace(CASES["mixed"], config=config), backend, capability) is None


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize(
    "name",
    ["head size 96", "drafts of a group of 16", "head size 512", "drafts of head size 256, FP8", "head size 96, FP8"],
)
def test_hopper_with_one_warpgroup(backend, capability, monkeypatch, name):
    monkeypatch.setenv("PJRT_NPROC", "2")
    case = dataclasses.replace(CASES[name], num_sms=1)  # a config of its own, so that it is traced again
    assert fault(case, backend, capability) is None


@pytest.mark.slow
def test_sinks_in_float32_may_be_absent_or_take_all_the_weight(backend, capability, monkeypatch):
    case = CASES["sinks and a score cap, only reading"]
    sample = case.sample()
    sample.sinks = np.array([-np.inf, -300, 0.123, 3.21, 30, 300])
    monkeypatch.setattr(sample, "device_sinks", lambda: jnp.asarray(sample.sinks, jnp.float32))
    found = sample.run(case.config_for(backend, capability))
    assert disagreement(found, dense_attention(sample), case.config.dtype) is None


@pytest.mark.parametrize("backend", mostly_slow(KERNEL_SETS, quick=["xla"]), indirect=True)
def test_the_suite_fails_if_rope_ignores_prompt_lens(backend, capability, monkeypatch):
    case = CASES["head size 96"]  # its chunk takes the long factors for its prompt, and some decodes the short ones
    sample = case.sample()
    qkv, cache, metadata = sample.inputs()
    by_context = dataclasses.replace(metadata, prompt_lens=metadata.seq_lens)
    monkeypatch.setattr(sample, "inputs", lambda: (qkv, cache, by_context))
    assert fault(case, backend, capability, sample).startswith("output")


@pytest.mark.parametrize(
    ("backend", "kernel"),
    pairwise(
        KERNEL_SETS,
        ["prefill", "decode"],
        [("portable", "decode"), ("xla", "prefill"), ("xla", "decode")],
    ),
    indirect=["backend"],
)
def test_each_kernel_computes_its_own_rows_only(backend, capability, kernel):
    case = dataclasses.replace(CASES["mixed"], config=CASES["shared pages"].config)
    config, sample, kernels = (
        case.config_for(backend, capability),
        case.sample(),
        get_kernels(case.config_for(backend, capability)),
    )

    @jax.jit
    def run_alone(qkv, cache, metadata):
        plan, first_page = plan_attention(config, metadata), cache.first_page(LAYER)
        queries, cache = kernels.rope_and_write(config, qkv, cache, plan, first_page)
        # Unlike NaN, this shows whether padding was overwritten.
        queries = jnp.where(jnp.isnan(queries), 7, queries)
        return queries, getattr(kernels, kernel)(config, QueryBuffer(queries, None), cache, plan, first_page).data

    before, after = (np.asarray(rows, np.float64) for rows in run_alone(*sample.inputs()))
    is_own = [row.is_prefilling == (kernel == "prefill") for row in case.rows]
    own, tolerance = np.flatnonzero(np.repeat(is_own, np.diff(sample.starts))), TOLERANCES[config.dtype]
    np.testing.assert_array_equal(np.delete(after, own, axis=0), np.delete(before, own, axis=0))
    np.testing.assert_allclose(after[own], dense_attention(sample).output[own], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("backend", mostly_slow(KERNEL_SETS, quick=["xla"]), indirect=True)
def test_a_batch_of_padding_writes_nothing(backend, capability):
    config = CASES["shared pages"].config_for(backend, capability)
    qkv, cache, metadata = Sample(config, [PADDING, PADDING], 16).inputs()
    plan = plan_attention(config, dataclasses.replace(metadata, mixed=True))
    cache = paged_attention(config, qkv, cache, plan, LAYER).cache
    assert jnp.isnan(cache.keys).all() and jnp.isnan(cache.values).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mixed", "head size 96, FP8"])
def test_a_pool_of_more_than_2_to_the_31_elements(backend, capability, name):
    case = CASES[name]
    found = case.sample().run(case.config_for(backend, capability), least_elements=HUGE_POOL)
    assert disagreement(found, dense_attention(case.sample()), case.config.dtype) is None
