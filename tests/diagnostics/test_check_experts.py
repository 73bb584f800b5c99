"""The experts' part of `jax-runner check`, at a CPU's tiny sizes."""

import itertools

import pytest

from jax_runner.diagnostics import check_experts as part


@pytest.fixture(autouse=True)
def on_a_cpu(device):
    if device.platform != "cpu":
        pytest.skip("a GPU would run it at full size")


def test_it_compares_and_times_against_the_card():
    results = {result["name"]: result for result in part.check_experts({"copy_gb_per_s": 2, "matmul_tflop_per_s": 4})}
    assert [result.get("error") for result in results.values()] == [None] * 4
    decode, prefill = results["triton, decode of 1"], results["triton, prefill of 32"]
    # Two chosen experts of three 64 x 64 matrices, whatever the padding.
    assert decode["gb_per_s"] * decode["ms"] * 1e6 == pytest.approx(2 * 3 * 64 * 64 * 2)
    assert prefill["tflop_per_s"] * prefill["ms"] * 1e9 == pytest.approx(32 * 2 * 3 * 64 * 64 * 2)
    assert decode["share_of_copy"] == decode["gb_per_s"] / 2
    assert prefill["share_of_matmul"] == prefill["tflop_per_s"] / 4


def test_a_wrong_result_is_reported(monkeypatch):
    reference = part.dense_experts
    monkeypatch.setattr(part, "dense_experts", lambda sample: 1.1 * reference(sample))
    [result] = itertools.islice(part.check_experts({}), 1)
    assert "values differ" in result["error"]
