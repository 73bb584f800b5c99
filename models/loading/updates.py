"""Matches new weights to a model's, by NNX path or by checkpoint name, without reading their values."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental.layout import Format, Layout

from ..family import UNUSED_TENSORS, Family
from ..layers.quantized import QuantizedWeight, scheme_of
from ..model import declared_weights, named_weights
from ..quantization.quantize import quantize_fp8
from .layout import Piece, WeightLayout, own_copy
from .matching import embedding_piece, tied_head
from .pieces import pieces_of, single_expert_pieces
from .pooler_weights import pooler_pieces
from .quantized.writes import runs_in, writes_for, written_pieces


class Update(NamedTuple):
    leaf: int
    tensor: Any  # a JAX or NumPy array; with a piece, it may be a function that reads one
    piece: Piece | None  # None: it is the whole of that leaf

    def targets(self, layout: WeightLayout) -> list[tuple[int, Piece | None]]:
        """Each leaf that it writes to, with the piece or None for all of it."""
        if self.piece is None:
            return [(self.leaf, None)]
        return [(one.leaf, one) for one in written_pieces(layout.weights[self.leaf], self.piece)]

    def by_leaf(self, layout: WeightLayout) -> Iterator["Update"]:
        """A quantized weight has several. Its tensor is quantized only now, so that one is held at a time."""
        source = self.tensor() if callable(self.tensor) else self.tensor
        source = own_copy(source) if source is self.tensor and isinstance(source, np.ndarray) else _row_major(source)
        if self.piece is None:
            yield self._replace(tensor=source)
            return
        for piece, tensor in writes_for(layout.weights[self.leaf], self.piece, source, layout.device):
            yield Update(piece.leaf, tensor, None if piece.fills(layout.leaves[piece.leaf]) else piece)


def read_updates(weights: Any, shapes: Any, family: Family | None) -> list[Update]:
    """Raises if any name, shape or type is wrong. `family` is None for a model that no checkpoint names."""
    if not isinstance(weights, Mapping | nnx.Module):
        kinds = "NNX state, a mapping of checkpoint names to arrays, or a folder"
        raise TypeError(f"weights must be {kinds}, not {weights!r:.80}")
    leaves = jax.tree.leaves(shapes)
    given = _by_name(weights)
    by_path = {path: leaf for leaf, path in enumerate(named_weights(shapes))}
    bare_name = str if family is None else family.bare_name
    quantized = {leaf: weight for leaf, weight in declared_weights(shapes).values() if scheme_of(weight)}
    pieces = {}
    is_flat = isinstance(weights, Mapping) and not any(isinstance(value, Mapping) for value in weights.values())
    if family is not None and is_flat:
        pieces = {piece.name: piece for piece in (*pieces_of(shapes, family), *pooler_pieces(shapes))}
        pieces |= {single.name: single for piece in pieces.values() for single in single_expert_pieces(piece)}
        if head := tied_head(shapes, family):
            embedding = embedding_piece(pieces.values())
            pieces[head] = embedding
            if any(bare_name(name) == embedding.name for name, _ in given):
                given = [(name, tensor) for name, tensor in given if bare_name(name) != head]

    whole_pieces = {piece.path: piece for piece in _whole_quantized_pieces(shapes)}
    updates: dict[tuple[int, Piece | None], Update] = {}
    for name, tensor in given:
        piece = pieces.get(bare_name(name)) or whole_pieces.get(name)
        if piece is None and name not in by_path:
            if re.search(UNUSED_TENSORS, name) if family is None else family.is_unused(name, shapes.config):
                continue
            if ".adapter.pairs." in name:
                raise ValueError(f"weights has {name!r}, which is an adapter's; give its model to load_adapter")
            raise ValueError(
                f"weights has {name!r}, which this model has not; its names are like {next(iter(pieces or by_path))!r}"
            )
        leaf = by_path[name] if piece is None else piece.leaf
        if piece is not None and leaf in quantized:
            _check_quantizable(name, tensor, piece, quantized[leaf])
        else:
            _check_tensor(name, tensor, leaves[leaf].shape if piece is None else piece.shape, leaves[leaf].dtype)
            if piece is not None and piece.fills(leaves[leaf]):
                piece = None
        if (leaf, piece) in updates:
            raise ValueError(f"weights has {name!r} twice, under different names")
        updates[leaf, piece] = Update(leaf, tensor, piece)
    return sorted(updates.values(), key=lambda update: update.piece is not None)


def compile_updates(layout: WeightLayout, family: Family | None) -> None:
    """The small programs that convert, quantize and place weights which come in the model's type or in float32."""
    pieces = [*(() if family is None else pieces_of(layout.shapes, family)), *_whole_quantized_pieces(layout.shapes)]
    pieces += pooler_pieces(layout.shapes)
    written = []
    for piece in {(one.leaf, one.shape, one.start[1:]): one for one in pieces}.values():
        weight = layout.weights[piece.leaf]
        scheme = scheme_of(weight)
        if scheme is not None and scheme.kind != "fp8":
            continue
        written += written_pieces(weight, piece)
        if scheme is not None:
            for dtype in {weight.dtype, np.dtype(np.float32)}:
                quantize_fp8.compile(layout.on_device(piece.model_shape, dtype), scheme)
    layout.compile_updates(written)


def _row_major(tensor: Any) -> Any:
    """Programs are compiled for the usual layout, which a transposed array from DLPack doesn't have."""
    usual = tuple(range(len(tensor.shape)))
    is_on_device = isinstance(tensor, jax.Array) and not jnp.issubdtype(tensor.dtype, jax.dtypes.prng_key)
    if not is_on_device or tensor.format.layout.major_to_minor == usual:
        return tensor
    return jax.device_put(tensor, Format(Layout(usual), tensor.sharding))


def _whole_quantized_pieces(shapes: Any) -> Iterator[Piece]:
    """Where the NNX state of the same model without quantization has its arrays."""
    for path, (leaf, weight) in declared_weights(shapes).items():
        if scheme_of(weight) is not None:
            yield Piece(path, weight.shape, transposed=False, path=path, leaf=leaf, start=(0,) * len(weight.shape))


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


def _check_quantizable(name: str, tensor: Any, piece: Piece, weight: QuantizedWeight) -> None:
    _check_tensor(name, tensor, piece.shape, weight.dtype)
    scheme = weight.spec.scheme
    if scheme.kind != "fp8" and not all(run.is_plain for run in runs_in(weight, piece)):
        raise ValueError(
            f"weights has {name!r}, which this model keeps in {scheme.kind}, and an update can only quantize to FP8; "
            "load the 16-bit checkpoint with quantization='fp8', or use an adapter"
        )
    if tensor.dtype.itemsize == 1:
        raise TypeError(f"weights[{name!r}] has type {tensor.dtype} and so lacks its scales; give 16 bits or more")


def _check_tensor(name: str, tensor: Any, shape: tuple[int, ...], dtype: Any) -> None:
    if not isinstance(tensor, jax.Array | np.ndarray) or isinstance(tensor, jax.core.Tracer):
        raise TypeError(f"weights[{name!r}] must be a JAX or NumPy array, outside any jit, not {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"weights[{name!r}] has shape {tensor.shape}, and the model needs {shape}")
    if tensor.dtype != dtype and np.dtype(dtype).itemsize == 1:
        raise TypeError(f"weights[{name!r}] has type {tensor.dtype}, and these quantized values must have {dtype}")
    if tensor.dtype != dtype and not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise TypeError(f"weights[{name!r}] has type {tensor.dtype}; it must be a floating-point type")
    if isinstance(tensor, jax.Array) and tensor.is_deleted():
        raise ValueError(f"weights[{name!r}] was donated to a jitted function or deleted; give its successor")
