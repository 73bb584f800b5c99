"""Runs jobs side by side while they compile and compare, and then gives each the idle card in turn."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from .jobs import CheckJob, JobProcess
from .worker import Result

_POLL_SECONDS = 0.05
_SECONDS_FOR_STACKS = 2
# Whatever later jobs need, those that run side by side get these seconds, or this fraction of the time if that is less.
_SIDE_BY_SIDE_SECONDS = 270
_SIDE_BY_SIDE_FRACTION = 0.75


class JobCapacity(NamedTuple):
    cores: int  # the most jobs that work at once
    processes: int  # the most jobs that work or wait
    gib: float  # of the card, for all those jobs together


class JobScheduler:
    """Runs jobs by a deadline. Each may use all the time that later ones don't need, so a hang leaves them theirs."""

    def __init__(
        self, capacity: JobCapacity, deadline: float, scratch: Path, report: Callable[[CheckJob, Result], None]
    ) -> None:
        """`deadline` is a time of `time.monotonic`, and may be infinite."""
        self._capacity = capacity
        self._deadline = deadline - _SECONDS_FOR_STACKS
        self._scratch = scratch
        self._report = report
        self._pending: list[CheckJob] = []
        self._processes: list[JobProcess] = []

    def run(self, jobs: Sequence[CheckJob]) -> None:
        """Starts the jobs and gives them their turns in order, except that exclusive ones come last."""
        self._pending = sorted(jobs, key=lambda job: job.is_exclusive)
        try:
            while self._pending and not self._pending[0].is_exclusive:
                self._run_side_by_side()
                while self._processes:
                    self._give_turn(self._processes[0])
            while self._pending:
                self._run_exclusively(self._pending.pop(0))
        finally:
            for process in self._processes:
                process.kill()

    def _run_side_by_side(self) -> None:
        """Starts jobs until every process waits for its turn and the next job does not fit beside them."""
        least = min(_SIDE_BY_SIDE_SECONDS, _SIDE_BY_SIDE_FRACTION * self._seconds_left())
        seconds = self._allowance(least, self._unfinished_jobs())
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            while self._pending and self._fits(self._pending[0]):
                self._start(self._pending.pop(0), end - time.monotonic())
            if not self._working():
                return
            self._poll()
        self._stop(self._working(), seconds)
        for job in [job for job in self._pending if not job.is_exclusive]:
            self._pending.remove(job)
            self._leave_out(job, "the time was up before it could start")

    def _give_turn(self, process: JobProcess) -> None:
        seconds = self._allowance(process.job.turn_seconds, self._unfinished_jobs(but=process))
        process.start_turn(seconds)
        self._await(process, seconds)

    def _run_exclusively(self, job: CheckJob) -> None:
        if (left := self._seconds_left()) < job.turn_seconds:
            self._leave_out(job, f"it needs about {job.turn_seconds:.0f} s, and {left:.0f} s are left")
            return
        seconds = self._allowance(job.turn_seconds, self._pending)
        process = self._start(job, seconds)
        process.start_turn(seconds)
        self._await(process, seconds)

    def _start(self, job: CheckJob, seconds: float) -> JobProcess:
        self._processes.append(JobProcess(job, self._scratch, seconds, self._seconds_left()))
        return self._processes[-1]

    def _await(self, process: JobProcess, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not process.has_ended:
            if time.monotonic() < end:
                self._poll()
            else:
                self._stop([process], seconds)

    def _fits(self, job: CheckJob) -> bool:
        if job.is_exclusive or len(self._working()) >= self._capacity.cores:
            return False
        gib = job.gib + sum(process.job.gib for process in self._processes)
        return not self._processes or (gib <= self._capacity.gib and len(self._processes) < self._capacity.processes)

    def _allowance(self, least: float, later: Iterable[CheckJob]) -> float:
        left = self._seconds_left()
        return max(left - sum(job.turn_seconds for job in later), min(least, left))

    def _seconds_left(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def _unfinished_jobs(self, but: JobProcess | None = None) -> list[CheckJob]:
        return [process.job for process in self._processes if process is not but] + self._pending

    def _working(self) -> list[JobProcess]:
        return [process for process in self._processes if not process.is_waiting]

    def _poll(self) -> None:
        time.sleep(_POLL_SECONDS)
        for process in list(self._processes):
            self._take(process, process.poll())

    def _stop(self, processes: Sequence[JobProcess], seconds: float) -> None:
        for process in processes:
            process.ask_to_stop()
        end = time.monotonic() + _SECONDS_FOR_STACKS
        reason = f"it was stopped at its limit of {seconds:.0f} s"
        for process in processes:
            self._take(process, process.stop(reason, max(0, end - time.monotonic())))

    def _take(self, process: JobProcess, results: Iterable[Result]) -> None:
        if process.has_ended:
            self._processes.remove(process)
        for result in results:
            self._report(process.job, result)

    def _leave_out(self, job: CheckJob, reason: str) -> None:
        advice = f"{reason}; a larger --seconds, or fewer --parts, gives it more"
        self._report(job, {"name": job.label, "error" if job.is_required else "skipped": advice})
