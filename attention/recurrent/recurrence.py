"""The scan that all mixers share, and what a backend provides for it."""

import functools
import importlib
from typing import Protocol, cast

import jax
import jax.numpy as jnp

from ..metadata import AttentionMetadata
from .config import RecurrentBackend, ScanShape
from .work import Runs, ScanTokens, list_decodes

RECURRENT_BACKENDS = ("mosaic", "triton", "xla")  # in order of preference


class ScanKernels(Protocol):
    """A backend is a module with these functions.

    `prefill` and `decode` return the values with their own tokens' replaced by outputs, and the new pool. Each leaves
    every other row as it was, so one buffer passes through both and nothing has to be joined.
    """

    def unsupported(self, shape: ScanShape, capability: str | None) -> str | None:
        """Why it can't run this on a GPU of that compute capability, or on a CPU for None. None if it can."""

    def decode(
        self,
        shape: ScanShape,
        backend: RecurrentBackend,
        tokens: ScanTokens,
        pool: jax.Array,
        first_row: jax.Array,
        decodes: Runs,
    ) -> tuple[jax.Array, jax.Array]: ...

    def prefill(
        self,
        shape: ScanShape,
        backend: RecurrentBackend,
        tokens: ScanTokens,
        pool: jax.Array,
        first_row: jax.Array,
        metadata: AttentionMetadata,
        max_prefills: int,
    ) -> tuple[jax.Array, jax.Array]: ...


def get_kernels(name: str) -> ScanKernels:
    """Imports them on first use, so that a JAX without one Pallas dialect loses only that backend."""
    if name not in RECURRENT_BACKENDS:
        raise ValueError(f"there is no recurrent backend {name!r}; use one of {RECURRENT_BACKENDS}")
    return cast(ScanKernels, importlib.import_module(f".{name}", __package__))


# It is jitted so that all layers share one trace and one lowering.
@functools.partial(jax.jit, static_argnames=("shape", "backend", "max_prefills"), donate_argnames="pool")
def run_scan(
    shape: ScanShape,
    backend: RecurrentBackend,
    tokens: ScanTokens,
    pool: jax.Array,  # [layers * slots, *shape.state_shape] float32
    metadata: AttentionMetadata,
    first_row: jax.Array | int,  # the layer's offset on slots
    max_prefills: int,  # the most requests that may be prefilling
) -> tuple[jax.Array, jax.Array]:
    """[tokens, heads, value_dim] in float32, and the new pool. Rows of padding get their values back.

    A request that is not prefilling has one token.
    """
    kernels = get_kernels(backend.name)
    first_row = jnp.asarray(first_row, jnp.int32)
    tokens = jax.tree.map(lambda field: field.astype(jnp.float32), tokens)
    outputs, pool = kernels.decode(shape, backend, tokens, pool, first_row, list_decodes(metadata))
    if not metadata.mixed:
        return outputs, pool
    return kernels.prefill(shape, backend, tokens._replace(values=outputs), pool, first_row, metadata, max_prefills)
