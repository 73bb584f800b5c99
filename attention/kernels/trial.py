"""Tries a Pallas backend on the device, before anything relies on it."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax

from .backends import KernelBackend
from .failures import describe_failure, extend_summary

# Two units in the last place of a value near 1. For float32, what rounding does to angles of some hundred radians.
TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 1e-4}
HUGE_POOL = 2**31  # elements in front of a sample's own, to overflow a 32-bit index


@dataclasses.dataclass(frozen=True)
class Trial[Shape, Sample](abc.ABC):
    """A comparison of one backend with a reference, on small batches. Equal trials are run only once."""

    shape: Shape
    backend: KernelBackend

    reference_name: ClassVar[str] = "XLA"
    circumstance: ClassVar[str] = ""  # ends a failure's first line, as in ", in cross-attention"

    @abc.abstractmethod
    def samples(self) -> Sequence[Sample]:
        """Returns batches that share one compiled program, and differ in their values."""

    @abc.abstractmethod
    def compare(self, found: Any, expected: Any) -> str | None:
        """Returns what differs by more than rounding, or None."""

    def run(self, sample: Any, backend: KernelBackend) -> Any:
        """Returns a backend's results for the batch, in NumPy."""
        return sample.run(backend)

    def expect(self, sample: Sample) -> Any:
        """Returns the reference's results for the batch."""
        return self.run(sample, dataclasses.replace(self.backend, kernels="xla"))

    def placeholders(self, sample: Sample) -> Any:
        """Returns device arrays to hold during the second runs, so that those get other buffers than the first."""
        return None


@functools.cache
def try_on_device(trial: Trial, device: jax.Device) -> str | None:
    """Returns how the backend fails the trial, or None if it passes."""
    with jax.default_device(device):
        failure = _find_failure(trial, device.device_kind)
    return failure and extend_summary(failure, trial.circumstance)


def _find_failure(trial: Trial, device_kind: str) -> str | None:
    samples = trial.samples()
    try:
        expected = [trial.expect(sample) for sample in samples]
    except jax.errors.JaxRuntimeError as error:
        advice = (
            ". A fault in a kernel does that for the rest of a process; if one was just warned of, start again "
            "with attention_backend='xla'"
        )
        failure = describe_failure(f"{device_kind} can't run the XLA backend", error)
        raise RuntimeError(extend_summary(failure, advice)) from error
    try:
        # XLA records a CUDA graph in a program's first runs, replays it after, and updates it when a buffer has moved.
        found = [trial.run(sample, trial.backend) for sample in samples]
        placeholders = trial.placeholders(samples[0])
        found += [trial.run(sample, trial.backend) for sample in samples]
        del placeholders
    except Exception as error:  # tracing, lowering, ptxas and the driver each raise types of their own
        return describe_failure(f"failed on {device_kind}", error)
    for run, results in enumerate(found):
        if difference := trial.compare(results, expected[run % len(samples)]):
            when = f", when its program runs again (run {run + 1})" if run else ""
            return f"disagrees with {trial.reference_name} on {device_kind}{when}: {difference}"
    return None
