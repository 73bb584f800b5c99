import json
import os
import types

import pytest

from jax_runner.cli import main
from jax_runner.diagnostics import check, check_kernels
from jax_runner.isolation import Failure, isolated


@pytest.mark.oldest
@pytest.mark.slow
def test_on_a_cpu_it_runs_every_part_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    assert main(["check", "--output", str(tmp_path / "check.json")]) == 0
    report = json.loads((tmp_path / "check.json").read_text())
    assert report["ok"] and report["platform"] == "cpu" and "tiny sizes" in report["label"]
    results = {result["name"]: result for part in report["parts"].values() for result in part["results"]}
    assert list(report["parts"]) == list(check.PARTS)
    assert {f"{backend}, shared pages" for backend in {"triton", "xla", *report["backends"]}} <= results.keys()
    decode = results["triton, decode of 2 x 64"]
    assert decode["gb_per_s"] == pytest.approx(2 * 64 * 128 * 2 * 2 / decode["ms"] / 1e6)
    assert decode["share_of_copy"] == pytest.approx(decode["gb_per_s"] / results["copy"]["copy_gb_per_s"])
    fp8_decode = results["triton, decode of 2 x 64, FP8 cache"]
    assert fp8_decode["gb_per_s"] == pytest.approx(2 * 64 * 128 * 2 / fp8_decode["ms"] / 1e6)
    assert fp8_decode["speedup_over_bf16"] == pytest.approx(decode["ms"] / fp8_decode["ms"])
    assert "xla, head size 96, FP8" in results
    assert results["tiny"]["step_ms_at_batch_1"] > 0
    assert "logprob_gap" in results["unrolled"].keys() & results["tiny, against plain XLA"].keys()
    assert len(report["parts"]["tiles"]["results"]) == 4
    assert results["triton, prefill of 1 x 16 beside decode of 2 x 40"]["num_padded_reqs"] == 4
    assert results["tiny, a prompt of 14 beside 2 decodes"]["num_decode_rows"] == 2
    assert results["filtered with penalties, 2 rows"]["ms"] > 0
    assert results["tiny, decode at batch 1"]["graph_updates_per_step"] is None
    assert results["collectives"]["skipped"] == "it needs 2 devices, and JAX has 1"


def identify_with_a_broken_driver():
    from jax_runner.diagnostics.check_card import identify
    from jax_runner.runner.device import driver

    library = types.SimpleNamespace(cuInit=lambda flags: 803, cuGetErrorName=lambda code, name: None)
    driver._load = lambda: library
    return identify()


def test_a_driver_that_does_not_start_fails_it_with_the_cause(monkeypatch, capsys):
    def with_a_broken_driver(function, **options):
        assert function.endswith(":identify")
        return isolated(f"{__name__}:identify_with_a_broken_driver", **options)

    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(check, "isolated", with_a_broken_driver)
    assert main(["check"]) == 1
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert not report["ok"] and "cuInit gave 803" in report["error"]
    assert printed.err.splitlines()[-1] == f"jax-runner: error: {report['error']}"


class PretendedGpus:
    """Stands in for the parts' processes and for the clock. Each part has 20 results, of so many seconds each."""

    def __init__(self, monkeypatch, num_devices, seconds_per_result):
        self.now = 0
        self.variables = {}  # by function, in the order of their starts
        self.arguments = []  # of each process
        self._machine = {"platform": "gpu", "device": "pretended", "backends": ["xla"], "num_devices": num_devices}
        self._seconds_per_result = seconds_per_result
        monkeypatch.setattr(os, "cpu_count", lambda: 1)  # the clock serves one process at a time
        monkeypatch.setattr(check, "isolated", self._isolated)
        monkeypatch.setattr(check, "time", types.SimpleNamespace(monotonic=lambda: self.now))

    def _isolated(self, function, *arguments, variables, seconds):
        name = function.partition(":")[2]
        self.variables[name] = variables
        self.arguments.append(arguments)
        if name == "identify":
            yield self._machine
            return
        deadline = self.now + seconds
        for index in range(20):
            self.now = min(deadline, self.now + self._seconds_per_result(name))
            if self.now == deadline:
                raise Failure("it was stopped")
            yield {"name": str(index)}


def run_quietly():
    return check.run_check(check.PARTS, lambda part, result: None)


def test_it_ends_in_8_minutes_though_every_part_hangs(monkeypatch):
    gpus = PretendedGpus(monkeypatch, 8, lambda name: 1000)
    report = run_quietly()
    assert gpus.now < 480
    assert {name: part["ok"] for name, part in report["parts"].items()} == dict.fromkeys(check.PARTS, False)


@pytest.mark.parametrize(("cores", "num_processes"), [(1, 1), (16, 4)])
def test_the_suite_is_shared_among_processes_with_no_case_left_out(monkeypatch, cores, num_processes):
    gpus = PretendedGpus(monkeypatch, 1, lambda name: 0)
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    check.run_check(["backends"], lambda part, result: None)
    shards = gpus.arguments[1:]
    monkeypatch.setattr(check_kernels, "capability", lambda: "9.0")
    monkeypatch.setattr(check_kernels, "_compare", lambda *arguments: {})
    names = [result["name"] for shard in shards for result in check_kernels.compare(*shard)]
    assert len(shards) == num_processes
    assert sorted(names) == sorted(f"xla, {name}" for name in check_kernels.CASES)


def test_the_engine_is_told_its_time(monkeypatch):
    gpus = PretendedGpus(monkeypatch, 1, lambda name: 0)
    check.run_check(["engine"], lambda part, result: None)
    assert gpus.arguments[-1] == ({}, 470)


def test_collectives_come_last_and_hang_alone(monkeypatch):
    gpus = PretendedGpus(monkeypatch, 2, lambda name: 1000 if name == "try_collectives" else 0)
    report = run_quietly()
    assert list(gpus.variables)[-1] == "try_collectives"
    assert [name for name, part in report["parts"].items() if not part["ok"]] == ["collectives"]


def test_one_card_skips_collectives_and_only_one_part_logs_graphs(monkeypatch):
    gpus = PretendedGpus(monkeypatch, 1, lambda name: 0)
    report = run_quietly()
    assert report["ok"] and "try_collectives" not in gpus.variables
    assert "needs 2 devices" in report["parts"]["collectives"]["results"][0]["skipped"]
    assert [name for name, found in gpus.variables.items() if "TF_CPP_VMODULE" in found] == ["count_graph_updates"]


@pytest.mark.parametrize(
    ("function", "part", "ok"), [("time_samplers", "samplers", True), ("compare", "backends", False)]
)
def test_a_slow_machine_may_skip_timings_but_no_comparison(monkeypatch, function, part, ok):
    PretendedGpus(monkeypatch, 1, lambda name: 10 if name == function else 0)
    report = run_quietly()
    *done, rest = report["parts"][part]["results"]
    assert 0 < len(done) < 20
    assert (report["ok"], "skipped" in rest) == (ok, ok)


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
