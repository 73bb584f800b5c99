"""The FP8 cache's conversions and memory. The suite's FP8 cases cover attention over it."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jax_runner.attention import AttentionConfig, PagedCache, paged_attention, plan_attention
from jax_runner.attention.kernels.backends import KERNEL_SETS, compute_capability
from jax_runner.attention.paged import fp8, reference
from jax_runner.attention.paged.mosaic.portable.dequantize import ASSEMBLY
from jax_runner.attention.paged.samples import LAYER, disagreement, plan_and_attend
from jax_runner.attention.paged.suite import CASES
from tests.attention.paged.fp8_values import ALL_CODES, all_values, check_reads, check_writes, saturated, values_of
from tests.ptx import test_instructions
from tests.support.helpers import require_backend

DTYPES = ["bfloat16", "float16"]
CASE = CASES["head size 96, FP8"]


def test_every_16_bit_value_rounds_to_nearest_even_or_saturates():
    values = np.concatenate([all_values(dtype) for dtype in DTYPES])
    np.testing.assert_array_equal(values_of(jax.jit(fp8.encode)(values.astype(np.float32))), saturated(values))


def test_a_float32_beside_a_tie_is_rounded_once():
    finite = np.unique(values_of(ALL_CODES))[:-1].astype(np.float32)
    lower, upper = finite[:-1], finite[1:]
    ties = (lower + upper) / 2
    for nearest in (lower, upper):
        np.testing.assert_array_equal(values_of(jax.jit(fp8.encode)(np.nextafter(ties, nearest))), nearest)


def test_every_code_is_decoded():
    np.testing.assert_array_equal(jax.jit(fp8.decode)(ALL_CODES), values_of(ALL_CODES))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_assembly_decodes_every_code_in_every_byte(dtype):
    """In the emulator: a CPU can't run it."""
    for first in (0, 128):
        # Neighbours differ in their signs, and NaN lies beside numbers.
        codes = (first + np.arange(128)[:, None] + [0, 0x81, 0x3F, 0xC6]).astype(np.uint8)
        pack = [
            f"add.u32 %r4, %r1, {code}; and.b32 %r4, %r4, 255; mad.lo.u32 %r3, %r3, 256, %r4;"
            for code in codes[0, ::-1]
        ]
        halves = []
        for low, high in (("%r2", "%r5"), ("%r5", "%r2")):  # %r2 is returned
            dequantize = ASSEMBLY[dtype].replace("$0", low).replace("$1", high).replace("$2", "%r3")
            halves.append(test_instructions.run(" ".join([*pack, dequantize])))
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(np.stack(halves, axis=1).view(dtype).astype(np.float64), values_of(codes))


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_writes, check_reads])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", KERNEL_SETS)
def test_every_value_passes_through_a_backend(device, backend, dtype, check):
    require_backend(backend, device)
    check(backend, compute_capability(device), dtype)


def test_the_suite_notices_keys_that_are_rounded_twice(monkeypatch):
    sample = CASE.sample()
    once = reference.dense_attention(sample)
    stored = sample.stored
    monkeypatch.setattr(sample, "stored", lambda array: stored(sample.rounded(array)))
    twice = reference.dense_attention(sample)
    assert disagreement(once._replace(pool=twice.pool), once, "bfloat16").startswith("pool")


def test_a_steps_temporaries_do_not_grow_with_the_pool():
    config = CASE.config
    qkv, _, metadata = CASE.sample().inputs()
    cache = jax.eval_shape(functools.partial(PagedCache.zeros, config, num_pages=2**16, num_layers=2))
    pool_bytes = 2 * cache.keys.size  # one for each key and each value
    sizes = plan_and_attend.lower(config, LAYER, True, False, qkv, cache, metadata, None).compile().memory_analysis()
    assert sizes.alias_size_in_bytes == pool_bytes
    assert sizes.temp_size_in_bytes < pool_bytes / 64


def test_another_type_of_cache_is_refused():
    with pytest.raises(ValueError, match="kv_cache_dtype must be one of auto, fp8, not 'fp8_e5m2'"):
        AttentionConfig(num_heads=1, num_kv_heads=1, head_dim=64, kv_cache_dtype="fp8_e5m2")
    qkv, _, metadata = CASE.sample().inputs()
    cache = PagedCache.zeros(dataclasses.replace(CASE.config, kv_cache_dtype="auto"), num_pages=4)
    with pytest.raises(ValueError, match=r"the cache is bfloat16\[4, 1, 16, 96\], and the config needs uint8"):
        paged_attention(CASE.config, qkv, cache, plan_attention(CASE.config, metadata))
