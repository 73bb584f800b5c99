"""A GPU that can't be used is an error. A stand-in takes the place of the driver's library."""

import importlib.metadata
import re
import sys
import types

import jax
import pytest

from jax_runner.runner.device import cuda_plugin, driver, startup
from tests.support.gpus import needs_plugin
from tests.support.helpers import run_python

NAMES = {802: b"CUDA_ERROR_SYSTEM_NOT_READY", 803: b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", 999: b"CUDA_ERROR_UNKNOWN"}

ADVICE = "To run on the CPU, set JAX_PLATFORMS=cpu"

# The driver seems to work, so the real plugin is what fails: it finds no driver of its own.
WITH_A_PLUGIN_THAT_FAILS = """
import sys, jax
from jax_runner.cli import main
from jax_runner.runner.device import driver
driver.status = lambda: driver.Status(works=True)
if sys.argv[1] == "earlier":
    jax.devices()
sys.exit(main(["generate", "--model", ".", "text"]))
"""


@pytest.fixture
def start_with(monkeypatch, request):
    """Makes `cuInit` give a code, in a process where JAX runs on the CPU and nobody chose that."""
    if jax.default_backend() != "cpu":
        pytest.skip("needs a JAX that runs on the CPU")
    platforms = jax.config.jax_platforms
    request.addfinalizer(lambda: jax.config.update("jax_platforms", platforms))
    jax.config.update("jax_platforms", None)
    monkeypatch.setattr(startup, "_fell_back_to_cpu", False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def name_error(code, pointer):
        pointer._obj.value = NAMES.get(code)

    def start(code):
        library = types.SimpleNamespace(cuInit=lambda flags: code, cuGetErrorName=name_error)
        monkeypatch.setattr(driver, "_load", lambda: library)

    return start


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (803, "cuInit gave 803 (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH); the library and the kernel module"),
        (802, "cuInit gave 802 (CUDA_ERROR_SYSTEM_NOT_READY); on a machine with NVSwitches"),
        (999, "cuInit gave 999 (CUDA_ERROR_UNKNOWN)"),
        (12345, "cuInit gave 12345"),
    ],
)
def test_an_engine_refuses_a_driver_that_does_not_start(start_with, make_llm, code, cause):
    start_with(code)
    with pytest.raises(ValueError, match=f"^the GPU can't be used, because .*{re.escape(cause)}.*{ADVICE}"):
        make_llm()
    assert cause in startup.driver_failure()


def test_a_broken_driver_is_an_error_without_the_plugin_too(start_with, monkeypatch):
    start_with(803)
    monkeypatch.setattr(startup, "has_cuda_plugin", lambda only=False: False)
    with pytest.raises(ValueError, match=f"cuInit gave 803.*{ADVICE}"):
        startup.open_device(0.9)


@pytest.mark.parametrize(("code", "visible"), [(100, "0"), (0, ""), (803, ""), (803, "-1")])
def test_a_machine_with_no_gpu_in_sight_runs_on_the_cpu(start_with, monkeypatch, caplog, code, visible):
    start_with(code)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert startup.open_device(0.9).platform == "cpu"
    assert startup.driver_failure() is None
    assert not caplog.messages


def test_a_gpu_without_the_plugin_is_an_error(start_with, monkeypatch):
    start_with(0)
    monkeypatch.setattr(startup, "has_cuda_plugin", lambda only=False: False)
    with pytest.raises(ValueError, match=rf'plugin is not installed; run pip install "\.\[cuda12\]".*{ADVICE}'):
        startup.open_device(0.9)
    assert startup.driver_failure() is None


def install(monkeypatch, versions):
    def version(name):
        if name not in versions:
            raise importlib.metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(startup, "has_cuda_plugin", lambda only=False: True)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_plugin_for_another_jaxlib_is_an_error_even_if_it_starts(start_with, monkeypatch, platform):
    start_with(0)
    install(monkeypatch, {"jaxlib": "0.12.1", "jax-cuda12-plugin": "0.11.2", "jax-cuda12-pjrt": "0.12.1"})
    monkeypatch.setattr(startup, "_default_device", lambda: types.SimpleNamespace(platform=platform))
    with pytest.raises(ValueError, match=rf"jax-cuda12-plugin 0\.11\.2.* doesn't match jaxlib 0\.12\.1.*{ADVICE}"):
        startup.open_device(0.9)


@pytest.mark.parametrize(
    "plugins",
    [{}, {"jax-cuda13-plugin": "0.12.1.dev20260101"}, {"jax-cuda12-plugin": "0.11.2", "jax-cuda13-plugin": "0.12.1"}],
)
def test_versions_that_jaxlib_accepts_are_no_mismatch(monkeypatch, plugins):
    install(monkeypatch, {"jaxlib": "0.12.1", **plugins})
    assert cuda_plugin.version_mismatch() is None


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("pass", "JAX was started without it earlier"),
        ("import os; os._exit(7)", "ended with status 7"),
        ("import time; time.sleep(60)", "didn't start within 2 s"),
    ],
)
def test_a_plugin_that_prints_no_error_is_still_reported(start_with, monkeypatch, script, cause):
    start_with(0)
    install(monkeypatch, {})
    monkeypatch.setattr(cuda_plugin, "_START_SCRIPT", script)
    monkeypatch.setattr(cuda_plugin, "_START_SECONDS", 2)
    with pytest.raises(ValueError, match=cause):
        startup.open_device(0.9)


@needs_plugin
@pytest.mark.oldest
@pytest.mark.parametrize("jax_starts", ["earlier", pytest.param("with the engine", marks=pytest.mark.slow)])
def test_a_plugin_that_fails_to_start_is_reported_with_its_own_error(jax_starts):
    if driver.status().works:
        pytest.skip("needs a machine on which the plugin fails")
    done = run_python("-c", WITH_A_PLUGIN_THAT_FAILS, jax_starts, check=False, JAX_PLATFORMS=None)
    summary, _, details = done.stderr.partition("jax-runner: error: ")[2].partition("\n")
    assert done.returncode == 1
    assert summary.startswith(f"the GPU can't be used, because JAX's CUDA plugin failed to start. {ADVICE}")
    assert "in _check_cuda_versions\n" in details and "Unknown backend cuda" in details


@pytest.mark.parametrize("code", [0, 803])
@pytest.mark.parametrize("choice", ["cpu", "cpu,cuda", "default name", "default device"])
def test_a_user_who_chose_the_cpu_is_left_in_peace(start_with, caplog, choice, code):
    start_with(code)
    defaults = {"default name": "cpu", "default device": jax.devices("cpu")[0]}
    if choice not in defaults:
        jax.config.update("jax_platforms", choice)
    with jax.default_device(defaults.get(choice)):
        assert startup.open_device(0.9).platform == "cpu"
        assert startup.driver_failure() is None
    assert not caplog.messages


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loader")
def test_a_broken_library_is_one_line_on_the_command_line(tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # as in a container that was started without its GPUs
    variables = {"LD_LIBRARY_PATH": tmp_path, "JAX_PLATFORMS": None, "CUDA_VISIBLE_DEVICES": None}
    done = run_python("-m", "jax_runner", "generate", "--model", ".", "text", check=False, **variables)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"the NVIDIA driver can't be loaded: {tmp_path}/libcuda.so.1" in line and ADVICE in line


def test_no_library_is_no_failure(monkeypatch):
    monkeypatch.setattr(driver, "_LIBRARY", "libnonesuch.so.1")
    assert driver.status() == (False, None)


def test_a_user_who_chose_the_gpu_gets_the_cause_as_an_error(start_with, monkeypatch):
    def fail():
        raise RuntimeError("Unable to initialize backend 'cuda'")

    start_with(803)
    jax.config.update("jax_platforms", "cuda")
    monkeypatch.setattr(startup, "_has_started", lambda: False)
    monkeypatch.setattr(startup, "_default_device", fail)
    with pytest.raises(ValueError, match="cuInit gave 803"):
        startup.open_device(0.9)
