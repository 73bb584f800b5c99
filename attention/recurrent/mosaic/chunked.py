"""Prefill, which is the scan that chunks.py derives, in two kernels.

The first computes what doesn't depend on the state, for all chunks at once. The second walks each request's chunks in
order. Only a request's own tokens are read: the rest of its last chunk is zeros, which leave the state as it is.
"""

import jax
import jax.numpy as jnp

from ...kernels.addressing import CHUNK_BYTES
from ...kernels.warpgroup import Warpgroup
from ...metadata import AttentionMetadata
from ..work import LayerScan, ScanTokens, list_chunks, list_prefills
from .prepare import CHUNK_LEN, operand_type, prepare
from .walk import walk


def prefill(
    warpgroup_type: type[Warpgroup], layer: LayerScan, metadata: AttentionMetadata, max_prefills: int
) -> tuple[jax.Array, jax.Array]:
    dtype = operand_type(layer.shape)
    queries, keys, values, *gates = layer.tokens
    padded = _in_whole_runs(queries.astype(dtype)), _in_whole_runs(keys.astype(dtype)), _in_whole_runs(values)
    layer = layer._replace(tokens=ScanTokens(*padded, *gates))
    prepared = prepare(warpgroup_type, layer, list_chunks(metadata, max_prefills, CHUNK_LEN))
    outputs, pool = walk(warpgroup_type, layer, prepared, list_prefills(metadata, max_prefills))
    return outputs[..., : layer.shape.value_dim], pool


def _in_whole_runs(vectors: jax.Array) -> jax.Array:
    """Pads heads of an unusual size with zeros, since a copy moves 16 bytes at a time."""
    return jnp.pad(vectors, [(0, 0), (0, 0), (0, -vectors.shape[2] % (CHUNK_BYTES // vectors.dtype.itemsize))])
