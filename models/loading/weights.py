"""A tensor's way from its file to the device, in two calls.

`plan_model` comes first. It turns a config into the abstract model, which has shapes in place of weights. From that
alone, the engine sizes its memory and starts to compile. `load_weights` then fills the weights, one tensor at a time,
so that no second copy of the model is ever held:

    file -> Header (checkpoint/tensor_files.py) -> LoadPlan.read (matching.py) -> writes_for (quantized_writes.py)
         -> WeightLayout.fill (layout.py) -> the tensor's WeightSlice (slices.py) of a weight on the device
"""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from ...compilation.stored_jit import stored_jit
from ...utils import interrupts
from ..checkpoint.checkpoint import Checkpoint
from ..config import ModelConfig
from ..family import Family
from ..layers.axes import build_shapes
from ..layers.quantized import scheme_of
from ..quantization.array import QuantizedArray
from ..quantization.config import QuantizationConfig
from ..quantization.quantize import random_4bit
from .layout import Tensor, WeightLayout
from .matching import LoadPlan
from .planning import with_quantization, with_stored_head
from .quantized_tensors import cache_scales
from .quantized_writes import writes_for
from .slices import WeightMap, WeightSlice
from .task import missing_pooler_reason

logger = logging.getLogger("jax_runner")

_OTHER_SCALES = ("layer_scalar", "router.scale", "per_expert_scale", "delta.norm.weight")


def plan_model(
    config: ModelConfig,
    family: Family,
    stored: QuantizationConfig | None,  # as config.json has it
    checkpoint: Checkpoint | None = None,  # None: there are no tensors to look at
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
) -> Any:
    """Returns the abstract model that a checkpoint will fill."""
    if checkpoint is not None:
        config = with_stored_head(config, family, checkpoint)
    shapes = abstract_model(config, family)
    planned = with_quantization(shapes, family, stored, checkpoint, quantization, kv_cache_dtype)
    if reason := missing_pooler_reason(shapes):
        if not config.generates:
            raise ValueError(reason)
        logger.warning("this model can't embed, and only generates: %s", reason)
        planned = dataclasses.replace(planned, pooler=None)
    # Layers that are quantized differently lie in different stacks, so quantizing can't be done in place.
    return shapes if planned == shapes.config else abstract_model(planned, family)


def abstract_model(config: ModelConfig, family: Family | None) -> Any:
    """Builds a model with shapes in place of weights: the family's, or with no family the built-in decoder."""
    build = Family.build if family is None else family.build
    if getattr(build, "declares_weights", False):
        return build_shapes(build, config)
    return nnx.eval_shape(lambda: build(config))


def load_weights(
    layout: WeightLayout,  # where the weights go: one device, or a mesh
    family: Family,
    checkpoint: Checkpoint,
    progress: bool,
    stored: QuantizationConfig | None = None,
) -> list[jax.Array]:
    """Returns the leaves of the abstract model `layout.shapes`, filled from the checkpoint."""
    # The map cuts each weight into slices, one for each tensor: qkv [layers, rows, hidden] has three for each layer.
    weight_map = WeightMap(layout.shapes, family)
    # The plan finds each slice's tensor in the files' headers. Whatever doesn't fit raises here, before any is loaded.
    plan = LoadPlan(weight_map, checkpoint, stored)
    weights = _fill(layout, plan.slices, lambda one: plan.read(one, layout.device), progress)
    if (origin := layout.shapes.config.origin) is not None:
        origin.note_load(plan)  # so that a save has the same names, and the tensors that the model doesn't use
    checkpoint.check_unchanged()  # or its files might be from different saves
    return weights


def _fill(
    layout: WeightLayout,
    slices: list[WeightSlice],
    read: Callable[[WeightSlice], Tensor | QuantizedArray],
    progress: bool,
) -> list[jax.Array]:
    """Reads each slice's tensor in turn, and writes it into weights that start as zeros."""
    total = sum(math.prod(one.shape) for one in slices)

    def writes(bar: tqdm) -> Iterator[tuple[WeightSlice, Tensor]]:
        for weight_slice in slices:
            # A plain tensor passes through. A quantized weight takes a write each for its values, scales and zeros.
            yield from writes_for(layout.weights[weight_slice.leaf], weight_slice, read(weight_slice), layout.device)
            bar.update(math.prod(weight_slice.shape))
            interrupts.deliver()

    with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, disable=not progress) as bar:
        # The layout transposes and casts each tensor, and copies it to its slice's start in the weight.
        return layout.fill(writes(bar))


def random_weights(layout: WeightLayout, family: Family, seed: int, progress: bool) -> list[jax.Array]:
    """Returns leaves as `load_weights` does, with random tensors in place of a checkpoint's."""
    shapes = layout.shapes
    weight_map = WeightMap(shapes, family)
    seeds = np.random.default_rng(seed % 2**64)
    scales = dict(cache_scales(shapes, family, tensors=None))

    def draw(weight_slice: WeightSlice) -> Tensor | QuantizedArray:
        if weight_slice in scales:
            return scales[weight_slice]
        own_seed = jax.device_put(seeds.integers(2**31, dtype=np.int32), layout.device)
        weight = layout.weights[weight_slice.leaf]
        if (scheme := scheme_of(weight)) is not None and scheme.bits == 4:
            return random_4bit(own_seed, scheme, weight_slice.model_shape, weight.dtype)
        is_scale = weight_slice.path.endswith(("norm.weight", "norm.scale")) and shapes.config.norm != "rms_plus_one"
        mean = 1.0 if is_scale or weight_slice.path.endswith(_OTHER_SCALES) else 0.0
        return _random_tensor(own_seed, mean, weight_slice.shape)

    return _fill(layout, [*weight_map.slices, *scales, *weight_map.pooler_slices], draw, progress)


@stored_jit(static=["shape"])
def _random_tensor(seed: jax.Array, mean: float, shape: tuple[int, ...]) -> jax.Array:
    """Returns uniform noise around `mean`, scaled so that activations stay near 1 at any width."""
    return mean + jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -1, 1) * math.prod(shape[-1:]) ** -0.5
