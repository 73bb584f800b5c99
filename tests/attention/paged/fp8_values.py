"""Passes every value through a backend's FP8 cache. `run(sample.run, config)` may be an emulator's."""

import operator

import ml_dtypes
import numpy as np

from jax_runner.attention import AttentionConfig
from jax_runner.attention.paged.config import configure
from jax_runner.attention.paged.samples import Sample, SampleRequest, decoding

ALL_CODES = np.arange(256, dtype=np.uint8)


def values_of(codes):
    return np.asarray(codes).view(ml_dtypes.float8_e4m3fn).astype(np.float64)


def all_values(dtype):
    """Returns every value of a 16-bit type, in float64."""
    with np.errstate(invalid="ignore"):  # the product makes signalling NaNs quiet
        return np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float64) * 1


def saturated(values):
    return values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)


def check_writes(backend, capability, dtype, run=operator.call):
    """Every value of the type is stored as a key and as a value."""
    config = _config(backend, capability, dtype, num_heads=4)
    sample = Sample(config, [SampleRequest(0, 128, 128)], num_tokens=128)
    values = all_values(dtype).reshape(128, 4, 128)
    sample.qkv[:, 4:] = np.concatenate([values, values], axis=1)
    stored = run(sample.run, config).pool[sample.slots(0, np.arange(128))]
    np.testing.assert_array_equal(stored, saturated(np.stack([values, values], axis=1)))


def check_reads(backend, capability, dtype, run=operator.call):
    """A context of one token gives its values as they are, and those are all the codes."""
    config = _config(backend, capability, dtype, num_heads=2)
    sample = Sample(config, [decoding(1, prompt_len=0)], num_tokens=1, write_cache=False)
    values = values_of(ALL_CODES).reshape(2, 128)
    sample.pool[sample.slots(0, np.arange(1))] = np.stack([np.zeros_like(values), values])
    np.testing.assert_array_equal(run(sample.run, config).output[0], values)


def _config(backend, capability, dtype, num_heads):
    shape = {"num_heads": num_heads, "num_kv_heads": num_heads, "head_dim": 128}
    return configure(AttentionConfig(**shape, dtype=dtype, kv_cache_dtype="fp8"), backend, capability)
