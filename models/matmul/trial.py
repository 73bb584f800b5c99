"""Tries a Pallas backend of the grouped product against XLA on the device, before anything relies on it."""

import dataclasses
import functools

import jax

from .config import ExpertShape, MatmulBackend
from .samples import ExpertSample, mismatch

_NUM_EXPERTS = 4
_NUM_SMS = 2  # so that each block has several tasks


@functools.cache
def trial(backend: MatmulBackend, shape: ExpertShape, device: jax.Device) -> str | None:
    """How the backend fails at the model's sizes, or None if it agrees with XLA."""
    if backend.name == "xla":
        return None
    crowded = dataclasses.replace(backend, num_sms=_NUM_SMS)
    samples = trial_samples(shape)
    with jax.default_device(device):
        expected = [sample.run(MatmulBackend("xla", backend.gpu)) for sample in samples]
        try:
            # XLA records a CUDA graph in a program's first runs, and replays it after.
            found = [sample.run(crowded) for sample in 2 * samples]
        except Exception as error:  # tracing, lowering, ptxas and the driver each raise their own
            reason = str(error).strip().partition("\n")[0]
            return f"failed on {device.device_kind} ({type(error).__name__}: {reason})"
    for ours, theirs in zip(found, 2 * expected, strict=True):
        if difference := mismatch(ours, theirs, shape.dtype):
            return f"disagrees with XLA on {device.device_kind}: {difference}"
    return None


def trial_samples(shape: ExpertShape) -> list[ExpertSample]:
    """The lowest tiles and the highest, each with two batches that share a program."""
    few = dataclasses.replace(shape, num_experts=_NUM_EXPERTS)
    return [
        ExpertSample(few, num_tokens, top_k=2, num_padded=3, routing="skewed", has_bias=True, seed=seed)
        for num_tokens in (8, 160)
        for seed in range(2)
    ]
