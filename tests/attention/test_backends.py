"""One suite for every backend, against float64 NumPy. Pallas kernels are interpreted on a CPU, with race detection."""

import dataclasses
import types

import jax
import numpy as np
import pytest

from jax_runner.attention import Rope, choose_backend, paged_attention
from jax_runner.attention.backends import BACKENDS, get_backend
from tests.attention.cases import CASES, MIXED, PADDING, Case
from tests.helpers import require_mosaic, run_python

# Two units in the last place of a value near 1; for float32, the rounding of angles of up to 200 radians.
TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 5e-5}


@pytest.fixture(params=BACKENDS)
def backend(request, device):
    if request.param == "mosaic":
        require_mosaic(device)
    return request.param


def run(case, backend, inputs=None):
    interpret = jax.default_backend() == "cpu"
    results, cache = paged_attention(*inputs or case.inputs(), rope=case.rope, backend=backend, interpret=interpret)
    return np.asarray(results, np.float64)[: case.starts[-1]], np.stack([cache.keys, cache.values]).astype(np.float64)


def assert_right(case, found):
    tolerance = TOLERANCES[case.dtype]
    (results, pool), (expected_results, expected_pool) = found, case.expected()
    assert np.isfinite(results).all()
    np.testing.assert_allclose(results, expected_results, rtol=tolerance, atol=tolerance)
    # NaN must stay exactly where it was, so this also shows that padding wrote nothing.
    np.testing.assert_allclose(pool, expected_pool, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_matches_dense_attention(backend, name):
    assert_right(CASES[name], run(CASES[name], backend))


def test_xla_takes_float32_and_any_head_size():
    case = Case(MIXED, 96, head_dim=40, rotary_dim=20, dtype="float32")
    assert_right(case, run(case, "xla"))


def test_rope_factors_come_from_prompt_lens(backend):
    case = CASES["mixed"]
    qkv, cache, metadata, layer = case.inputs()
    by_context = dataclasses.replace(metadata, prompt_lens=metadata.seq_lens)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_right(case, run(case, backend, (qkv, cache, by_context, layer)))


@pytest.mark.parametrize("kernel", ["prefill", "decode"])
def test_each_kernel_computes_its_own_rows_only(backend, kernel):
    case, kernels, interpret = CASES["mixed"], get_backend(backend), jax.default_backend() == "cpu"

    @jax.jit
    def run_alone(qkv, cache, metadata, layer):
        queries, cache = kernels.rope_and_write(qkv, cache, metadata, layer, case.rope, interpret)
        return queries, getattr(kernels, kernel)(queries, cache, metadata, layer, interpret)

    before, after = (np.asarray(rows, np.float64) for rows in run_alone(*case.inputs()))
    own, tolerance = case.tokens(prefilling=kernel == "prefill"), TOLERANCES[case.dtype]
    np.testing.assert_array_equal(after[~own], before[~own])
    np.testing.assert_allclose(after[own], case.expected()[0][own[: case.starts[-1]]], rtol=tolerance, atol=tolerance)


def test_a_batch_of_padding_writes_nothing(backend):
    case = Case([PADDING, PADDING], 16)
    qkv, cache, metadata, layer = case.inputs()
    _, pool = run(case, backend, (qkv, cache, dataclasses.replace(metadata, mixed=True), layer))
    assert np.isnan(pool).all()


def test_metadata_of_a_mixed_batch():
    _, _, metadata, _ = CASES["mixed"].inputs()
    assert metadata.is_prefilling.tolist() == [False, True, True, False, True, False, False]
    assert metadata.prompt_lens.tolist() == [1, 5, 300, 0, 100, 101, 0]
    assert metadata.seq_lens.tolist() == [70, 5, 21, 0, 100, 140, 0]
    assert metadata.positions.tolist() == [69, *range(5), 20, *range(30, 100), 139] + [0] * 18


def test_several_draft_tokens_are_not_prefill():
    _, _, metadata, _ = CASES["drafts"].inputs()
    assert not metadata.is_prefilling.any()


@pytest.mark.parametrize(
    ("capability", "head_dim", "pairs", "dtype", "objection"),
    [
        ("9.0", 128, 48, "bfloat16", None),
        ("8.0", 128, 64, "bfloat16", "Hopper"),
        ("9.0", 80, 40, "bfloat16", "80"),
        ("9.0", 64, 10, "float16", "rotates 20"),
        ("9.0", 64, 32, "float32", "float32"),
    ],
)
def test_auto_falls_back_where_a_named_backend_is_refused(capability, head_dim, pairs, dtype, objection):
    gpu = types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="some GPU")
    shape = head_dim, Rope((1.0,) * pairs), dtype, gpu
    assert choose_backend("auto", *shape) == ("xla" if objection else "mosaic")
    if objection:
        with pytest.raises(ValueError, match=objection):
            choose_backend("mosaic", *shape)


@pytest.mark.parametrize(
    ("module", "absent"),
    [("attention", ["flax", "jax_runner.models", "jax_runner.runner"]), ("engine.llm_engine", ["jax"])],
)
def test_imports_go_one_way(module, absent):
    imported = run_python("-c", f"import sys, jax_runner.{module}; print(*sys.modules)").stdout.split()
    assert not set(absent) & set(imported)
