"""Matches new weights to a model's, by NNX path or by checkpoint name, without reading their values."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..family import UNUSED_TENSORS, Family
from ..model import named_weights
from .experts import single_expert_pieces
from .layout import Piece
from .matching import embedding_piece, tied_head
from .weights import pieces_of


class Update(NamedTuple):
    leaf: int
    tensor: Any  # a JAX or NumPy array
    piece: Piece | None  # None: it is the whole weight


def read_updates(weights: Any, shapes: Any, family: Family | None) -> list[Update]:
    """Raises if any name, shape or type is wrong. `family` is None for a model that no checkpoint names."""
    if not isinstance(weights, Mapping | nnx.Module):
        raise TypeError(f"weights must be NNX state, or a mapping of checkpoint names to arrays, not {weights!r:.80}")
    leaves = jax.tree.leaves(shapes)
    given = _by_name(weights)
    by_path = {path: leaf for leaf, path in enumerate(named_weights(shapes))}
    bare_name = str if family is None else family.bare_name
    pieces = {}
    is_flat = isinstance(weights, Mapping) and not any(isinstance(value, Mapping) for value in weights.values())
    if family is not None and is_flat:
        pieces = {piece.name: piece for piece in pieces_of(shapes, family)}
        pieces |= {single.name: single for piece in pieces.values() for single in single_expert_pieces(piece)}
        if head := tied_head(shapes, family):
            embedding = embedding_piece(pieces.values())
            pieces[head] = embedding
            if any(bare_name(name) == embedding.name for name, _ in given):
                given = [(name, tensor) for name, tensor in given if bare_name(name) != head]

    updates: dict[tuple[int, Piece | None], Update] = {}
    for name, tensor in given:
        piece = pieces.get(bare_name(name))
        if piece is None and name not in by_path:
            if re.search(UNUSED_TENSORS, name) if family is None else family.is_unused(name, shapes.config):
                continue
            raise ValueError(
                f"weights has {name!r}, which this model has not; its names are like {next(iter(pieces or by_path))!r}"
            )
        leaf = by_path[name] if piece is None else piece.leaf
        _check_tensor(name, tensor, leaves[leaf].shape if piece is None else piece.shape, leaves[leaf].dtype)
        if piece is not None and piece.fills(leaves[leaf]):
            piece = None
        if (leaf, piece) in updates:
            raise ValueError(f"weights has {name!r} twice, under different names")
        updates[leaf, piece] = Update(leaf, tensor, piece)
    return sorted(updates.values(), key=lambda update: update.piece is not None)


def _by_name(tree: Any) -> list[tuple[str, Any]]:
    """Anything but a container of weights is a leaf, so that a list or None is refused by its name."""
    if isinstance(tree, nnx.Module):
        tree = named_weights(tree)
    named = []
    for key, value in tree.items():
        name = ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
        if isinstance(value, Mapping):
            named += [(f"{name}.{inner}", leaf) for inner, leaf in _by_name(value)]
        else:
            named.append((name, value.get_raw_value() if isinstance(value, nnx.Variable) else value))
    return named


def _check_tensor(name: str, tensor: Any, shape: tuple[int, ...], dtype: Any) -> None:
    if not isinstance(tensor, jax.Array | np.ndarray) or isinstance(tensor, jax.core.Tracer):
        raise TypeError(f"weights[{name!r}] must be a JAX or NumPy array, outside any jit, not {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"weights[{name!r}] has shape {tensor.shape}, and the model needs {shape}")
    if tensor.dtype != dtype and not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise TypeError(f"weights[{name!r}] has type {tensor.dtype}; it must be a floating-point type")
    if isinstance(tensor, jax.Array) and tensor.is_deleted():
        raise ValueError(f"weights[{name!r}] was donated to a jitted function or deleted; give its successor")
