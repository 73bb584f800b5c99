"""Takes a model's weights back to a checkpoint's names and layouts, a layer at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.experimental import multihost_utils

from ..family import Family
from ..layers.quantized import QuantizedWeight
from ..loading.layout import Piece
from ..loading.matching import embedding_piece, quantized_names, tied_head, unwrapped
from ..loading.pieces import as_stored, pieces_of
from ..loading.tensor_files import TensorFiles
from ..model import declared_weights
from ..quantization.array import dequantize


def stored_names(shapes: Any, family: Family) -> dict[Piece, list[str]]:
    """As the model's checkpoint has them, or else as transformers would. A tied embedding may have two."""
    pieces = list(pieces_of(shapes, family))
    origin = shapes.config.origin
    if origin is None or origin.tensors is None:
        prefix = family.prefixes[0] if family.prefixes else ""
        return {piece: [piece.name if piece.name.startswith("lm_head.") else prefix + piece.name] for piece in pieces}
    tensors: TensorFiles = origin.tensors
    pieces = as_stored(pieces, lambda piece: any(name in tensors for name in (piece.name, *quantized_names(piece))))
    names = {piece: [unwrapped(tensors.stored_name(piece.name))] for piece in pieces}
    if (head := tied_head(shapes, family)) is not None and head in tensors:
        embedding = embedding_piece(pieces)
        names[embedding] = [
            *(names[embedding] if embedding.name in tensors else ()),
            unwrapped(tensors.stored_name(head)),
        ]
    return names


def exported_tensors(
    shapes: Any, family: Family, read_leaf: Callable[[int], jax.Array]
) -> Iterator[tuple[str, np.ndarray]]:
    """Quantized weights are widened to the model's type."""
    declared = dict(declared_weights(shapes).values())
    names = stored_names(shapes, family)
    for leaf, pieces in itertools.groupby(names, lambda piece: piece.leaf):
        leaves, structure = jax.tree.flatten(declared[leaf])
        weight = jax.tree.unflatten(structure, [read_leaf(leaf + index) for index in range(len(leaves))])
        for layer, own_pieces in itertools.groupby(pieces, functools.partial(_layer_of, ndim=len(weight.shape))):
            values = to_host(weight[...] if layer is None else _take_layer(weight, layer))
            for piece in own_pieces:
                tensor = _as_stored(values, piece)
                yield from ((name, tensor) for name in names[piece])


def to_host(array: Any) -> np.ndarray:
    """On several hosts, every process must call it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(array, tiled=True))
    return np.array(array)


def _layer_of(piece: Piece, ndim: int) -> int | None:
    """Its index in its stack. None for a weight that isn't stacked."""
    return piece.start[0] if len(piece.shape) < ndim else None


@jax.jit
def _take_layer(weight: Any, layer: int) -> jax.Array:
    if not isinstance(weight, QuantizedWeight):
        return weight[layer]
    values = dequantize(jax.tree.map(lambda stack: stack[layer], weight.array)).astype(weight.dtype)
    if weight.plain_rows is None:
        return values
    return jnp.transpose(weight.join(values.T, weight.plain_rows[layer].T))


def _as_stored(values: np.ndarray, piece: Piece) -> np.ndarray:
    """`values` are one layer's, or those of a whole weight."""
    start = piece.start[len(piece.start) - values.ndim :]
    shape = (1,) * (values.ndim - len(piece.shape)) + piece.model_shape
    index = tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))
    tensor = values[index].reshape(piece.model_shape)
    if piece.transposed:
        tensor = tensor.swapaxes(-1, -2)
    if piece.interleaved:
        tensor = rearrange(tensor, "... (part row) -> ... (row part)", part=2)
    return np.asarray(tensor, order="C")
