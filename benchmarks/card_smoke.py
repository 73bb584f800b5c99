"""Runs a shard of the smoke tests as a job of card.py, with a result for each test as it ends."""

import os
import queue
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jax_runner.diagnostics.check.worker import CheckTask, Result

_TESTS = Path(__file__).parent.parent / "tests" / "entrypoints" / "test_gpu_smoke.py"


class _Shard:
    """A pytest plugin that keeps one shard of the tests, and queues their outcomes."""

    def __init__(self, index: int, count: int) -> None:
        self.outcomes: queue.Queue[tuple[str, Result] | None] = queue.Queue()
        self._chosen = slice(index, None, count)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = items[self._chosen]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = report.nodeid.partition("::")[2]
        if report.failed:
            self.outcomes.put((name, {"error": report.longreprtext}))
        elif report.skipped:
            self.outcomes.put((name, {"skipped": report.longrepr[2].removeprefix("Skipped: ")}))
        elif report.when == "call":
            self.outcomes.put((name, {}))


def run_shard(index: int, count: int) -> Iterator[CheckTask]:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a machine's other plugins may need the main thread
    shard = _Shard(index, count)
    # Without capture, what a test prints before it hangs is in the job's standard error.
    arguments = [str(_TESTS), "-m", "gpu_smoke", "-v", "--capture=no", "-p", "no:cacheprovider"]
    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(pytest.main, arguments, plugins=[shard])
        status.add_done_callback(lambda _: shard.outcomes.put(None))
        for name, outcome in iter(shard.outcomes.get, None):
            yield CheckTask(name, outcome.copy)
    if status.result() not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {status.result()!r}")
