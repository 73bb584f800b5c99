"""Which recurrent backend a device gets, and what happens when one fails its trial."""

import dataclasses
import re
import types

import jax
import pytest

from jax_runner.attention.kernels import operation
from jax_runner.attention.kernels.trial import try_on_device
from jax_runner.attention.recurrent import samples
from jax_runner.attention.recurrent.backend import RECURRENT, RecurrentBackend, select_recurrent_backend
from jax_runner.attention.recurrent.gated_delta import GatedDeltaConfig
from jax_runner.attention.recurrent.mamba2 import Mamba2Config
from jax_runner.attention.recurrent.suite import TINY_SHAPE, ScanTrial, trials

DELTA = GatedDeltaConfig(16, 32, key_dim=128, value_dim=128, conv_len=4, dtype="bfloat16")
MAMBA = Mamba2Config(num_heads=64, head_dim=64, state_size=128, num_groups=1, conv_len=4, dtype="bfloat16")
H100 = types.SimpleNamespace(platform="gpu", compute_capability="9.0")


@pytest.mark.filterwarnings("ignore:the mosaic recurrent backend")
@pytest.mark.parametrize(
    ("config", "name", "capability", "expected"),
    [
        (DELTA, "auto", "9.0", "hopper"),
        (MAMBA, "auto", "9.0", "hopper"),
        (DELTA, "portable", "9.0", "portable"),
        (DELTA, "xla", "9.0", "xla"),
        (DELTA, "auto", "8.6", "portable"),
        (MAMBA, "auto", "10.0", "portable"),
        (DELTA, "auto", "7.5", "xla"),
        (DELTA, "auto", None, "xla"),
        (DELTA, "mosaic", None, "portable"),
        (dataclasses.replace(MAMBA, head_dim=80), "mosaic", "9.0", "hopper"),
        (dataclasses.replace(MAMBA, dtype="float32"), "auto", "9.0", "xla"),
        (dataclasses.replace(MAMBA, state_size=256), "mosaic", "9.0", "xla"),
    ],
)
def test_a_backend_that_cannot_run_gives_way_to_the_next(config, name, capability, expected):
    backend = RECURRENT.first_choice(config.scan_shape, name, capability)
    assert backend.kernels == expected
    assert backend.interpret == (capability is None and expected != "xla")
    assert backend.has_static_loops == (capability is not None)


def test_bad_choices_are_refused():
    with pytest.raises(ValueError, match="attention_backend='flash' is not supported"):
        RECURRENT.first_choice(DELTA.scan_shape, "flash", None)
    with pytest.raises(ValueError, match="only the xla backend is differentiable"):
        RecurrentBackend("portable", differentiable=True)


def test_a_failed_trial_warns_unless_the_backend_was_named(monkeypatch):
    monkeypatch.setattr(
        operation, "try_on_device", lambda trial, _: "failed" if trial.backend.kernels == "hopper" else None
    )
    with pytest.warns(
        UserWarning, match="the mosaic recurrent backend, with its hopper kernels, failed; trying the next"
    ):
        assert select_recurrent_backend(DELTA, "auto", H100) == RecurrentBackend("portable", "h100", 132)
    with pytest.raises(ValueError, match="attention_backend='mosaic' for recurrent layers failed"):
        select_recurrent_backend(DELTA, "mosaic", H100)


@pytest.mark.parametrize(("fault", "message"), [(None, None), ("states", "states are off"), ("crash", "no ptxas")])
def test_the_trial_finds_faults(fault, message, monkeypatch):
    def faulty_scan(shape, backend, *arguments, run_scan=samples.run_scan):
        outputs, pool = run_scan(shape, backend, *arguments)
        if backend.name == "xla" or fault is None:
            return outputs, pool
        if fault == "crash":
            raise RuntimeError("no ptxas")
        return outputs, 1.05 * pool

    monkeypatch.setattr(samples, "run_scan", faulty_scan)
    failure = try_on_device.__wrapped__(ScanTrial(TINY_SHAPE, RecurrentBackend("portable")), jax.devices("cpu")[0])
    assert failure is None if message is None else message in failure


def test_a_delta_nets_trial_finds_a_convolution_that_keeps_the_wrong_inputs(monkeypatch):
    def faulty(*arguments, convolve_heads=samples.convolve_heads):
        heads, pool = convolve_heads(*arguments)
        return heads, pool[:, ::-1]

    *_, trial = trials(TINY_SHAPE, RecurrentBackend("portable"))
    assert try_on_device.__wrapped__(trial, jax.devices("cpu")[0]) is None
    monkeypatch.setattr(samples, "convolve_heads", faulty)
    assert re.search("states are off .* in the convolution", try_on_device.__wrapped__(trial, jax.devices("cpu")[0]))
