import json
import math
import sys
import types

import pytest

from jax_runner.cli import main
from jax_runner.diagnostics.check import run
from jax_runner.diagnostics.check.figures import with_comparisons
from jax_runner.diagnostics.check.jobs import CheckJob
from jax_runner.diagnostics.check.parts import ALL_PARTS, PARTS, attention, card, comparisons, jobs_of, measuring
from jax_runner.diagnostics.check.worker import run_tasks
from tests.attention.paged.compiling import takes
from tests.diagnostics.check.checking import H100


@pytest.mark.oldest
@pytest.mark.slow
def test_on_a_cpu_it_runs_every_part_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    assert main(["check", "--output", str(tmp_path / "check.json")]) == 0
    report = json.loads((tmp_path / "check.json").read_text())
    assert report["ok"] and report["platform"] == "cpu" and "tiny sizes" in report["label"]
    results = {result["name"]: result for part in report["parts"].values() for result in part["results"]}
    assert list(report["parts"]) == list(PARTS)
    assert {f"{backend}, shared pages" for backend in {"portable", "xla", *report["backends"]}} <= results.keys()
    decode = results["portable, decode of 2 x 64"]
    assert decode["gb_per_s"] == pytest.approx(2 * 64 * 128 * 2 * 2 / decode["ms"] / 1e6)
    assert decode["share_of_copy"] == pytest.approx(decode["gb_per_s"] / results["copy"]["copy_gb_per_s"])
    fp8_decode = results["portable, decode of 2 x 64, FP8 cache"]
    assert fp8_decode["gb_per_s"] == pytest.approx(2 * 64 * 128 * 2 / fp8_decode["ms"] / 1e6)
    assert fp8_decode["speedup"] == pytest.approx(decode["ms"] / fp8_decode["ms"])
    assert "xla, head size 96, FP8" in results
    assert results["tiny"]["step_ms_at_batch_1"] > 0
    assert "logprob_gap" in results["unrolled"].keys() & results["tiny, against plain XLA"].keys()
    assert len(report["parts"]["tiles"]["results"]) == 4
    assert results["portable, prefill of 1 x 16 beside decode of 2 x 40"]["num_padded_reqs"] == 4
    assert results["tiny, a prompt of 14 beside 2 decodes"]["num_decode_rows"] == 2
    assert results["filtered with penalties, 2 rows"]["ms"] > 0
    assert results["tiny, decode at batch 1"]["graph_updates_per_step"] is None
    assert results["tiny, sleep and wake"]["freed_gib"] > 0 and results["tiny, warm start"]["ms"] > 0
    assert results["tiny in memory, with 2 layers"]["logprob_gain"] > 0
    assert results["collectives"]["skipped"] == "it needs 2 devices, and JAX has 1"


def identify_with_a_broken_driver():
    from jax_runner.runner.device import driver

    library = types.SimpleNamespace(cuInit=lambda flags: 803, cuGetErrorName=lambda code, name: None)
    driver._load = lambda: library
    return card.identify()


def test_a_driver_that_does_not_start_fails_it_with_the_cause(monkeypatch, capsys):
    broken = f"{__name__}:identify_with_a_broken_driver"
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(run, "CheckJob", lambda part, function, **needs: CheckJob(part, broken, **needs))
    assert main(["check"]) == 1
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert not report["ok"] and "cuInit gave 803" in report["error"]
    assert printed.err.splitlines()[-1] == f"jax-runner: error: {report['error']}"


@pytest.fixture
def with_jobs(monkeypatch):
    """Has `check` run these of the sample jobs, each as a part, on a pretended H100."""

    def use(machine=H100, **by_part):
        jobs = [
            CheckJob(part, f"tests.diagnostics.check.sample_jobs:{function}", arguments, is_required=True)
            for part, (function, *arguments) in by_part.items()
        ]
        monkeypatch.setattr(run, "_identify", lambda *_: machine)
        monkeypatch.setattr(run, "jobs_of", lambda *_: jobs)

    return use


def test_kernels_that_cannot_be_imported_fail_it_with_the_traceback(with_jobs, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jax_runner.models.matmul.mosaic.portable", None)
    [machine] = run_tasks(card.identify())
    with_jobs(machine, card=["tells_variable", "HOME"])
    assert main(["check"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["ok"] and report["parts"]["card"]["ok"]
    assert "the portable kernels of models.matmul can't be imported: Traceback" in report["error"]


def test_each_result_is_written_as_it_comes(with_jobs, tmp_path):
    output = tmp_path / "check.json"
    with_jobs(card=["reads", str(output)])
    assert main(["check", "--output", str(output)]) == 0
    report = json.loads(output.read_text())
    earlier = json.loads(report["parts"]["card"]["results"][1]["seen"])
    assert earlier["parts"]["card"]["results"] == [{"name": "first"}]
    assert [(one["ok"], one["is_finished"]) for one in (earlier, report)] == [(False, False), (True, True)]


def test_a_crash_fails_its_part_alone(with_jobs, capsys):
    with_jobs(pool=["aborts"], card=["tells_variable", "XLA_PYTHON_CLIENT_PREALLOCATE"])
    assert main(["check"]) == 1
    printed = capsys.readouterr()
    parts = json.loads(printed.out)["parts"]
    assert (parts["pool"]["ok"], parts["card"]["ok"]) == (False, True)
    assert printed.err.splitlines()[-1] == "jax-runner: error: these parts failed: pool"


def test_seconds_is_the_whole_limit(with_jobs, capsys):
    with_jobs(pool=["hangs", False])
    assert main(["check", "--seconds", "3"]) == 1
    assert "stopped at its limit" in json.loads(capsys.readouterr().out)["parts"]["pool"]["results"][-1]["error"]


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_a_limit_that_is_no_time_is_refused(seconds, capsys):
    with pytest.raises(SystemExit):
        main(["check", f"--seconds={seconds}"])
    assert "--seconds" in capsys.readouterr().err


def test_the_suite_is_shared_among_processes_with_no_case_left_out(monkeypatch):
    monkeypatch.setattr(measuring, "compute_capability", lambda device: "9.0")
    names = [task.name for job in jobs_of(["backends"], H100) for task in attention.compare(*job.arguments)]
    expected = [f"{one}, {name}" for one in H100["backends"] for name in attention.CASES if takes(one, name)]
    assert sorted(names) == sorted(expected)


def test_every_part_has_a_job_collectives_come_last_and_only_one_job_logs_graphs():
    jobs = jobs_of(ALL_PARTS, H100 | {"num_devices": 2})
    assert {job.part for job in jobs} == set(ALL_PARTS)
    assert jobs[-1].part == "collectives" and jobs[-1].is_exclusive
    assert [job.part for job in jobs if "TF_CPP_VMODULE" in job.variables] == ["graphs"]


def test_a_wrong_result_is_reported(monkeypatch):
    right = comparisons.dense_attention
    monkeypatch.setattr(
        comparisons, "dense_attention", lambda sample: right(sample)._replace(lse=right(sample).lse + 1)
    )
    assert next(run_tasks(attention.compare("xla")))["error"].startswith("lse[")


DECODE = {"name": "hopper", "case": "attention, decode of 32 x 4096", "ms": 2.0, "gb_per_s": 1475.0, "sample": [3, 4]}


def test_a_figure_is_held_against_the_card_and_on_an_h100_against_its_target():
    found = with_comparisons(DECODE, [{"name": "copy", "copy_gb_per_s": 5900}], H100["device"])
    assert (found["share_of_copy"], found["target_gb_per_s"], found["share_of_target"]) == (0.25, 2950, 0.5)
    elsewhere = with_comparisons(DECODE, [], "NVIDIA A100")
    assert elsewhere["share_of_copy"] is None and not elsewhere.keys() & {"share_of_target", "sample"}
    step = {"name": "step", "case": "Llama-3.1-8B, decode of 32 x 1024", "ms": 14.0}
    assert with_comparisons(step, [], H100["device"])["share_of_target"] == 0.5


@pytest.mark.parametrize(("sample", "speed"), [([3, 4.1], 1.5), ([4, 3], None), ([3, math.nan], None)])
def test_a_peer_gets_a_ratio_to_our_first_backend_only_if_its_outputs_are_like_ours(sample, speed):
    peer = {"name": "theirs", "peer": "FlashInfer", "case": DECODE["case"], "ms": 3.0, "sample": sample}
    found = with_comparisons(peer, [peer, DECODE, DECODE | {"name": "portable", "ms": 9.0}], H100["device"])
    assert (found["against"], found.get("our_speed"), "error" in found) == ("hopper", speed, speed is None)


def test_an_output_that_cannot_be_written_is_refused_at_once(tmp_path, capsys):
    assert main(["check", "--output", str(tmp_path / "no" / "folder.json")]) == 1
    assert "can't be written" in capsys.readouterr().err
