"""Fills a model's weights on the device, one checkpoint tensor at a time, so that no second copy is ever held."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from ...compilation.stored_jit import stored_jit
from ...utils import interrupts
from ..checkpoint.tensor_files import TensorFiles
from ..config import ModelConfig
from ..decoder import Decoder
from ..family import Family
from ..layers.axes import build_shapes
from ..layers.quantized import scheme_of
from ..quantization.array import QuantizedArray
from ..quantization.config import QuantizationConfig
from ..quantization.quantize import random_4bit
from .layout import Piece, Tensor, WeightLayout
from .matching import match_pieces, open_tensors
from .pieces import pieces_of
from .pooler_weights import pooler_pieces, pooler_readers
from .quantized.cache_scales import cache_scales
from .quantized.stored import stored_pieces
from .quantized.writes import writes_for

_OTHER_SCALES = ("layer_scalar", "router.scale", "per_expert_scale", "delta.norm.weight")


def abstract_model(config: ModelConfig, family: Family | None) -> Any:
    """The model with shapes in place of weights: the built-in decoder, if there is no family."""
    if family is None or family.build is Decoder:
        return build_shapes(Decoder, config)
    return nnx.eval_shape(lambda: family.build(config))


def load_weights(
    layout: WeightLayout,
    family: Family,
    files: list[Path],
    progress: bool,
    quantization: QuantizationConfig | None = None,
) -> list[jax.Array]:
    readers = piece_readers(layout, family, open_tensors(files, family), quantization)
    if (origin := layout.shapes.config.origin) is not None:
        readers |= pooler_readers(layout.shapes, origin.checkpoint)
    return _fill(layout, list(readers), lambda piece: readers[piece](), progress)


def piece_readers(
    layout: WeightLayout, family: Family, tensors: TensorFiles, quantization: QuantizationConfig | None
) -> dict[Piece, Callable[[], Tensor | QuantizedArray]]:
    """For each piece that the checkpoint holds, once all are known to fit."""
    matrices = stored_pieces(layout.shapes, family, quantization, tensors)

    def read(piece: Piece) -> Tensor | QuantizedArray:
        matrix = matrices[piece]
        return tensors.read(piece.name) if matrix is None else matrix.read(tensors, layout.device)

    held = match_pieces(tensors, matrices, layout.shapes, family)
    scales = {piece: values.copy for piece, values in cache_scales(layout.shapes, family, tensors)}
    return {**{piece: functools.partial(read, piece) for piece in held}, **scales}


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
        return _random_tensor(own_seed, mean, piece.shape)

    return _fill(layout, [*pieces_of(shapes, family), *scales, *pooler_pieces(shapes)], draw, progress)


def _fill(
    layout: WeightLayout, pieces: list[Piece], read: Callable[[Piece], Tensor | QuantizedArray], progress: bool
) -> list[jax.Array]:
    total = sum(math.prod(piece.shape) for piece in pieces)

    def writes(bar: tqdm) -> Iterator[tuple[Piece, Tensor]]:
        for piece in pieces:
            yield from writes_for(layout.weights[piece.leaf], piece, read(piece), layout.device)
            bar.update(math.prod(piece.shape))
            interrupts.deliver()

    with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, disable=not progress) as bar:
        return layout.fill(writes(bar))


@stored_jit(static=["shape"])
def _random_tensor(seed: jax.Array, mean: float, shape: tuple[int, ...]) -> jax.Array:
    """Scaled so that activations stay near 1 at any width."""
    return mean + jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -1, 1) * math.prod(shape[-1:]) ** -0.5
