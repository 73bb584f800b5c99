"""Fills a model's weights on the device, one checkpoint tensor at a time, so that no second copy is ever held."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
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
from ..model import named_weights
from .checkpoint import Checkpoint
from .experts import as_stored
from .layout import Piece, Tensor, WeightLayout
from .matching import embedding_piece, match_pieces, open_tensors, plain_name, tied_head

logger = logging.getLogger("jax_runner")

_OTHER_SCALES = ("layer_scalar", "router.scale", "per_expert_scale", "delta.norm.weight")


def abstract_model(config: ModelConfig, family: Family | None) -> Any:
    """The model with shapes in place of weights: the built-in decoder, if there is no family."""
    return nnx.eval_shape(lambda: (Decoder if family is None else family.build)(config))


def load_weights(layout: WeightLayout, family: Family, files: list[Path], progress: bool) -> list[jax.Array]:
    tensors = open_tensors(files, family)
    pieces = match_pieces(tensors, as_stored(pieces_of(layout.shapes, family), tensors), layout.shapes, family)
    return _fill(layout, pieces, lambda piece: tensors.read(piece.name), progress)


def with_stored_head(shapes: Any, family: Family, checkpoint: Checkpoint) -> Any:
    """The model, untied if its config ties the embeddings and the checkpoint has a head that differs from them."""
    head = tied_head(shapes, family)
    if head is None:
        return shapes
    # Without a head to compare, the download can wait until the model is known to fit.
    remote_names = checkpoint.remote_tensor_names()
    if remote_names is not None and not any(plain_name(name, family) == head for name in remote_names):
        return shapes
    tensors = open_tensors(checkpoint.weight_files(), family)
    embedding = embedding_piece(pieces_of(shapes, family)).name
    if head not in tensors or embedding not in tensors or tensors.are_equal(head, embedding):
        return shapes
    logger.warning(
        "config.json ties the embeddings, but %s differs from %s; as in transformers, both are used. "
        'Set "tie_word_embeddings" to false to silence this',
        tensors.stored_name(head),
        tensors.stored_name(embedding),
    )
    return abstract_model(dataclasses.replace(shapes.config, tied_embeddings=False), family)


def random_weights(layout: WeightLayout, family: Family, seed: int, progress: bool) -> list[jax.Array]:
    shapes = layout.shapes
    device = layout.device
    seeds = np.random.default_rng(seed % 2**64)

    def draw(piece: Piece) -> jax.Array:
        is_scale = piece.path.endswith(("norm.weight", "norm.scale")) and shapes.config.norm != "rms_plus_one"
        mean = 1.0 if is_scale or piece.path.endswith(_OTHER_SCALES) else 0.0
        return _random_tensor(jax.device_put(seeds.integers(2**31, dtype=np.int32), device), piece.shape, mean)

    return _fill(layout, list(pieces_of(shapes, family)), draw, progress)


def pieces_of(model: Any, family: Family) -> Iterator[Piece]:
    sources = family.sources(model.config)
    weight_axes = axes_by_path(model)
    for leaf, (path, weight) in enumerate(named_weights(model).items()):
        *modules, parameter = path.split(".")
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
    layout: WeightLayout, pieces: list[Piece], read: Callable[[Piece], Tensor], progress: bool
) -> list[jax.Array]:
    weights = list(map(layout.zeros, range(len(layout.leaves))))
    total = sum(math.prod(piece.shape) for piece in pieces)
    with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, disable=not progress) as bar:
        for piece in pieces:
            # Waiting keeps tensors from piling up in the device's queue.
            weights[piece.leaf] = layout.place(weights[piece.leaf], read(piece), piece).block_until_ready()
            bar.update(math.prod(piece.shape))
            interrupts.deliver()
    return weights


@functools.partial(jax.jit, static_argnames="shape")
def _random_tensor(seed: jax.Array, shape: tuple[int, ...], mean: float) -> jax.Array:
    """Scaled so that activations stay near 1 at any width."""
    return mean + jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -1, 1) * math.prod(shape[-1:]) ** -0.5
