"""An operation that doubles a vector, with no Hopper kernels. Its portable ones are NumPy, and can be made wrong."""

from typing import NamedTuple

import numpy as np

from jax_runner.attention.kernels.backends import KernelBackend, import_kernels
from jax_runner.attention.kernels.operation import Operation
from jax_runner.attention.kernels.trial import Trial


class VectorShape(NamedTuple):
    size: int
    dtype: str = "bfloat16"


class Vector(NamedTuple):
    values: np.ndarray

    def run(self, backend):
        return import_kernels(__package__, backend.kernels).double(self.values)


class DoublingTrial(Trial):
    def samples(self):
        return [Vector(np.arange(self.shape.size) + first) for first in (1, 2)]

    def compare(self, found, expected):
        return None if np.array_equal(found, expected) else f"it gives {found}"


DOUBLING = Operation(
    name="doubling",
    package=__package__,
    backend_type=KernelBackend,
    trials=lambda shape, backend: [DoublingTrial(shape, backend)],
    kernel_sets=("portable", "xla"),
)
