"""Chooses the recurrent scan's backend, by the rules of `Operation`."""

import operator

import jax

from ..kernels.operation import Operation, TrialRunner
from .config import RecurrentBackend, ScanShape
from .gated_delta import GatedDeltaConfig
from .mamba2 import Mamba2Config
from .suite import trials

RECURRENT = Operation[ScanShape, RecurrentBackend](
    name="recurrent", package=__package__, backend_type=RecurrentBackend, trials=trials
)


def select_recurrent_backend(
    config: Mamba2Config | GatedDeltaConfig,
    name: str = "auto",
    device: jax.Device | None = None,
    run_trial: TrialRunner = operator.call,
) -> RecurrentBackend:
    """Returns a backend that works on the device, which is JAX's first by default."""
    return RECURRENT.select(config.scan_shape, name, device, run_trial)
