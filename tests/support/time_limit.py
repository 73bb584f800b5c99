"""A pytest plugin that ends the run when a `gpu_smoke` test hangs.

A kernel that never ends blocks Python inside native code, where no signal handler or exception can reach it.
faulthandler's watchdog is a native thread: it prints every thread's stack, and exits.
"""

import faulthandler
import os
import shutil
import sys

import pytest

_TERMINAL = pytest.StashKey[int]()
_SECONDS_ON_A_GPU = 180
_SECONDS_INTERPRETED = 900


def pytest_addoption(parser):
    # JAX can't be asked whether it has a GPU, since starting it is among the things that may hang.
    default = _SECONDS_ON_A_GPU if shutil.which("nvidia-smi") else _SECONDS_INTERPRETED
    description = "how long a gpu_smoke test, its setup or its teardown may take (%(default)s)"
    parser.addoption("--smoke-seconds", type=float, default=default, help=description)


def pytest_configure(config):
    terminal = os.dup(sys.__stderr__.fileno())  # during a test, pytest captures standard error
    config.stash[_TERMINAL] = terminal
    config.add_cleanup(lambda: os.close(terminal))


@pytest.hookimpl(wrapper=True)
def _within_the_limit(item):
    if not item.get_closest_marker("gpu_smoke"):
        return (yield)
    seconds = item.config.getoption("smoke_seconds")
    faulthandler.dump_traceback_later(seconds, exit=True, file=item.config.stash[_TERMINAL])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


# Phase by phase, because pytest cancels the watchdog whenever one fails.
pytest_runtest_setup = _within_the_limit
pytest_runtest_call = _within_the_limit
pytest_runtest_teardown = _within_the_limit


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Tells of a failure at once, since a later hang would take the summary with it."""
    report = yield
    if report.failed and call.excinfo and item.get_closest_marker("gpu_smoke"):
        os.write(item.config.stash[_TERMINAL], f"\n{item.nodeid} failed: {call.excinfo.exconly()}\n".encode())
    return report
