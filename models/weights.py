"""Fills a model's weights on the device, one checkpoint tensor at a time, so that no second copy is ever held."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from tqdm.auto import tqdm

from .config import ModelConfig
from .decoder import Decoder
from .family import Family, Source
from .tensor_files import TensorFiles


class Piece(NamedTuple):
    """A checkpoint tensor, and its place in one of the model's weights."""

    name: str  # without the base model's prefix
    shape: tuple[int, ...]  # as it is stored
    transposed: bool
    path: str  # of the weight in the model
    leaf: int  # the weight's index among the model's leaves
    start: tuple[int, ...]


def abstract_model(config: ModelConfig, family: Family | None) -> Any:
    """The model with shapes in place of weights: the built-in decoder, if there is no family."""
    return nnx.eval_shape(lambda: (Decoder if family is None else family.build)(config))


def load_model(shapes: Any, family: Family, files: list[Path], device: jax.Device, progress: bool) -> Any:
    tensors, pieces = TensorFiles(files, family.prefixes), list(pieces_of(shapes, family))
    for piece in pieces:
        tensors.check(piece.name, piece.shape)
    if head := tied_head(shapes, family):
        embedding = next(piece.name for piece in pieces if piece.path == "embedding.weight")
        if head in tensors and not np.array_equal(tensors.read(head), tensors.read(embedding)):
            raise ValueError(
                f"config.json ties the embeddings, but {head} differs from {tensors.stored_name(embedding)}; "
                'to use both, pass hf_overrides={"tie_word_embeddings": False}'
            )
    return _fill(shapes, pieces, lambda piece: tensors.read(piece.name), device, progress)


def random_model(shapes: Any, family: Family, seed: int, device: jax.Device, progress: bool) -> Any:
    seeds = np.random.default_rng(seed % 2**64)

    def draw(piece: Piece) -> jax.Array:
        mean = float(piece.path.endswith(("norm.weight", "norm.scale")) and shapes.config.norm != "rms_plus_one")
        return _random_tensor(jax.device_put(seeds.integers(2**31, dtype=np.int32), device), piece.shape, mean)

    return _fill(shapes, list(pieces_of(shapes, family)), draw, device, progress)


def tied_head(model: Any, family: Family) -> str | None:
    """The name of a tensor that a checkpoint may hold as a copy of the embedding."""
    if isinstance(model, Decoder) and model.head is None and (head := family.sources(model.config).get("head")):
        return f"{head[0].name}.weight"
    return None


def pieces_of(model: Any, family: Family) -> Iterator[Piece]:
    sources = family.sources(model.config)
    for leaf, (keys, weight) in enumerate(
        jax.tree.leaves_with_path(model, lambda node: isinstance(node, nnx.Variable))
    ):
        path = jax.tree_util.keystr(keys, simple=True, separator=".")
        *modules, kind = path.split(".")
        places: list[tuple[tuple[int, ...], int | None]] = [((), None)]  # an index into the stack, and its layer
        if isinstance(model, Decoder) and modules[0] == "blocks":
            places = [((at,), layer) for at, layer in enumerate(model.config.members[int(modules.pop(1))])]
        module = ".".join(modules)
        for index, layer in places:
            whole, row = weight.shape[len(index) :], 0
            for source in sources.get(module, [Source(module)]):
                shape = (source.rows, *whole[1:]) if source.rows else whole
                start = (*index, *(row * (axis == 0) for axis in range(len(whole))))
                name, transposed = f"{source.name.format(layer=layer)}.{kind}", source.transposed and len(shape) == 2
                yield Piece(name.lstrip("."), shape[::-1] if transposed else shape, transposed, path, leaf, start)
                row += math.prod(shape[:1])
            if row != math.prod(whole[:1]):
                raise ValueError(f"the sources of {module} give {row} rows, and its {kind} has shape {whole}")


def place(weight: jax.Array, tensor: np.ndarray | jax.Array, piece: Piece, device: jax.Device) -> jax.Array:
    """Writes the tensor into the weight, which is donated."""
    tensor, start = jax.device_put((tensor, np.array(piece.start, np.int32)), device)
    return _place(weight, tensor, start, piece.transposed)


def compile_place(weight: jax.ShapeDtypeStruct, tensor: jax.ShapeDtypeStruct, piece: Piece) -> None:
    start = jax.ShapeDtypeStruct((weight.ndim,), np.int32, sharding=weight.sharding)
    _place.lower(weight, tensor, start, piece.transposed).compile()


def _fill(
    model: Any, pieces: list[Piece], read: Callable[[Piece], np.ndarray | jax.Array], device: jax.Device, progress: bool
) -> Any:
    shapes, structure = jax.tree.flatten(model)
    weights = [jnp.zeros(shape.shape, shape.dtype, device=device) for shape in shapes]
    total = sum(shape.size for shape in shapes)
    with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, disable=not progress) as bar:
        for piece in pieces:
            # Waiting keeps tensors from piling up in the device's queue.
            weights[piece.leaf] = place(weights[piece.leaf], read(piece), piece, device).block_until_ready()
            bar.update(math.prod(piece.shape))
    return jax.tree.unflatten(structure, weights)


@functools.partial(jax.jit, static_argnames="transposed", donate_argnames="weight")
def _place(weight: jax.Array, tensor: jax.Array, start: jax.Array, transposed: bool) -> jax.Array:
    tensor = (tensor.T if transposed else tensor).astype(weight.dtype)
    return lax.dynamic_update_slice(weight, lax.broadcast_to_rank(tensor, weight.ndim), [*start])


@functools.partial(jax.jit, static_argnames="shape")
def _random_tensor(seed: jax.Array, shape: tuple[int, ...], mean: float) -> jax.Array:
    """Scaled so that activations stay near 1 at any width."""
    return mean + jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -1, 1) * math.prod(shape[-1:]) ** -0.5
