"""Which backend a device and a shape get, and what a failed trial does."""

import types

import pytest

from jax_runner.attention.kernels import operation
from jax_runner.attention.kernels.trial import try_on_device
from jax_runner.models.matmul import (
    MATMUL,
    ExpertShape,
    LinearShape,
    MatmulBackend,
    select_matmul_backend,
)
from jax_runner.models.matmul.mosaic import portable
from jax_runner.models.matmul.suite import FP8_BY_BLOCK, INT4, MXFP4, trials

SHAPE = ExpertShape(128, 2048, 768)
HOPPER = types.SimpleNamespace(platform="gpu", compute_capability="9.0", core_count=114)


def trial(backend, shape, device):
    """Returns the first failure among the backend's trials, or None."""
    return next(filter(None, (try_on_device(one, device) for one in trials(shape, backend))), None)


@pytest.mark.parametrize(
    ("shape", "capability", "expected"),
    [
        (SHAPE, None, MatmulBackend()),
        (SHAPE, "9.0", MatmulBackend("hopper", "h100", 132)),
        (SHAPE, "8.0", MatmulBackend("portable", "a100", 108)),
        (SHAPE, "7.5", MatmulBackend("xla", "t4", 40)),
        (ExpertShape(8, 64, 32), "9.0", MatmulBackend("portable", "h100", 132)),
        (ExpertShape(8, 2880, 360), "9.0", MatmulBackend("xla", "h100", 132)),
        (ExpertShape(8, 64, 64, "float32"), "9.0", MatmulBackend("xla", "h100", 132)),
        (ExpertShape(128, 2880, 1440, up_scheme=MXFP4, down_scheme=MXFP4), "9.0", MatmulBackend("hopper", "h100", 132)),
        (ExpertShape(8, 64, 80, down_scheme=FP8_BY_BLOCK), "9.0", MatmulBackend("xla", "h100", 132)),
        (LinearShape(6144, 4096, FP8_BY_BLOCK), "9.0", MatmulBackend("hopper", "h100", 132)),
        (LinearShape(6144, 4096, INT4), "8.0", MatmulBackend("portable", "a100", 108)),
        (LinearShape(32, 4096, INT4), "9.0", MatmulBackend("portable", "h100", 132)),
        (LinearShape(64, 80, INT4), "9.0", MatmulBackend("xla", "h100", 132)),
    ],
)
def test_auto_takes_the_first_that_fits(shape, capability, expected):
    assert MATMUL.first_choice(shape, "auto", capability) == expected


def test_a_named_backend_that_does_not_fit_gives_way_with_a_warning():
    with pytest.warns(UserWarning, match="mosaic matmul backend .* multiples of 16, not 24"):
        assert MATMUL.first_choice(ExpertShape(8, 64, 24), "mosaic", "9.0").name == "xla"


def test_a_named_backend_is_interpreted_on_a_cpu():
    backend = MATMUL.first_choice(SHAPE, "mosaic", None)
    assert backend == MatmulBackend("portable") and backend.interpret


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="'flash' is not supported"):
        select_matmul_backend(SHAPE, "flash")
    with pytest.raises(ValueError, match="num_experts must be at least 1"):
        ExpertShape(0, 64, 64)
    with pytest.raises(ValueError, match="only the xla backend is differentiable"):
        MatmulBackend("portable", differentiable=True)


def test_a_failed_trial_is_passed_over_unless_the_backend_was_named(monkeypatch):
    monkeypatch.setattr(
        operation, "try_on_device", lambda trial, _: "failed" if trial.backend.kernels == "hopper" else None
    )
    with pytest.warns(UserWarning, match="mosaic matmul backend, with its hopper kernels, failed; trying the next"):
        assert select_matmul_backend(SHAPE, "auto", HOPPER) == MatmulBackend("portable", "h100", 114)
    with pytest.raises(ValueError, match=r"attention_backend='mosaic'.* failed; use 'auto'"):
        select_matmul_backend(SHAPE, "mosaic", HOPPER)


def test_the_trial_reports_a_kernel_that_raises(device, monkeypatch):
    monkeypatch.setattr(portable, "multiply", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in trial(MatmulBackend("portable"), ExpertShape(8, 16, 16), device)


@pytest.mark.slow
def test_the_trial_tells_a_wrong_kernel_from_a_right_one(device, monkeypatch):
    backend = MatmulBackend("portable")
    assert trial(backend, ExpertShape(8, 32, 16), device) is None
    multiply = portable.multiply
    monkeypatch.setattr(portable, "multiply", lambda *arguments: 1.1 * multiply(*arguments))
    assert "disagrees with XLA" in trial(backend, ExpertShape(8, 16, 32), device)


@pytest.mark.slow
def test_a_dense_layers_trial_tells_them_apart_too_and_is_shared_by_the_same_inputs(device, monkeypatch):
    backend = MatmulBackend("portable")
    assert trial(backend, LinearShape(4096, 64, INT4), device) is None
    multiply = portable.multiply_dense
    monkeypatch.setattr(portable, "multiply_dense", lambda *arguments: 1.1 * multiply(*arguments))
    assert trial(backend, LinearShape(28672, 64, INT4), device) is None
    assert "disagrees with float64" in trial(backend, LinearShape(4096, 32, INT4), device)
    monkeypatch.setattr(portable, "multiply_dense", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in trial(backend, LinearShape(4096, 96, INT4), device)


@pytest.mark.slow
def test_the_trial_allows_for_fp8_activations(device):
    shape = ExpertShape(8, 128, 64, up_scheme=FP8_BY_BLOCK, down_scheme=FP8_BY_BLOCK)
    if reason := MATMUL.unsupported_reason(shape, "hopper", None):
        pytest.skip(reason)
    assert trial(MatmulBackend("hopper"), shape, device) is None
