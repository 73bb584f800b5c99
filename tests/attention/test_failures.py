"""A kernel that can't be imported, or that raises in its trial, is reported with its whole error."""

import dataclasses
import importlib
import warnings

import pytest

from jax_runner.attention import AttentionConfig, select_backend
from jax_runner.attention.kernels import operation as selection
from jax_runner.attention.paged.samples import Sample
from jax_runner.attention.recurrent.backend import select_recurrent_backend
from jax_runner.attention.recurrent.gated_delta import GatedDeltaConfig
from jax_runner.attention.recurrent.samples import ScanSample
from jax_runner.cli import generate, main
from jax_runner.models.matmul import ExpertShape, LinearShape, select_matmul_backend
from jax_runner.models.matmul.samples import ExpertSample, LinearSample
from jax_runner.models.matmul.suite import INT4

LONG_LINE = "ptxas says " + "more and " * 500
PARTS = "first line", f"\n  {LONG_LINE}\nlast line", "OSError: the cause", "a note", "in fail\n"


@dataclasses.dataclass(frozen=True)
class Operation:
    select: object
    shape: object
    sample: type  # its trial calls `run` on these


# No other test has these shapes, since a trial's result is kept.
OPERATIONS = {
    "attention": Operation(
        select_backend, AttentionConfig(num_heads=1, num_kv_heads=1, head_dim=64, scale=0.31), Sample
    ),
    "experts": Operation(select_matmul_backend, ExpertShape(5, 64, 64), ExpertSample),
    "quantized": Operation(select_matmul_backend, LinearShape(64, 384, INT4), LinearSample),
    "recurrent": Operation(
        select_recurrent_backend,
        GatedDeltaConfig(1, 3, key_dim=128, value_dim=128, conv_len=4, dtype="bfloat16"),
        ScanSample,
    ),
}


def fail(kind):
    error = kind(f"first line\n  {LONG_LINE}\nlast line")
    error.add_note("a note")
    raise error from OSError("the cause")


@pytest.fixture(params=OPERATIONS)
def operation(request, monkeypatch):
    """One of the operations, on a device that passes for an H100."""
    monkeypatch.setattr(selection, "compute_capability", lambda device: "9.0")
    return OPERATIONS[request.param]


def break_imports(monkeypatch, kind, names=(".mosaic.hopper", ".mosaic.portable")):
    import_module = importlib.import_module
    monkeypatch.setattr(
        importlib,
        "import_module",
        lambda name, package=None: fail(kind) if name in names else import_module(name, package),
    )


def name_of(backend):
    return backend.backend if isinstance(backend, AttentionConfig) else backend.name


def assert_reported(operation, summary):
    with pytest.warns(UserWarning) as caught:
        assert name_of(operation.select(operation.shape, "auto")) == "xla"
    with pytest.raises(ValueError) as raised:
        operation.select(operation.shape, "mosaic")
    hopper, portable = (str(warning.message) for warning in caught)
    assert "hopper" in hopper.splitlines()[0] and "portable" in portable.splitlines()[0]
    for message, advice in ((hopper, "trying the next"), (portable, "trying the next"), (str(raised.value), "'xla'")):
        assert summary in message.splitlines()[0] and message.splitlines()[0].endswith(advice)
        assert [part for part in PARTS if part not in message] == []


@pytest.mark.parametrize("kind", [ImportError, AttributeError])
def test_a_kernel_that_cannot_be_imported(operation, monkeypatch, kind):
    break_imports(monkeypatch, kind)
    assert_reported(operation, "can't be imported with JAX")


def test_a_kernel_that_raises_in_its_trial(operation, monkeypatch, device):
    def run(sample, backend, **options):
        return None if name_of(backend) == "xla" else fail(RuntimeError)

    monkeypatch.setattr(operation.sample, "run", run)
    assert_reported(operation, f"failed on {device.device_kind} (RuntimeError: first line)")


def test_a_backend_that_is_never_reached_is_not_warned_of(operation, monkeypatch):
    monkeypatch.setattr(selection, "try_on_device", lambda *arguments: None)
    break_imports(monkeypatch, ImportError, names=[".mosaic.portable"])
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert name_of(operation.select(operation.shape, "auto")) == "mosaic"


def test_the_command_line_keeps_every_line(monkeypatch, capsys):
    break_imports(monkeypatch, ImportError)
    monkeypatch.setattr(generate, "run", lambda parsed: select_backend(OPERATIONS["attention"].shape, "mosaic"))
    assert main(["generate", "--model", "any"]) == 1
    printed = capsys.readouterr().err
    assert printed.startswith("jax-runner: error: attention_backend='mosaic' can't be imported")
    assert [part for part in PARTS if part not in printed] == []
