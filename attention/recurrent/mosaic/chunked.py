"""Prefill, which is the scan that chunks.py derives, in two kernels.

The first computes what doesn't depend on the state, for all chunks at once. The second walks each request's chunks in
order. Only a request's own tokens are read: the rest of its last chunk is zeros, which leave the state as it is.
"""

import jax
import jax.numpy as jnp

from ...kernels.pallas import round_up
from ...kernels.warpgroup import Warpgroup
from ...metadata import AttentionMetadata
from ..work import LayerScan, list_chunks, list_prefills
from .prepare import CHUNK_LEN, operand_type, prepare
from .walk import walk

_COPIED_RUN = 8  # 16 bytes


def prefill(
    warpgroup_type: type[Warpgroup], layer: LayerScan, metadata: AttentionMetadata, max_prefills: int
) -> tuple[jax.Array, jax.Array]:
    def as_operand(vectors: jax.Array) -> jax.Array:
        padding = round_up(vectors.shape[2], _COPIED_RUN) - vectors.shape[2]
        return jnp.pad(vectors.astype(operand_type(layer.shape)), [(0, 0), (0, 0), (0, padding)])

    tokens = layer.tokens._replace(queries=as_operand(layer.tokens.queries), keys=as_operand(layer.tokens.keys))
    layer = layer._replace(tokens=tokens)
    prepared = prepare(warpgroup_type, layer, list_chunks(metadata, max_prefills, CHUNK_LEN))
    return walk(warpgroup_type, layer, prepared, list_prefills(metadata, max_prefills))
