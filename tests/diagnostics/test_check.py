import json
import os

import pytest

from jax_runner.cli import main
from jax_runner.diagnostics import check, check_kernels
from jax_runner.diagnostics.isolated import Failure, isolated


@pytest.mark.oldest
@pytest.mark.slow
def test_on_a_cpu_it_runs_every_part_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert main(["check", "--output", str(tmp_path / "check.json")]) == 0
    report = json.loads((tmp_path / "check.json").read_text())
    assert report["ok"] and report["platform"] == "cpu" and "tiny sizes" in report["label"]
    results = {result["name"]: result for part in report["parts"].values() for result in part["results"]}
    assert list(report["parts"]) == list(check.PARTS)
    assert {f"{backend}, shared pages" for backend in {"triton", "xla", *report["backends"]}} <= results.keys()
    decode = results["triton, decode of 2 x 64"]
    assert decode["gb_per_s"] == pytest.approx(2 * 64 * 128 * 2 * 2 / decode["ms"] / 1e6)
    assert decode["share_of_copy"] == pytest.approx(decode["gb_per_s"] / results["copy"]["copy_gb_per_s"])
    assert results["tiny"]["step_ms_at_batch_1"] > 0
    assert "logprob_gap" in results["unrolled"].keys() & results["tiny, against plain XLA"].keys()
    assert len(report["parts"]["tiles"]["results"]) == 4


def aborts(_):
    yield {"name": "before"}
    os.abort()


def test_a_crash_in_one_part_does_not_stop_the_others(monkeypatch, capsys):
    def crashing_in_pool(function, *arguments, **options):
        return isolated(f"{__name__}:aborts" if "large_pool" in function else function, *arguments, **options)

    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(check, "isolated", crashing_in_pool)
    assert main(["check", "--parts", "pool,card"]) == 1
    printed = capsys.readouterr()
    parts = json.loads(printed.out)["parts"]
    before, crash = parts["pool"]["results"]
    assert before == {"name": "before"} and "status -6" in crash["error"]
    assert (parts["pool"]["ok"], parts["card"]["ok"]) == (False, True)
    assert printed.err.splitlines()[-1] == "jax-runner: error: these parts failed: pool"


def test_a_hang_is_stopped_and_keeps_its_results(tmp_path, monkeypatch):
    (tmp_path / "hanging.py").write_text("import time\ndef hang():\n    yield 1\n    time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    results = isolated("hanging:hang", variables={}, seconds=5)
    assert next(results) == 1
    with pytest.raises(Failure, match="stopped after 5 s"):
        next(results)


def test_a_wrong_result_is_reported(monkeypatch):
    right = check_kernels.dense_attention
    monkeypatch.setattr(
        check_kernels, "dense_attention", lambda sample: right(sample)._replace(lse=right(sample).lse + 1)
    )
    assert next(check_kernels.compare("xla"))["error"].startswith("lse[")


def test_an_output_that_cannot_be_written_is_refused_at_once(tmp_path, capsys):
    assert main(["check", "--output", str(tmp_path / "no" / "folder.json")]) == 1
    assert "can't be written" in capsys.readouterr().err
