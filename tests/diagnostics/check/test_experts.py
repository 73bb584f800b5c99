"""The experts' part of `jax-runner check`, at a CPU's tiny sizes."""

import pytest

from jax_runner.diagnostics.check.parts import experts
from jax_runner.diagnostics.check.worker import run_tasks
from jax_runner.models.matmul import reference
from tests.diagnostics.check.checking import results_of


@pytest.fixture(autouse=True)
def on_a_cpu(device):
    if device.platform != "cpu":
        pytest.skip("a GPU would run it at full size")


def test_it_compares_and_times_against_the_card():
    results = results_of(experts.compare("portable"), experts.compare_in_a_large_stack(), experts.time_experts())
    assert len(results) == 5
    decode, prefill = results["portable, decode of 1"], results["portable, prefill of 32"]
    # Two chosen experts of three 64 x 64 matrices, whatever the padding.
    assert decode["gb_per_s"] * decode["ms"] * 1e6 == pytest.approx(2 * 3 * 64 * 64 * 2)
    assert prefill["tflop_per_s"] * prefill["ms"] * 1e9 == pytest.approx(32 * 2 * 3 * 64 * 64 * 2)
    assert decode["share_of_copy"] == decode["gb_per_s"] / 2
    assert prefill["share_of_matmul"] == prefill["tflop_per_s"] / 4


def test_a_wrong_result_is_reported(monkeypatch):
    right = reference.dense_experts
    monkeypatch.setattr(reference, "dense_experts", lambda sample: 1.1 * right(sample))
    [result] = run_tasks(experts.compare("portable"))
    assert "values differ" in result["error"]
