"""What a backend of the products provides."""

import importlib
from typing import NamedTuple, Protocol, cast

import jax

from ..quantization.array import QuantizedArray
from ..quantization.scheme import PACKED_RUN, QuantScheme
from .config import Activation, MatmulBackend, MatmulShape
from .tiling import ExpertTiles

BACKENDS = ("mosaic", "triton", "xla")  # in order of preference


class Projection(NamedTuple):
    """One matrix for every expert of every layer. The fields are arrays outside a kernel, and refs inside."""

    weights: jax.Array | QuantizedArray  # [layers * experts, out, in]; if gated, the gate's rows and then up's
    bias: jax.Array | None  # [layers * experts, out]; None: no bias

    @property
    def scheme(self) -> QuantScheme | None:
        return self.weights.scheme if isinstance(self.weights, QuantizedArray) else None


class MatmulKernels(Protocol):
    """A backend is a module with these functions."""

    def unsupported(self, shape: MatmulShape, capability: str | None) -> str | None:
        """Why it can't run this on a GPU of that compute capability, or on a CPU for None. None if it can."""

    def tile_rows(self, backend: MatmulBackend, num_tokens: int, rows_per_expert: float) -> int:
        """The height of a tile, when an expert gets that many rows on average."""

    def multiply(
        self,
        backend: MatmulBackend,
        rows: jax.Array,
        tiles: ExpertTiles,
        projection: Projection,
        activation: Activation | None,
    ) -> jax.Array:
        """See `grouped_matmul`."""

    def multiply_dense(
        self, backend: MatmulBackend, inputs: jax.Array, weights: QuantizedArray, layer: jax.Array
    ) -> jax.Array:
        """See `apply_linear`."""


def has_whole_runs(in_size: int, scheme: QuantScheme) -> bool:
    return in_size % PACKED_RUN == 0 and (scheme.group_size or 0) % PACKED_RUN == 0


def uneven_runs(shape: MatmulShape) -> str | None:
    """The Pallas backends' objection to quantized weights that they can't cut into steps, or None."""
    for _, in_size, scheme in shape.matrices:
        if scheme and not has_whole_runs(in_size, scheme):
            return f"takes quantized inputs and groups in multiples of {PACKED_RUN}, not {in_size} of {scheme}"
    return None


def get_kernels(name: str) -> MatmulKernels:
    """Imports them on first use, so that a JAX without one Pallas dialect loses only that backend."""
    return cast(MatmulKernels, importlib.import_module(f".{name}", __package__))
