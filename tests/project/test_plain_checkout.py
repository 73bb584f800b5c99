"""The tests themselves, where there are few packages and no network."""

import re
import socket
import time

import pytest

from tests.support.helpers import run_python

# pytest, as if these weren't installed.
WITHOUT_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(["build", "jinja2", "jsonschema", "llguidance", "pytest_timeout", "xdist"]))
import pytest, tests.support.hub
tests.support.hub.PATIENCE_SECONDS = 0.5
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


def test_every_file_is_collected_and_what_cannot_run_is_skipped_with_a_reason(tmp_path):
    chosen = "thousands_of_choices or chat_writes_one_bos or installed_beside or smollm2_in_float32 or test_endings"
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:  # it takes connections, and never answers
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            "HF_HOME": tmp_path,
            "HF_HUB_CACHE": tmp_path,
            "HF_HUB_OFFLINE": None,
            "HF_TOKEN": None,
            "CI": None,
            "PYTEST_XDIST_WORKER": None,
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        arguments = "-k", chosen, "--basetemp", tmp_path / "run"
        printed = run_python("-c", WITHOUT_PACKAGES, *arguments, timeout=240, **variables).stdout
    for reason in ("needs llguidance", "needs jinja2", "needs build", "needs the Hub"):
        assert re.search(f"^SKIPPED .*{reason}", printed, re.MULTILINE), printed
    assert re.search(r"\d+ passed", printed)


def run_alone(folder, plugin, source, *arguments, **variables):
    """Runs a file of tests with one of this suite's plugins."""
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = gpu_smoke")
    (folder / "test_it.py").write_text(source)
    command = "-m", "pytest", "-p", plugin, *arguments
    return run_python(*command, cwd=folder, check=False, timeout=60, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **variables)


IMPORTING = """
import sys
sys.modules["llguidance"] = None
def test_optional(): import llguidance
def test_misspelled(): import llguidence
"""


@pytest.mark.parametrize(("ci", "outcome"), [(None, "1 failed, 1 skipped"), ("true", "2 failed")])
def test_only_listed_packages_are_excused_and_none_in_ci(tmp_path, ci, outcome):
    assert outcome in run_alone(tmp_path, "tests.support.missing_packages", IMPORTING, CI=ci).stdout


HANGING = """
import ctypes, signal, time, pytest

def hang():
    # In native code, with the interpreter's lock held and no signal let through.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.PyDLL(None).sleep(600)

@pytest.fixture
def hangs_at_the_end():
    yield
    hang()

@pytest.mark.gpu_smoke
def test_wrong(): assert 1 + 1 == 3

def test_unmarked_and_long(): time.sleep(1.2)

@pytest.mark.gpu_smoke
def test_hangs(): hang()

@pytest.mark.gpu_smoke
def test_fails_first(hangs_at_the_end): assert False
"""


@pytest.mark.parametrize(
    ("chosen", "place", "earlier_failure"),
    [("not fails_first", "test_hangs", "test_wrong"), ("fails_first", "hangs_at_the_end", "test_fails_first")],
)
def test_a_smoke_test_that_hangs_in_native_code_ends_the_run(tmp_path, chosen, place, earlier_failure):
    done = run_alone(tmp_path, "tests.support.time_limit", HANGING, "--smoke-seconds", "1", "-k", chosen)
    assert done.returncode == 1
    assert "Timeout (0:00:01)!" in done.stderr
    assert f"in {place}" in done.stderr
    assert f"{earlier_failure} failed: AssertionError" in done.stderr


CASES = """
import pytest
@pytest.mark.parametrize("number", range(23))
def test_chosen(number): pass
def test_other(): pass
"""


def test_ten_commits_can_run_every_case_once_and_each_run_names_its_own(tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_it.py").write_text(CASES)
    arguments = "-m", "pytest", "-p", "tests.support.slow_tenth", "-v", "-k", "chosen", "--tenth-for"
    numbers = []
    for commit in (f"{0xA0A0 + offset:x}" for offset in range(10)):
        printed = run_python(*arguments, commit, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout
        assert f"--tenth-for {int(commit, 16) % 10}" in printed
        numbers += map(int, re.findall(r"test_chosen\[(\d+)\] PASSED", printed))
    assert sorted(numbers) == list(range(23))


@pytest.mark.parametrize(("seconds_left", "outcome"), [(3600, "24 passed"), (-1, "24 skipped")])
def test_no_case_starts_after_the_deadline(tmp_path, seconds_left, outcome):
    deadline = str(time.time() + seconds_left)
    assert outcome in run_alone(tmp_path, "tests.support.slow_tenth", CASES, "--skip-after", deadline).stdout


def test_this_suite_has_the_time_limit(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("tests.support.time_limit")
