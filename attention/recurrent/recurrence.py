"""The scan that all mixers share, and the interface of its backends."""

import functools
from typing import Protocol

import jax
import jax.numpy as jnp

from ..kernels.backends import import_kernels
from ..metadata import AttentionMetadata
from .config import RecurrentBackend, ScanShape
from .work import LayerScan, Runs, ScanTokens, list_decodes


class ScanKernels(Protocol):
    """The functions of a backend's module, beside the `unsupported_reason` that `Operation` describes.

    `prefill` and `decode` return the values with their own tokens' replaced by outputs, and the new pool. Each leaves
    every other row as it was, so one buffer passes through both and nothing has to be joined.
    """

    def decode(self, layer: LayerScan, decodes: Runs) -> tuple[jax.Array, jax.Array]: ...

    def prefill(
        self, layer: LayerScan, metadata: AttentionMetadata, max_prefills: int
    ) -> tuple[jax.Array, jax.Array]: ...


def get_kernels(backend: RecurrentBackend) -> ScanKernels:
    return import_kernels(__package__, backend.kernels)


# Jitted, so that all layers share one trace and one lowering.
@functools.partial(jax.jit, static_argnames=("shape", "backend", "max_prefills"), donate_argnames="pool")
def run_scan(
    shape: ScanShape,
    backend: RecurrentBackend,
    tokens: ScanTokens,
    pool: jax.Array,  # [layers * slots, *shape.state_shape] float32
    metadata: AttentionMetadata,
    first_row: jax.Array | int,  # where the layer's slots start in the pool
    max_prefills: int,  # the most requests that may be prefilling
) -> tuple[jax.Array, jax.Array]:
    """Returns [tokens, heads, value_dim] float32 outputs and the new pool. Rows of padding get their values back.

    A request that is not prefilling has one token.
    """
    kernels = get_kernels(backend)
    first_row = jnp.asarray(first_row, jnp.int32)
    in_float32 = jax.tree.map(lambda field: field.astype(jnp.float32), tokens)
    tokens = in_float32 if backend.name == "xla" else in_float32._replace(queries=tokens.queries, keys=tokens.keys)
    layer = LayerScan(shape, backend, tokens, pool, first_row)
    outputs, pool = kernels.decode(layer, list_decodes(metadata))
    if not metadata.mixed:
        return outputs, pool
    return kernels.prefill(layer._replace(tokens=tokens._replace(values=outputs), pool=pool), metadata, max_prefills)
