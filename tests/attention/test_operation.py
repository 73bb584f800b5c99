"""An operation that brings only its kernels and a trial gets selection, trial and fallback from the base."""

import re

import jax
import pytest

from jax_runner.attention.kernels import operation
from jax_runner.attention.kernels.backends import KernelBackend
from jax_runner.attention.kernels.trial import try_on_device
from tests.attention.toy import DOUBLING, VectorShape, xla
from tests.attention.toy.mosaic import portable
from tests.support.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def select(size, name):
    return DOUBLING.select(VectorShape(size), name, jax.devices("cpu")[0])


@pytest.fixture
def runs(monkeypatch):
    """Makes the CPU pass for an A100, and returns the inputs that the toy's kernel gets."""
    inputs = []
    double = portable.double
    monkeypatch.setattr(operation, "compute_capability", lambda device: "8.0")
    monkeypatch.setattr(portable, "double", lambda values: inputs.append(values.tolist()) or double(values))
    try_on_device.cache_clear()
    return inputs


def test_auto_takes_the_first_backend_that_fits_after_one_trial(runs):
    for _ in range(2):
        assert select(2, "auto") == KernelBackend("portable", "a100", 108)
    assert runs == [[1, 2], [2, 3]] * 2
    assert select(3, "auto").name == "xla"
    assert [backend.name for backend in DOUBLING.candidates(VectorShape(2), "auto", "7.5")] == ["xla"]


def test_a_named_backend_that_does_not_fit_gives_way_with_a_warning(runs):
    with pytest.warns(UserWarning, match="the mosaic doubling backend takes even sizes, not 3; taking the next"):
        assert select(3, "mosaic").name == "xla"
    with pytest.warns(UserWarning, match="the hopper doubling backend has no kernels; taking the next"):
        assert select(2, "hopper").kernels == "portable"


def test_a_wrong_kernel_gives_way_unless_it_was_named(runs, monkeypatch):
    monkeypatch.setattr(portable, "double", lambda values: 3 * values)
    with pytest.warns(UserWarning, match=r"its portable kernels, disagrees with XLA on cpu: it gives \[3 6\]; try"):
        assert select(2, "auto").name == "xla"
    with pytest.raises(ValueError, match="attention_backend='mosaic' for doubling layers disagrees with XLA"):
        select(2, "mosaic")


def test_a_device_that_cannot_run_xla_ends_the_selection(runs, monkeypatch):
    def fault(values):
        raise jax.errors.JaxRuntimeError("an illegal address")

    monkeypatch.setattr(xla, "double", fault)
    with pytest.raises(RuntimeError, match=r"can't run the XLA backend .* start again with attention_backend='xla'"):
        select(2, "auto")


def test_a_cpu_takes_xla_or_interprets_a_named_backend_untried(monkeypatch):
    monkeypatch.delattr(portable, "double")
    assert select(2, "auto") == KernelBackend()
    assert select(2, "mosaic").interpret


def test_the_examples_in_the_docs_print_what_their_comments_say(capsys):
    examples = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.DOTALL))
    exec(examples, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print.*  # ([^;\n]*)", examples, re.MULTILINE) != []
