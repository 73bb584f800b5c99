"""Runs the jobs of `jax-runner check` or of a benchmark within a time limit, and keeps a report of their results."""

import itertools
import math
import os
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from ...utils.cores import usable_cores
from .figures import with_comparisons
from .jobs import CheckJob
from .parts import jobs_of
from .schedule import JobCapacity, JobScheduler
from .worker import Result

type Report = dict[str, Any]
type Progress = Callable[[str, Result, Report], None]  # takes a part, its new result, and the report so far

GPU_SECONDS = 470  # the default limit; a CPU has none
_START_SECONDS = 90
_MEMORY_FRACTION = 0.85  # of the card, for jobs that run side by side; the rest is for the job whose turn it is
_HOST_GIB_A_PROCESS = 3
_ON_CPU = "Run on a CPU at tiny sizes, with Pallas kernels interpreted. The figures say nothing about a GPU."


def run_check(parts: Collection[str], progress: Progress, seconds: float | None = None) -> Report:
    return run_jobs(lambda machine: jobs_of(parts, machine), parts, progress, seconds)


def run_jobs(
    choose_jobs: Callable[[Result], Sequence[CheckJob]],
    parts: Collection[str],
    progress: Progress,
    seconds: float | None,
) -> Report:
    """Runs the jobs chosen for this machine, and returns a report in the order of `parts`.

    If JAX can't use the GPU, the report has that "error" and no parts.
    """
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="jax-runner-check-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        machine = _identify(scratch, start + min(_START_SECONDS, seconds or math.inf))
        if "platform" not in machine:
            return {"label": "Nothing was run.", "ok": False, **machine, "parts": {}}
        jobs = [_with_variables(job, scratch) for job in choose_jobs(machine)]
        # Results are kept by job, so that their order doesn't depend on which process is quicker.
        results: list[list[Result]] = [[] for _ in jobs]

        def compared(own: Sequence[Result]) -> list[Result]:
            others = list(itertools.chain(*results))
            return [with_comparisons(result, others, machine["device"]) for result in own]

        def report(is_finished: bool) -> Report:
            by_part: dict[str, list[Result]] = {part: [] for part in parts if any(job.part == part for job in jobs)}
            for job, own in zip(jobs, results, strict=True):
                by_part[job.part] += compared(own)
            return _report(machine, by_part, time.monotonic() - start, is_finished)

        def record(job: CheckJob, result: Result) -> None:
            results[jobs.index(job)].append(result)
            progress(job.part, compared([result])[0], report(is_finished=False))

        limit = seconds or (GPU_SECONDS if machine["platform"] == "gpu" else math.inf)
        JobScheduler(_capacity(machine), start + limit, scratch, record).run(jobs)
        return report(is_finished=True)


def _identify(scratch: Path, deadline: float) -> Result:
    found: Result = {}
    job = _with_variables(CheckJob("", f"{__package__}.parts.card:identify", is_required=True), scratch)
    JobScheduler(JobCapacity(1, 1, math.inf), deadline, scratch, lambda _, result: found.update(result)).run([job])
    return {name: value for name, value in found.items() if name != "name"}


def _capacity(machine: Result) -> JobCapacity:
    gib = math.inf if machine["free_gib"] is None else _MEMORY_FRACTION * machine["free_gib"]
    return JobCapacity(usable_cores(), int(machine["host_gib"] // _HOST_GIB_A_PROCESS), gib)


def _with_variables(job: CheckJob, scratch: Path) -> CheckJob:
    """Sets a job's environment. Concurrent jobs share one compilation cache, and a part's exclusive jobs a new one."""
    if job.is_exclusive:
        variables = {"JAX_COMPILATION_CACHE_DIR": str(scratch / job.part)}
    else:
        cache = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(scratch / "compiled")
        variables = {"JAX_COMPILATION_CACHE_DIR": cache, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"  # most kernels compile faster than the default
    return job._replace(variables=variables | dict(job.variables))


def _report(machine: Result, by_part: dict[str, list[Result]], seconds: float, is_finished: bool) -> Report:
    parts = {
        part: {"ok": not any(result.get("error") for result in results), "results": results}
        for part, results in by_part.items()
    }
    return {
        "label": f"Run on {machine['device']}." if machine["platform"] == "gpu" else _ON_CPU,
        "ok": is_finished and "error" not in machine and all(part["ok"] for part in parts.values()),
        "is_finished": is_finished,
        **machine,
        "seconds": seconds,
        "parts": parts,
    }
