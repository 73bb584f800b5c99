"""Maps a model's weights to the checkpoint tensors that they are made of. Loads, updates, adapters and saves use it."""

import functools
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple, Self

from ..config import ModelConfig
from ..family import Family, Source
from ..layers.axes import EXPERTS, Axis, axes_by_path
from ..layers.quantized import QuantizedVariable
from ..model import declared_weights

# Checkpoints hold a layer's experts in two tensors, or in three for each expert.
_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_POOLER_PATH = "pooler_layers."
# By the kind of a sentence-transformers module, the names that its parameters have in its own file.
POOLER_TENSORS = {
    "dense": {"weight": "linear.weight", "bias": "linear.bias", "residual": "residual.weight"},
    "layer_norm": {"weight": "norm.weight", "bias": "norm.bias"},
}


class WeightSlice(NamedTuple):
    """The part of one of the model's weights that one checkpoint tensor fills.

    Layer 1's `k_proj.weight` is a slice of `blocks.0.attention.qkv.weight`, and starts at (1, rows of queries, 0).
    """

    name: str  # the tensor's bare name, which lacks the base model's prefix
    shape: tuple[int, ...]  # as it is stored
    path: str  # of the weight in the model
    leaf: int  # the weight's index among the model's leaves; of a quantized one, that of its first array
    start: tuple[int, ...]
    transposed: bool = False  # the tensor has its last two axes the other way round
    interleaved: bool = False  # along the tensor's last axis, the weight's two parts alternate

    @classmethod
    def whole(cls, name: str, path: str, leaf: int, weight: Any) -> Self:
        return cls(name, weight.shape, path, leaf, start=(0,) * len(weight.shape))

    @property
    def model_shape(self) -> tuple[int, ...]:
        return _transposed(self.shape) if self.transposed else self.shape

    @property
    def module(self) -> str:
        """The bare name of the checkpoint's module that holds the tensor."""
        return self.name.rpartition(".")[0]

    def in_model_order(self) -> Self:
        """Returns the slice for the same tensor once it is arranged as the model has it."""
        return self._replace(shape=self.model_shape, transposed=False, interleaved=False)

    def ranges(self, ndim: int) -> tuple[slice, ...]:
        """Returns the slice's place in the last `ndim` axes of its weight, as an index for NumPy."""
        shape = (1,) * (ndim - len(self.shape)) + self.model_shape
        starts = self.start[len(self.start) - ndim :]
        return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))

    def fills(self, weight: Any) -> bool:
        return self.shape == weight.shape and not self.transposed and not self.interleaved

    def is_quantized_in(self, names: Container[str]) -> bool:
        """Returns whether a checkpoint with these tensors has this one packed, under another name."""
        packed = f"{self.name}_packed", f"{self.name}_blocks", f"{self.name.removesuffix('.weight')}.qweight"
        return any(name in names for name in packed)

    def by_expert(self) -> Iterator[Self]:
        """Yields a slice for each expert's matrices, if this one holds all the experts of a layer."""
        parts = _EXPERT_PARTS.get(self.name.rpartition(".")[2])
        if parts is None or len(self.shape) != 3 or self.transposed:
            return
        num_experts, rows, columns = self.shape
        part_rows = rows // len(parts)
        for expert in range(num_experts):
            for index, part in enumerate(parts):
                name = f"{self.module}.{expert}.{part}.weight"
                start = self.start[0], expert, index * part_rows, 0
                yield self._replace(name=name, shape=(part_rows, columns), start=start)


class TiedHead(NamedTuple):
    name: str  # a checkpoint may hold this tensor beside the embedding's, or in its place
    embedding: WeightSlice


class WeightMap:
    """The slices of a model's weights, from what its modules declare and what its family calls them."""

    def __init__(self, model: Any, family: Family) -> None:
        self.model = model  # it may have shapes in place of weights
        self.family = family
        self.slices: list[WeightSlice] = []  # those of the checkpoint's main files, in the order of the leaves
        self.pooler_slices: list[WeightSlice] = []  # each is named by its module's folder, as "2_Dense/linear.weight"
        self._sources = family.sources(model.config)
        self._axes = axes_by_path(model)
        self._stacks = model.layer_stacks()
        pooler_layers = () if model.config.pooler is None else model.config.pooler.layers
        for path, (leaf, weight) in declared_weights(model).items():
            if pooler_layers and path.startswith(_POOLER_PATH):
                index, parameter = path.removeprefix(_POOLER_PATH).split(".")
                layer = pooler_layers[int(index)]
                name = f"{layer.folder}/{POOLER_TENSORS[layer.kind][parameter]}"
                self.pooler_slices.append(WeightSlice.whole(name, path, leaf, weight))
            elif not isinstance(weight, QuantizedVariable):  # that is a cache's scale, which has several names
                self.slices += self._slices_of(path, leaf, weight.shape)

    @functools.cached_property
    def embedding(self) -> WeightSlice | None:
        """The table of tokens. None if the family's `sources` don't say which tensor that is."""
        name, _ = embedding_and_head(self.model.config, self.family)
        return next((one for one in self.slices if one.name == name), None)

    @functools.cached_property
    def tied_head(self) -> TiedHead | None:
        """The head's name and the embedding, if the model ties the two and the family's `sources` name both."""
        config = self.model.config
        _, head = embedding_and_head(config, self.family)
        if not (config.generates and config.tied_embeddings and head and self.embedding):
            return None
        return None if any(one.name == head for one in self.slices) else TiedHead(head, self.embedding)

    @functools.cached_property
    def by_name(self) -> dict[str, WeightSlice]:
        """Every slice by its bare name, with the experts in both of the ways that they may be stored."""
        singles = (single for one in self.slices for single in one.by_expert())
        slices = {one.name: one for one in (*self.slices, *self.pooler_slices, *singles)}
        return slices if self.tied_head is None else slices | {self.tied_head.name: self.tied_head.embedding}

    def as_stored(self, names: Container[str]) -> list[WeightSlice]:
        """Returns `slices`, with the experts together or one by one, as a checkpoint with these tensors has them."""

        def is_held(one: WeightSlice) -> bool:
            return one.name in names or one.is_quantized_in(names)

        stored = []
        for one in self.slices:
            singles = [] if is_held(one) else list(one.by_expert())
            stored += singles if any(map(is_held, singles)) else [one]
        return stored

    def _slices_of(self, path: str, leaf: int, weight_shape: tuple[int, ...]) -> Iterator[WeightSlice]:
        """Yields a weight's slices: one for each of its module's sources, in each layer of its stack."""
        module, _, parameter = path.rpartition(".")
        layers: Sequence[int | None] = [None]
        whole = weight_shape
        if stack := next((stack for stack in self._stacks if path.startswith(f"{stack}.")), None):
            module = stack.rpartition(".")[0] + module.removeprefix(stack)  # `sources` leave out the stack's index
            layers = self._stacks[stack]
            whole = weight_shape[1:]
        parts = self._axes[path][0] if path in self._axes else ()
        sources = self._sources.get(module, [Source(module)])
        shapes = _source_shapes(sources, whole, parts)
        if (num_rows := sum(map(_num_rows, shapes))) != _num_rows(whole):
            raise ValueError(f"the sources of {module} give {num_rows} rows, and its {parameter} has shape {whole}")
        is_oss_layout = self.family.interleaves_experts and any(part.name == EXPERTS for part in parts)

        for index, layer in enumerate(layers):
            first_row = 0
            for source, shape in zip(sources, shapes, strict=True):
                start = tuple(first_row if axis == 0 else 0 for axis in range(len(whole)))
                transposed = len(shape) == 3 if is_oss_layout else source.transposed and len(shape) == 2
                first_row += _num_rows(shape)
                if parameter == "bias" and not source.has_bias:
                    continue
                yield WeightSlice(
                    name=f"{source.name.format(layer=layer)}.{parameter}".lstrip("."),
                    shape=_transposed(shape) if transposed else shape,
                    path=path,
                    leaf=leaf,
                    start=(index, *start) if stack else start,
                    transposed=transposed,
                    interleaved=is_oss_layout and len(self._axes[path][1]) == 2,
                )


def embedding_and_head(config: ModelConfig, family: Family) -> tuple[str, str | None]:
    """Returns the bare names of these two tensors. The head's is None if the family's `sources` don't name it."""
    sources = family.sources(config)
    [embedding, *_] = sources.get("embedding", [Source("embedding")])
    return f"{embedding.name}.weight", f"{sources['head'][0].name}.weight" if sources.get("head") else None


def _source_shapes(sources: Sequence[Source], whole: tuple[int, ...], parts: Axis) -> list[tuple[int, ...]]:
    """Divides a weight's rows among its sources. `parts` are the runs of rows that its module declares."""
    rows = [source.rows for source in sources]
    if len(sources) == len(parts):
        rows = [count or part.size for count, part in zip(rows, parts, strict=True)]
    return [(count, *whole[1:]) if count else whole for count in rows]


def _num_rows(shape: tuple[int, ...]) -> int:
    return shape[0] if shape else 1


def _transposed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], shape[-1], shape[-2]
