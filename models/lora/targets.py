"""The weights of a model that an adapter may change, and the stacks that hold its changes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from ..family import Family
from ..layers.adapter import KEEP_BASE
from ..layers.axes import named_modules
from ..layers.linear import Linear, LoRAWeights
from ..layers.norm import Norm
from ..loading.slices import WeightMap, WeightSlice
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


def lora_projections(weight_map: WeightMap) -> list[WeightSlice]:
    """Returns the slices of the projections that declare that they take LoRA."""
    linears = [(path, module) for path, module in named_modules(weight_map.model) if isinstance(module, Linear)]
    paths = {f"{path}.weight" for path, linear in linears if linear.takes_lora}
    if not (projections := [one for one in weight_map.slices if one.path in paths]):
        raise ValueError("enable_lora needs attention or MLP projections, and this model has none")
    return projections


@dataclasses.dataclass(frozen=True)
class AdapterTargets:
    matrices: Sequence[WeightSlice] = ()  # an adapter may add a product of low rank to these
    vectors: Sequence[WeightSlice] = ()  # norms' weights and biases, which it may replace
    tables: Sequence[WeightSlice] = ()  # embeddings and heads, which it may replace

    @classmethod
    def of(cls, shapes: Any, family: Family | None) -> Self:
        if not shapes.layer_stacks():
            raise ValueError("enable_lora needs the built-in layers; your own architecture has none that take adapters")
        if family is None:
            raise ValueError("enable_lora needs a model from a family, whose checkpoints name its weights")
        weight_map = WeightMap(shapes, family)
        projections = lora_projections(weight_map)
        slices = list(weight_map.slices)
        if head := weight_map.tied_head:
            slices.append(head.embedding._replace(name=head.name, path=HEAD))
        norms = [path for path, module in named_modules(shapes) if isinstance(module, Norm)]
        vectors = {f"{norm}.{parameter}" for norm in norms for parameter in ("weight", "bias")}
        vectors |= {target.path.removesuffix("weight") + "bias" for target in projections}
        return cls(
            matrices=[*projections, *(target for target in slices if target.path in _OTHER_MATRICES)],
            vectors=[target for target in slices if target.path in vectors],
            tables=[target for target in slices if target.path in (*LOOKED_UP, *HEADS, *_HEAD_BIASES)],
        )

    @functools.cached_property
    def leaves(self) -> dict[str, int]:
        """Maps the path of each weight to its index among the model's leaves."""
        return {target.path: target.leaf for target in (*self.matrices, *self.vectors, *self.tables)}

    @functools.cached_property
    def first_rows(self) -> dict[str, tuple[int, ...]]:
        """Maps the path of each matrix to the first rows of the checkpoint's modules that are fused in it."""
        rows: dict[str, set[int]] = {}
        for target in self.matrices:
            rows.setdefault(target.path, set()).add(target.start[-2])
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
        for path in dict.fromkeys(target.path for target in self.vectors):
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
