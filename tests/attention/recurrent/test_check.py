"""The part "recurrent" of `jax-runner check`."""

import pytest

from jax_runner.attention.recurrent import samples
from jax_runner.diagnostics.check.parts.recurrent import compare, time_scans
from jax_runner.diagnostics.check.worker import run_tasks
from tests.diagnostics.check.checking import results_of


def test_it_compares_every_backend_and_times_decode():
    results = results_of(compare(), time_scans()).values()
    assert {"portable", "xla"} <= {result["name"].split(", ")[1] for result in results if "element" in result["name"]}
    decodes = [result for result in results if "decode" in result["name"]]
    assert decodes
    assert all(result["share_of_copy"] == pytest.approx(result["gb_per_s"] / 2) for result in decodes)


def test_it_reports_a_wrong_result(monkeypatch):
    def faulty_scan(*arguments, run_scan=samples.run_scan):
        outputs, pool = run_scan(*arguments)
        return 1.05 * outputs, pool

    monkeypatch.setattr(samples, "run_scan", faulty_scan)
    assert "outputs are off" in next(run_tasks(compare()))["error"]
