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

from .config import ModelConfig
from .decoder import Decoder
from .family import Family, Source
from .layout import Layout, Piece, Tensor
from .tensor_files import TensorFiles


def abstract_model(config: ModelConfig, family: Family | None) -> Any:
    """The model with shapes in place of weights: the built-in decoder, if there is no family."""
    return nnx.eval_shape(lambda: (Decoder if family is None else family.build)(config))


def load_weights(layout: Layout, family: Family, files: list[Path], progress: bool) -> list[jax.Array]:
    shapes = layout.shapes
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
    return _fill(layout, pieces, lambda piece: tensors.read(piece.name), progress)


def random_weights(layout: Layout, family: Family, seed: int, progress: bool) -> list[jax.Array]:
    shapes, device, seeds = layout.shapes, layout.device, np.random.default_rng(seed % 2**64)

    def draw(piece: Piece) -> jax.Array:
        mean = float(piece.path.endswith(("norm.weight", "norm.scale")) and shapes.config.norm != "rms_plus_one")
        return _random_tensor(jax.device_put(seeds.integers(2**31, dtype=np.int32), device), piece.shape, mean)

    return _fill(layout, list(pieces_of(shapes, family)), draw, progress)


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


def _fill(layout: Layout, pieces: list[Piece], read: Callable[[Piece], Tensor], progress: bool) -> list[jax.Array]:
    weights, total = list(map(layout.zeros, range(len(layout.leaves)))), sum(leaf.size for leaf in layout.leaves)
    with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, disable=not progress) as bar:
        for piece in pieces:
            # Waiting keeps tensors from piling up in the device's queue.
            weights[piece.leaf] = layout.place(weights[piece.leaf], read(piece), piece).block_until_ready()
            bar.update(math.prod(piece.shape))
    return weights


@functools.partial(jax.jit, static_argnames="shape")
def _random_tensor(seed: jax.Array, shape: tuple[int, ...], mean: float) -> jax.Array:
    """Scaled so that activations stay near 1 at any width."""
    return mean + jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -1, 1) * math.prod(shape[-1:]) ** -0.5
