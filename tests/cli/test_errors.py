import contextlib
import io
import json
import os
import subprocess
import sys

import pytest

from jax_runner.cli import check, generate, inspect, main
from tests.support.helpers import ROOT

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
REASONS = {"pipe": "Broken pipe", "disk": "No space left on device"}


@contextlib.contextmanager
def unwritable(kind):
    """Closing it flushes it, as Python does at exit, so that fails too if anything is left in its buffer."""
    if kind == "pipe":
        reading, target = os.pipe()
        os.close(reading)
    else:
        target = "/dev/full"
    with open(target, "w") as file:
        yield file


@pytest.fixture
def reports(monkeypatch):
    """`inspect` and `check` without their slow parts."""
    report = {"label": "", "parts": {}, "gap": float("nan"), "num_buckets": 0, "num_samplers": 0}
    monkeypatch.setattr(inspect, "isolated", lambda *arguments, **options: iter([report]))
    monkeypatch.setattr(check, "run_check", lambda *arguments: report)
    return {"inspect": ["inspect", "--model", "any", "--gpu", "h100", "--json"], "check": ["check"]}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("generate", "pipe"), ("batch", "disk"), ("chat", "pipe"), ("bench", "disk")]
    + [(name, kind) for name in ("inspect", "check", "help") for kind in REASONS],
)
def test_unwritable_standard_output_gives_one_line(command, reports, tmp_path, monkeypatch, capsys, name, kind):
    (tmp_path / "in").write_text("one\n" * 20)
    sizes = ["--workload", "fixed", "--num-requests", "1", "--input-len", "2", "--output-len", "1"]
    commands = reports | {
        "generate": [*command, "one"],
        "batch": [*command, "--input", str(tmp_path / "in")],
        "chat": ["chat", *command[1:]],
        "bench": ["bench", *command[1:-2], *sizes],
        "help": ["generate", "--help"],
    }
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    with unwritable(kind) as file, contextlib.redirect_stdout(file):
        assert main(commands[name]) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line == f"jax-runner: error: standard output can't be written: {REASONS[kind]}"


def test_a_full_disk_under_output_gives_one_line(command, reports, capsys):
    for arguments in ([*command, "one"], reports["check"]):
        assert main([*arguments, "--output", "/dev/full"]) == 1
        assert capsys.readouterr().err.endswith(f"error: --output /dev/full can't be written: {REASONS['disk']}\n")


@pytest.mark.parametrize("is_shared", [False, True])
def test_nothing_more_is_said_at_exit(is_shared):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with unwritable("pipe") as file:
        errors = file if is_shared else subprocess.PIPE
        program = [sys.executable, "-m", "jax_runner", "--help"]
        done = subprocess.run(program, cwd=ROOT, env=environment, stdout=file, stderr=errors, check=False)
    assert done.returncode == 1
    assert is_shared or len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("name", ["inspect", "check"])
def test_reports_are_strict_json(reports, capsys, name):
    assert main(reports[name]) == 0
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["gap"] is None


@pytest.mark.parametrize("kind", [ValueError, RuntimeError, OSError, MemoryError])
def test_only_debug_shows_a_traceback(monkeypatch, capsys, kind):
    def fail(parsed):
        raise kind("two\nlines")

    monkeypatch.setattr(generate, "run", fail)
    arguments = ["generate", "--model", "any"]
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "two lines" in line
    for debugging in (["--debug", *arguments], [*arguments, "--debug"]):
        assert main(debugging) == 1
        assert "Traceback" in capsys.readouterr().err
