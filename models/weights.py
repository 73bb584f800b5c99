"""Fills a model's weights on the device, one checkpoint tensor at a time, so that no second copy is ever held."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from tqdm.auto import tqdm

from .config import ModelConfig
from .decoder import Decoder
from .family import Family
from .tensor_files import TensorFiles


class Piece(NamedTuple):
    """A checkpoint tensor, and its place in one of the model's weights."""

    name: str
    shape: tuple[int, ...]
    leaf: int  # the weight's index among the model's leaves
    start: tuple[int, ...]


def abstract_model(config: ModelConfig) -> Decoder:
    """The model with shapes in place of weights."""
    return nnx.eval_shape(lambda: Decoder(config))


def load_model(config: ModelConfig, family: Family, files: list[Path], device: jax.Device, progress: bool) -> Decoder:
    model, tensors = abstract_model(config), TensorFiles(files)
    pieces = list(_pieces(model, family))
    for piece in pieces:
        tensors.check(piece.name, piece.shape)
    head, embedding = (f"{family.sources(config)[module][0].name}.weight" for module in ("head", "embedding"))
    if config.tied_embeddings and head in tensors and not np.array_equal(tensors.read(head), tensors.read(embedding)):
        raise ValueError(
            f"config.json ties the embeddings, but {head} differs from {embedding}; "
            'to use both, pass hf_overrides={"tie_word_embeddings": False}'
        )
    return _fill(model, pieces, lambda piece: tensors.read(piece.name), device, progress)


def random_model(config: ModelConfig, family: Family, seed: int, device: jax.Device, progress: bool) -> Decoder:
    model, seeds = abstract_model(config), np.random.default_rng(seed % 2**64)

    def draw(piece: Piece) -> jax.Array:
        mean = 1.0 if piece.name.endswith("norm.weight") else 0.0
        return _random_tensor(jax.device_put(seeds.integers(2**31, dtype=np.int32), device), piece.shape, mean)

    return _fill(model, list(_pieces(model, family)), draw, device, progress)


def _pieces(model: Decoder, family: Family) -> Iterator[Piece]:
    sources = family.sources(model.config)
    for leaf, (path, weight) in enumerate(jax.tree.leaves_with_path(model, lambda node: isinstance(node, nnx.Param))):
        module, _, kind = jax.tree_util.keystr(path, simple=True, separator=".").rpartition(".")
        stack_rank = int(module.startswith("blocks."))
        all_rows, *columns = weight.shape[stack_rank:]
        for layer in np.ndindex(weight.shape[:stack_rank]):
            row = 0
            for source in sources[module]:
                name = source.name.format(layer=layer[0] if layer else None)
                rows = source.rows or all_rows
                yield Piece(f"{name}.{kind}", (rows, *columns), leaf, (*layer, row, *(0 for _ in columns)))
                row += rows


def _fill(
    model: Decoder,
    pieces: list[Piece],
    read: Callable[[Piece], np.ndarray | jax.Array],
    device: jax.Device,
    progress: bool,
) -> Decoder:
    shapes, structure = jax.tree.flatten(model)
    weights = [jnp.zeros(shape.shape, shape.dtype, device=device) for shape in shapes]
    total = sum(shape.size for shape in shapes)
    with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, disable=not progress) as bar:
        for piece in pieces:
            tensor, start = jax.device_put((read(piece), np.array(piece.start, np.int32)), device)
            # Waiting keeps tensors from piling up in the device's queue.
            weights[piece.leaf] = _place(weights[piece.leaf], tensor, start).block_until_ready()
            bar.update(math.prod(piece.shape))
    return jax.tree.unflatten(structure, weights)


@functools.partial(jax.jit, donate_argnames="weight")
def _place(weight: jax.Array, tensor: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice(weight, lax.broadcast_to_rank(tensor.astype(weight.dtype), weight.ndim), [*start])


@functools.partial(jax.jit, static_argnames="shape")
def _random_tensor(seed: jax.Array, shape: tuple[int, ...], mean: float) -> jax.Array:
    """Scaled so that activations stay near 1 at any width."""
    return mean + jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -1, 1) * shape[-1] ** -0.5
