"""A driver that fails to start. A stand-in takes the place of its library."""

import sys
import types

import jax
import pytest

from jax_runner.runner.device import driver, startup
from tests.helpers import run_python

NAMES = {802: b"CUDA_ERROR_SYSTEM_NOT_READY", 803: b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", 999: b"CUDA_ERROR_UNKNOWN"}

OPEN_TWICE = """
from jax_runner.runner.device.startup import driver_failure, open_device
print(open_device(0.9).platform, open_device(0.9).platform, driver_failure())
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
    startup._warn_once.cache_clear()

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
def test_an_engine_says_why_it_is_on_the_cpu(start_with, make_llm, caplog, code, cause):
    start_with(code)
    make_llm()
    [warning] = caplog.messages
    assert warning.startswith("running on the CPU")
    assert cause in warning
    assert cause in startup.driver_failure()


@pytest.mark.parametrize("code", [0, 100])
def test_a_driver_that_works_or_has_no_device_is_no_failure(start_with, caplog, code):
    start_with(code)
    startup.open_device(0.9)
    assert startup.driver_failure() is None
    assert not caplog.messages


@pytest.mark.parametrize("choice", ["cpu", "cpu,cuda", "default name", "default device"])
def test_a_user_who_chose_the_cpu_is_left_in_peace(start_with, caplog, choice):
    start_with(803)
    defaults = {"default name": "cpu", "default device": jax.devices("cpu")[0]}
    if choice not in defaults:
        jax.config.update("jax_platforms", choice)
    with jax.default_device(defaults.get(choice)):
        startup.open_device(0.9)
        assert startup.driver_failure() is None
    assert not caplog.messages


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loader")
def test_a_fresh_process_reports_a_broken_library_once(tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # as in a container that was started without its GPUs
    done = run_python("-c", OPEN_TWICE, LD_LIBRARY_PATH=tmp_path, JAX_PLATFORMS=None)
    assert done.stdout.startswith(f"cpu cpu the NVIDIA driver can't be loaded: {tmp_path}/libcuda.so.1")
    assert done.stderr.count("running on the CPU, because the NVIDIA driver can't be loaded") == 1
    assert "Traceback" not in done.stderr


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
    with pytest.raises(ValueError, match=r"JAX_PLATFORMS=cuda: .*cuInit gave 803"):
        startup.open_device(0.9)
