"""The weights of a model that an adapter may change, and the stacks that hold its changes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from ..decoder import Decoder
from ..family import Family
from ..layers.adapter import KEEP_BASE
from ..layers.axes import named_modules
from ..layers.linear import Linear, LoRAWeights
from ..layers.norm import Norm
from ..loading.layout import Piece
from ..loading.matching import embedding_piece, tied_head
from ..loading.pieces import pieces_of
from ..model import declared_weights

# The paths of the weights outside the blocks.
EMBEDDING = "embedding.weight"
HEAD = "head.weight"  # a tied head has this path here too, with the embedding's leaf
LARGE_TABLES = (EMBEDDING, HEAD)  # they have a row for each token of the vocabulary
LOOKED_UP = (EMBEDDING, "positions.weight", "token_types.weight")
HEADS = (HEAD, "score_dense.weight", "score.weight")
EMBEDDINGS = (*LOOKED_UP, "per_layer_embedding.table.weight")  # PEFT has other names and shapes for their LoRA
_HEAD_BIASES = ("score_dense.bias", "score.bias")
_OTHER_MATRICES = (*EMBEDDINGS, *HEADS, "per_layer_embedding.projection.weight")


def adapted_pieces(shapes: Any, family: Family | None) -> list[Piece]:
    """Returns the projections in the blocks that take LoRA."""
    if family is None or type(shapes) is not Decoder:
        raise ValueError("enable_lora needs the built-in decoder, from a family whose checkpoints name its weights")
    linears = [(path, module) for path, module in named_modules(shapes) if isinstance(module, Linear)]
    paths = {f"{path}.weight" for path, linear in linears if linear.takes_lora}
    if not (pieces := [piece for piece in pieces_of(shapes, family) if piece.path in paths]):
        raise ValueError("enable_lora needs attention or MLP projections, and this model has none")
    return pieces


def module_of(piece: Piece) -> str:
    """Returns the bare name of the checkpoint's module that holds a piece."""
    return piece.name.rpartition(".")[0]


@dataclasses.dataclass(frozen=True)
class AdapterTargets:
    matrices: Sequence[Piece] = ()  # it may add a product of low rank to these
    vectors: Sequence[Piece] = ()  # it may replace these, which are norms' weights and biases
    tables: Sequence[Piece] = ()  # it may replace these, which are looked up or belong to a head

    @classmethod
    def of(cls, shapes: Any, family: Family | None) -> Self:
        projections = adapted_pieces(shapes, family)
        assert family is not None
        pieces = list(pieces_of(shapes, family))
        if head := tied_head(shapes, family):
            pieces.append(embedding_piece(pieces)._replace(name=head, path=HEAD))
        norms = [path for path, module in named_modules(shapes) if isinstance(module, Norm)]
        vectors = {f"{norm}.{parameter}" for norm in norms for parameter in ("weight", "bias")}
        vectors |= {piece.path.removesuffix("weight") + "bias" for piece in projections}
        return cls(
            matrices=[*projections, *(piece for piece in pieces if piece.path in _OTHER_MATRICES)],
            vectors=[piece for piece in pieces if piece.path in vectors],
            tables=[piece for piece in pieces if piece.path in (*LOOKED_UP, *HEADS, *_HEAD_BIASES)],
        )

    @functools.cached_property
    def leaves(self) -> dict[str, int]:
        """Maps the path of each weight to its index among the model's leaves."""
        return {piece.path: piece.leaf for piece in (*self.matrices, *self.vectors, *self.tables)}

    @functools.cached_property
    def first_rows(self) -> dict[str, tuple[int, ...]]:
        """Maps the path of each matrix to the first rows of the checkpoint's modules that are fused in it."""
        rows: dict[str, set[int]] = {}
        for piece in self.matrices:
            rows.setdefault(piece.path, set()).add(piece.start[-2])
        return {path: tuple(sorted(own)) for path, own in rows.items()}

    def stack_shapes(self, model: Any, max_rank: int, num_adapters: int = 1) -> dict[str, Any]:
        """Returns the stacks' shapes by the path of a weight, for the whole model or for one device's."""
        if not self.matrices:
            return {}
        weights = dict(declared_weights(model).values())
        shapes: dict[str, Any] = {}
        for path, first_rows in self.first_rows.items():
            weight = weights[self.leaves[path]]
            *layers, rows, columns = weight.shape
            width = num_adapters * len(first_rows) * max_rank
            shrink: Any = jax.ShapeDtypeStruct((*layers, width, columns), weight.dtype)
            expand: Any = jax.ShapeDtypeStruct((*layers, rows, width), weight.dtype)
            shapes[path] = LoRAWeights(shrink, expand)
        for path in dict.fromkeys(piece.path for piece in self.vectors):
            weight = weights[self.leaves[path]]
            *layers, size = weight.shape
            shapes[path] = jax.ShapeDtypeStruct((*layers, num_adapters * size), weight.dtype)
        return shapes

    def blank_stacks(self, model: Any, max_rank: int, arrays: Any = np) -> dict[str, Any]:
        """Returns the stacks of an adapter that changes nothing. `arrays` is numpy or jax.numpy."""

        def blank(stack: Any) -> Any:
            if isinstance(stack, LoRAWeights):
                return LoRAWeights(*(arrays.zeros(half.shape, half.dtype) for half in stack))
            return arrays.full(stack.shape, KEEP_BASE, stack.dtype)

        return {path: blank(stack) for path, stack in self.stack_shapes(model, max_rank).items()}
