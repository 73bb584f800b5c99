"""Fills a model's weights on the device, one checkpoint tensor at a time, so that no second copy is ever held."""

import functools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from ... import interrupts
from ..config import ModelConfig
from ..decoder import Decoder
from ..family import Family, Source
from ..layers.axes import EXPERTS, Axis, axes_by_path
from ..layers.quantized import QuantizedVariable, scheme_of
from ..model import declared_weights
from ..quantization.array import QuantizedArray
from ..quantization.cache_scales import cache_scales
from ..quantization.config import QuantizationConfig
from ..quantization.quantize import random_4bit
from ..quantization.stored import StoredMatrix, find_matrix
from ..quantization.writes import writes_for
from .experts import as_stored
from .layout import Piece, Tensor, WeightLayout
from .matching import match_pieces, open_tensors

_OTHER_SCALES = ("layer_scalar", "router.scale", "per_expert_scale", "delta.norm.weight")


def abstract_model(config: ModelConfig, family: Family | None) -> Any:
    """The model with shapes in place of weights: the built-in decoder, if there is no family."""
    return nnx.eval_shape(lambda: (Decoder if family is None else family.build)(config))


def load_weights(
    layout: WeightLayout,
    family: Family,
    files: list[Path],
    progress: bool,
    quantization: QuantizationConfig | None = None,
) -> list[jax.Array]:
    tensors = open_tensors(files, family)
    matrices = stored_pieces(layout.shapes, family, quantization, tensors)
    pieces = match_pieces(tensors, matrices, layout.shapes, family)
    scales = dict(cache_scales(layout.shapes, family, tensors))

    def read(piece: Piece) -> Tensor | QuantizedArray:
        if piece in scales:
            return scales[piece]
        matrix = matrices[piece]
        return tensors.read(piece.name) if matrix is None else matrix.read(tensors, layout.device)

    return _fill(layout, [*pieces, *scales], read, progress)


def stored_pieces(
    shapes: Any, family: Family, quantization: QuantizationConfig | None, names: Container[str]
) -> dict[Piece, StoredMatrix | None]:
    """The model's pieces as a checkpoint with these tensors has them, with None for one that isn't quantized."""

    def find(piece: Piece) -> StoredMatrix | None:
        return None if quantization is None else find_matrix(piece, quantization, family, names)

    pieces = as_stored(pieces_of(shapes, family), lambda piece: piece.name in names or find(piece) is not None)
    return {piece: find(piece) for piece in pieces}


def random_weights(layout: WeightLayout, family: Family, seed: int, progress: bool) -> list[jax.Array]:
    shapes = layout.shapes
    device = layout.device
    seeds = np.random.default_rng(seed % 2**64)
    scales = dict(cache_scales(shapes, family, tensors=None))

    def draw(piece: Piece) -> Tensor | QuantizedArray:
        if piece in scales:
            return scales[piece]
        own_seed = jax.device_put(seeds.integers(2**31, dtype=np.int32), device)
        weight = layout.weights[piece.leaf]
        if (scheme := scheme_of(weight)) is not None and scheme.bits == 4:
            return random_4bit(own_seed, scheme, piece.model_shape, weight.dtype)
        is_scale = piece.path.endswith(("norm.weight", "norm.scale")) and shapes.config.norm != "rms_plus_one"
        mean = 1.0 if is_scale or piece.path.endswith(_OTHER_SCALES) else 0.0
        return _random_tensor(own_seed, piece.shape, mean)

    return _fill(layout, [*pieces_of(shapes, family), *scales], draw, progress)


def pieces_of(model: Any, family: Family) -> Iterator[Piece]:
    sources = family.sources(model.config)
    weight_axes = axes_by_path(model)
    for path, (leaf, weight) in declared_weights(model).items():
        *modules, parameter = path.split(".")
        if isinstance(weight, QuantizedVariable):  # a cache's scale, which checkpoints name in several ways
            continue
        layers: Sequence[int | None] = [None]
        if is_stacked := isinstance(model, Decoder) and modules[0] == "blocks":
            layers = model.config.stacks.members[int(modules.pop(1))]
        module = ".".join(modules)
        whole = weight.shape[1:] if is_stacked else weight.shape
        parts = weight_axes[path][0] if path in weight_axes else ()
        own_sources = sources.get(module, [Source(module)])
        shapes = _source_shapes(own_sources, whole, parts)
        if (num_rows := sum(map(_num_rows, shapes))) != _num_rows(whole):
            raise ValueError(f"the sources of {module} give {num_rows} rows, and its {parameter} has shape {whole}")
        holds_experts = any(part.name == EXPERTS for part in parts)
        is_oss_layout = holds_experts and family.interleaves_experts
        interleaved = is_oss_layout and len(weight_axes[path][1]) == 2

        for index, layer in enumerate(layers):
            first_row = 0
            for source, shape in zip(own_sources, shapes, strict=True):
                start = tuple(first_row if axis == 0 else 0 for axis in range(len(whole)))
                transposed = len(shape) == 3 if is_oss_layout else source.transposed and len(shape) == 2
                yield Piece(
                    name=f"{source.name.format(layer=layer)}.{parameter}".lstrip("."),
                    shape=(*shape[:-2], shape[-1], shape[-2]) if transposed else shape,
                    transposed=transposed,
                    path=path,
                    leaf=leaf,
                    start=(index, *start) if is_stacked else start,
                    interleaved=interleaved,
                )
                first_row += _num_rows(shape)


def _source_shapes(sources: Sequence[Source], whole: tuple[int, ...], parts: Axis) -> list[tuple[int, ...]]:
    """`parts` are those of the weight's rows."""
    rows = [source.rows for source in sources]
    if len(sources) == len(parts):
        rows = [count or part.size for count, part in zip(rows, parts, strict=True)]
    return [(count, *whole[1:]) if count else whole for count in rows]


def _num_rows(shape: tuple[int, ...]) -> int:
    return shape[0] if shape else 1


def _fill(
    layout: WeightLayout, pieces: list[Piece], read: Callable[[Piece], Tensor | QuantizedArray], progress: bool
) -> list[jax.Array]:
    weights = list(map(layout.zeros, range(len(layout.leaves))))
    total = sum(math.prod(piece.shape) for piece in pieces)
    with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, disable=not progress) as bar:
        for piece in pieces:
            for own, tensor in writes_for(layout.weights[piece.leaf], piece, read(piece), layout.device):
                # Waiting keeps tensors from piling up in the device's queue.
                weights[own.leaf] = layout.place(weights[own.leaf], tensor, own).block_until_ready()
            bar.update(math.prod(piece.shape))
            interrupts.deliver()
    return weights


@functools.partial(jax.jit, static_argnames="shape")
def _random_tensor(seed: jax.Array, shape: tuple[int, ...], mean: float) -> jax.Array:
    """Scaled so that activations stay near 1 at any width."""
    return mean + jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -1, 1) * math.prod(shape[-1:]) ** -0.5
