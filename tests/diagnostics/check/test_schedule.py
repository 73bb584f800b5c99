"""How `jax-runner check` runs its jobs: with real processes, and for a whole H100 with a pretended clock."""

import math
import signal
import time
import types
from pathlib import Path

import pytest

from jax_runner.diagnostics.check import schedule
from jax_runner.diagnostics.check.jobs import CheckJob
from jax_runner.diagnostics.check.parts import PARTS, jobs_of
from jax_runner.diagnostics.check.run import GPU_SECONDS
from jax_runner.diagnostics.check.schedule import JobCapacity, JobScheduler
from jax_runner.diagnostics.check.worker import CheckTask, run_tasks
from tests.diagnostics.check.checking import H100, H100_CAPACITY


def sample(function, *arguments, **needs):
    return CheckJob(function, f"tests.diagnostics.check.sample_jobs:{function}", arguments, **needs)


@pytest.fixture
def run(tmp_path):
    def run(jobs, capacity=H100_CAPACITY, seconds=60):
        results = []
        JobScheduler(capacity, time.monotonic() + seconds, tmp_path, lambda _, result: results.append(result)).run(jobs)
        return results

    return run


def alone(*names):
    return [f"{name} {event} timing" for name in names for event in ("starts", "ends")]


def test_jobs_compile_side_by_side_and_are_timed_one_at_a_time(run, tmp_path):
    log = tmp_path / "log"
    exclusive = sample("meets", str(log), "last", "", is_exclusive=True)
    results = run([exclusive, *(sample("meets", str(log), name, "abc") for name in "abc")])
    assert results == [{"name": name, "ms": 1} for name in (*"abc", "last")]
    assert log.read_text().splitlines()[3:] == [*alone(*"abc"), "last compiles", *alone("last")]


@pytest.mark.parametrize("capacity", [JobCapacity(16, 16, 30), JobCapacity(16, 1, math.inf)], ids=["card", "host"])
def test_a_job_that_does_not_fit_in_memory_starts_after_the_others_turns(run, tmp_path, capacity):
    log = tmp_path / "log"
    run([sample("meets", str(log), name, "", gib=gib) for name, gib in (("a", 40), ("b", 1))], capacity)
    assert log.read_text().splitlines() == ["a compiles", *alone("a"), "b compiles", *alone("b")]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("in_its_turn", [False, True])
def test_a_hang_is_stopped_and_keeps_its_results_its_stderr_and_every_stack(run, monkeypatch, in_its_turn):
    """The clock jumps past the limit once the hang has begun."""
    scratch = []

    def monotonic():
        has_begun = any("last words" in path.read_text() for folder in scratch for path in folder.glob("*/stderr"))
        return time.monotonic() + 100 * has_begun

    process = schedule.JobProcess
    monkeypatch.setattr(schedule, "JobProcess", lambda *given: scratch.append(given[1]) or process(*given))
    monkeypatch.setattr(schedule, "time", types.SimpleNamespace(monotonic=monotonic, sleep=time.sleep))
    monkeypatch.setattr(schedule, "_SECONDS_FOR_STACKS", 20)
    before, hang = run([sample("hangs", in_its_turn)])
    assert hang["name"] == "the hang" and "stopped at its limit" in hang["error"]
    for expected in ("last words", "in hangs_in_native_code", "in waits_in_another_thread"):
        assert expected in hang["stderr"]
    for _ in range(1000):
        time.sleep(0.01 * is_alive(before["compiler"]))
    assert not is_alive(before["compiler"])


@pytest.mark.slow
def test_a_hang_ends_by_itself_if_nothing_is_left_to_stop_it(tmp_path):
    process = schedule.JobProcess(sample("hangs", False, is_required=True), tmp_path, 0, run_seconds=0)
    results = []
    while not process.has_ended:
        time.sleep(0.1)
        results += process.poll()
    assert f"status -{signal.SIGALRM}" in results[-1]["error"]


def test_a_crash_keeps_its_results_and_its_stack_and_stops_no_other_job(run):
    before, crash, other = run([sample("aborts"), sample("tells_variable", "HOME")], JobCapacity(1, 1, 1))
    assert before == {"name": "before"} and other["name"] == "HOME"
    assert crash["name"] == "the crash" and "status -6" in crash["error"] and "in run_tasks" in crash["stderr"]


def test_an_error_is_kept_whole_and_the_next_task_runs(run):
    failure, after, outside = run([sample("raises")])
    assert failure["error"] == "RuntimeError: first line\n" + "middle line\n" * 200 + "last line"
    assert "in fail" in failure["traceback"] and failure["job"] == "raises()"
    assert after == {"name": "after"} and outside["error"] == "ValueError: outside any task"


def test_only_a_warning_of_a_fallback_is_a_failure(run):
    fallbacks = [
        "the mosaic attention backend failed on an H100; trying the next\nptxas said\nmore",
        "the mosaic recurrent backend, with its portable kernels, can't be imported with JAX 0.12.2",
        "the mosaic backend of the experts' product disagrees with XLA; trying the next",
        "cuDNN's attention failed; the model takes the blockwise one",
    ]
    silenced = {"PYTHONWARNINGS": "ignore"}
    results = run([sample("warns", text, variables=silenced) for text in fallbacks] + [sample("warns", "the backend")])
    assert sorted(result["error"] for result in results if "error" in result) == sorted(fallbacks)


def test_late_timings_are_skipped_by_name():
    timed = []
    tasks = [CheckTask(name, lambda name=name: lambda: timed.append(name) or {"ms": 1}) for name in "abc"]
    first, *others = run_tasks(tasks, is_late=lambda: bool(timed))
    assert first == {"name": "a", "ms": 1} and timed == ["a"]
    assert [(result["name"], "--seconds" in result["skipped"]) for result in others] == [("b", True), ("c", True)]


class Pretended:
    """Stands in for the processes and for the clock. `seconds` gives a job's time to compile and that of its turn."""

    def __init__(self, monkeypatch, seconds):
        self.now = 0
        self.most_gib = 0
        self.alive = []
        self.seconds = seconds
        monkeypatch.setattr(schedule, "time", self)
        monkeypatch.setattr(schedule, "JobProcess", lambda job, *_: PretendedProcess(self, job))

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += 10 * seconds
        self.most_gib = max(self.most_gib, sum(process.job.gib for process in self.alive))

    def run(self, jobs, seconds=GPU_SECONDS):
        results = []
        JobScheduler(H100_CAPACITY, seconds, None, lambda job, result: results.append((job, result))).run(jobs)
        assert sorted(job.label for job, _ in results) == sorted(job.label for job in jobs)
        return results


class PretendedProcess:
    def __init__(self, machine, job):
        self.machine, self.job = machine, job
        self.is_waiting = self.has_ended = self.has_turn = False
        self.end = machine.now + machine.seconds(job)[0]
        machine.alive.append(self)

    def start_turn(self, seconds):
        self.is_waiting, self.has_turn = False, True
        self.end = self.machine.now + self.machine.seconds(self.job)[1]

    def poll(self):
        self.is_waiting = self.machine.now >= self.end
        if self.is_waiting and (self.has_turn or not self.job.turn_seconds):
            return self.stop(None, 0)
        return []

    def ask_to_stop(self):
        pass

    def stop(self, reason, grace_seconds):
        self.has_ended = True
        self.machine.alive.remove(self)
        return [{"error": reason}]


def healthy(job):
    return 40, job.turn_seconds


def unfinished(results):
    return [job.label for job, result in results if result != {"error": None}]


def test_all_default_parts_fit_an_h100_if_their_estimates_hold(monkeypatch):
    machine = Pretended(monkeypatch, healthy)
    assert unfinished(machine.run(jobs_of(PARTS, H100))) == []
    assert machine.most_gib <= H100_CAPACITY.gib


@pytest.mark.parametrize("seconds", [30, GPU_SECONDS])
@pytest.mark.parametrize("needed", [(1000, 1000), (1, 1000)], ids=["compiling", "timing"])
def test_it_ends_within_its_limit_though_every_job_hangs(monkeypatch, seconds, needed):
    machine = Pretended(monkeypatch, lambda job: needed)
    results = machine.run(jobs_of(PARTS, H100 | {"num_devices": 8}), seconds)
    assert machine.now < seconds
    assert not [job for job, result in results if job.is_required and "skipped" in result]


def test_a_timing_that_hangs_leaves_the_later_ones_their_time(monkeypatch):
    machine = Pretended(monkeypatch, lambda job: (40, 1000 if job.part == "card" else job.turn_seconds - 0.5))
    assert unfinished(machine.run(jobs_of(PARTS, H100))) == ["measure()"]


def test_an_exclusive_job_is_not_started_with_less_time_than_it_needs(monkeypatch):
    results = {job.part: result for job, result in Pretended(monkeypatch, healthy).run(jobs_of(PARTS, H100), 60)}
    assert "needs about" in results["engine"]["skipped"] and "needs about" in results["training"]["error"]
