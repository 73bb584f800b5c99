"""benchmarks/card.py, on a CPU at tiny sizes."""

import argparse
import importlib
import importlib.util
import json
import os
import re
import sys

import pytest

from jax_runner.diagnostics.check.parts import ALL_PARTS, jobs_of
from tests.diagnostics.check.checking import H100, H100_CAPACITY
from tests.support.helpers import ROOT, run_python

# PyTorch is no dependency of the tests. With this variable, or beside them, its peers are rehearsed too.
TORCH_PYTHON = os.environ.get("TORCH_PYTHON") or (sys.executable if importlib.util.find_spec("torch") else None)


def run_stage(folder, stage, *arguments, path=None):
    """Runs it from another folder, without the checkout on its path, and returns the output and the results by name."""
    command = ROOT / "benchmarks" / "card.py", "--stage", stage, "--output", folder, *arguments
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": 1, "OMP_NUM_THREADS": 1, "PYTEST_XDIST_WORKER": None}
    printed = run_python(*command, cwd=folder, PYTHONPATH=path, **variables).stdout
    assert sorted(file.name for file in folder.iterdir()) == [f"stage-{stage}.json", f"stage-{stage}.txt"]
    assert (folder / f"stage-{stage}.txt").read_text() == printed
    report = json.loads((folder / f"stage-{stage}.json").read_text())
    assert report["ok"] and "tiny sizes" in printed
    return printed, {result["name"]: result for part in report["parts"].values() for result in part["results"]}


@pytest.fixture
def card(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("card")


@pytest.fixture
def stage_jobs(card, monkeypatch, tmp_path):
    """The jobs of a stage on an H100 that has every peer."""
    for module in ("torch", "flashinfer", "vllm"):
        (tmp_path / f"{module}.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def jobs(stage):
        pythons = {"torch_python": sys.executable, "vllm_python": sys.executable}
        return card.stage_jobs(argparse.Namespace(stage=stage, parts=card.STAGES[stage], **pythons), tmp_path, H100)

    return jobs


def test_it_times_a_part_and_says_why_a_peer_is_skipped(tmp_path):
    printed, results = run_stage(tmp_path, 2, "--parts", "card,flashinfer")
    assert results["copy"]["copy_gb_per_s"] > 0
    assert "skipped: flashinfer: flashinfer: it needs an NVIDIA GPU" in printed


def test_the_stages_hold_all_that_check_runs_but_the_small_models_steps(card, stage_jobs):
    staged = {stage: stage_jobs(stage) for stage in card.STAGES}
    assert {stage: {job.part for job in jobs} for stage, jobs in staged.items()} == {
        stage: set(parts) for stage, parts in card.STAGES.items()
    }
    left_out = [job.label for job in jobs_of(ALL_PARTS, H100) if not any(job in jobs for jobs in staged.values())]
    assert left_out == ["time_model('Llama-3.2-1B')"]
    assert all(job.is_required for job in staged[1])


def test_flashinfers_build_starts_first_and_all_compile_at_once_beside_it(stage_jobs):
    jobs = [job for job in stage_jobs(2) if not job.is_exclusive]
    assert jobs[0].function == "peers.attention:time_flashinfer"
    assert len(jobs) <= H100_CAPACITY.cores and sum(job.gib for job in jobs) <= H100_CAPACITY.gib


def test_a_missing_peer_is_skipped_with_its_name(stage_jobs, monkeypatch):
    if importlib.util.find_spec("vllm"):
        pytest.skip("needs an environment without vLLM")
    monkeypatch.delenv("PYTHONPATH")
    [job] = [job for job in stage_jobs(2) if job.part == "vllm"]
    assert (job.function, job.arguments[1]) == ("peers:skip", f"{sys.executable} lacks vllm")


def test_the_summary_has_targets_ratios_and_failures(card):
    results = [
        {"name": "ours", "ms": 2.0, "gb_per_s": 1475.0, "target_gb_per_s": 2950.0, "share_of_target": 0.5},
        {"name": "theirs", "peer": "SDPA", "ms": 3.0, "our_ms": 2.0, "our_speed": 1.5},
        {"name": "broken", "error": "two\nlines"},
    ]
    lines = card.summary({"label": "", "parts": {"kernels": {"results": results}}}).splitlines()
    for expected in ("ours gb_per_s 1475 2950 0.5", "theirs 3 2 1.5", "FAILED: kernels: broken: two lines"):
        assert expected.split() in [line.split() for line in lines]


def test_a_part_of_another_stage_is_refused(card, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sys, "argv", ["card.py", "--stage", "1", "--parts", "vllm", "--output", str(tmp_path)])
    with pytest.raises(SystemExit):
        card.main()
    assert "'vllm' is not a part of stage 1" in capsys.readouterr().err


@pytest.mark.oldest
@pytest.mark.slow
def test_the_first_stage_and_the_documented_command_run_every_smoke_test(tmp_path):
    def collected(marks):
        command = "-m", "pytest", "tests/entrypoints/test_gpu_smoke.py", "-m", marks, "--collect-only", "-q"
        return set(re.findall("::(.*)", run_python(*command).stdout))

    _, results = run_stage(tmp_path, 1, "--seconds", 3600)
    assert collected("gpu_smoke") == collected("") <= results.keys()
    assert results["test_an_engine_agrees_with_the_xla_backend[portable]"].keys() == {"name"}
    assert "logprob_gap" in results["tiny in memory, with 2 layers"].keys() & results["tiny, against plain XLA"].keys()


@pytest.mark.oldest
@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "ours", "peers"),
    [
        (2, "tiny, warm start", ["SDPA, attention, prefill of 1 x 32", "transformers, tiny, decode of 2 x 16"]),
        (3, "tiny in int4", ["grouped_mm, experts, decode of 1", "linear, bfloat16, 8 tokens"]),
    ],
)
def test_a_later_stage_times_ours_and_races_the_peers_that_are_there(tmp_path, stage, ours, peers):
    printed, results = run_stage(tmp_path, stage, "--seconds", 3600, "--torch-python", TORCH_PYTHON or sys.executable)
    assert results[ours]["ms"] > 0
    assert ("lacks torch" in printed) == (TORCH_PYTHON is None)
    for peer in peers if TORCH_PYTHON else []:
        assert results[peer]["our_speed"] == results[peer]["ms"] / results[results[peer]["against"]]["ms"]


@pytest.mark.oldest
@pytest.mark.slow
def test_vllms_jobs_run_on_our_own_stand_in_for_it(tmp_path):
    paths = os.pathsep.join(map(str, [ROOT / "jax_runner" / "compat" / "site", ROOT]))
    _, results = run_stage(tmp_path, 2, "--parts", "vllm", "--seconds", 3600, path=paths)
    assert [name for name in results if "start" in name] == ["vllm, tiny, cold start", "vllm, tiny, warm start"]
    assert results["vllm, tiny, prefill of 1 x 32"]["ms"] > 0
    assert results["vllm, tiny, warm start"]["version"].endswith("+jaxrunner")
