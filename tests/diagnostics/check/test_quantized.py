"""The quantized parts of `jax-runner check`, at a CPU's tiny sizes."""

import pytest

from jax_runner.diagnostics.check.parts import quantized
from jax_runner.diagnostics.check.worker import run_tasks
from jax_runner.diagnostics.shapes import QUANTIZATIONS
from jax_runner.models.matmul.samples import LinearSample
from tests.diagnostics.check.checking import results_of


@pytest.fixture(autouse=True)
def on_a_cpu(device):
    if device.platform != "cpu":
        pytest.skip("a GPU would run it at full size")


def test_it_compares_and_times_a_form_against_bfloat16(monkeypatch):
    monkeypatch.setattr(quantized, "FORMS", [quantized.INT4])
    results = results_of(quantized.compare_in_a_large_stack(), quantized.time_forms(8))
    assert len(results) == 6
    plain, int4 = results["bfloat16, 8 tokens"], results["portable, int4 in groups of 128, 8 tokens"]
    assert plain["gb_per_s"] * plain["ms"] * 1e6 == pytest.approx(128 * 128 * 2)
    assert int4["gb_per_s"] * int4["ms"] * 1e6 == pytest.approx(128 * 128 // 2 + 128 * 2)
    assert (int4["speedup"], int4["share_of_copy"]) == (plain["ms"] / int4["ms"], int4["gb_per_s"] / 2)


def test_a_wrong_result_is_reported(monkeypatch):
    run = LinearSample.run
    monkeypatch.setattr(LinearSample, "run", lambda *arguments, **options: 1.1 * run(*arguments, **options))
    assert "values differ" in next(run_tasks(quantized.compare("portable")))["error"]


@pytest.mark.slow
def test_whole_steps_are_timed_against_bfloat16():
    plain, *others = results_of(*(quantized.time_step("tiny", form) for form in (None, *QUANTIZATIONS))).values()
    assert [result["name"] for result in others] == [f"tiny in {form}" for form in QUANTIZATIONS]
    assert all((result["speedup"], result["backend"]) == (plain["ms"] / result["ms"], "xla") for result in others)
