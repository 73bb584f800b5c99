"""A tensor's way from its file to the device, in two calls.

`plan_model` comes first. It turns a config into the abstract model, which has shapes in place of weights. From that
alone, the engine sizes its memory and starts to compile. `load_weights` then fills the weights, one tensor at a time,
so that no second copy of the model is ever held.

A weight is often made of many tensors. `qkv`, of [layers, rows, hidden], holds every layer's q_proj, k_proj and v_proj.
The part of a weight that one tensor fills is a `WeightSlice`. A load has these steps:

1. `WeightMap` (slices.py) lists the model's slices, each with its tensor's name and shape.
2. `LoadPlan` (matching.py) finds those tensors in the files' headers, and raises if any is missing or doesn't fit.
3. `LoadPlan.read` reads one tensor from its file.
4. `writes_for` (quantized_writes.py) passes a plain tensor on, and splits a quantized one into its arrays.
5. `WeightLayout.fill` (layout.py) transposes and casts each of those, and copies it to its slice on the device.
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

# Random weights with these endings lie around 1, as those of norms do.
_OTHER_SCALES = ("layer_scalar", "router.scale", "per_expert_scale", "delta.norm.weight")


def plan_model(
    config: ModelConfig,
    family: Family,
    stored_quantization: QuantizationConfig | None,  # as config.json has it
    checkpoint: Checkpoint | None = None,  # None: there are no tensors to look at
    quantization: str | None = None,  # as the user asks for it
    kv_cache_dtype: str = "auto",
) -> Any:
    """Returns the abstract model that a checkpoint will fill."""
    if checkpoint is not None:
        config = with_stored_head(config, family, checkpoint)
    shapes = abstract_model(config, family)
    planned = with_quantization(shapes, family, stored_quantization, checkpoint, quantization, kv_cache_dtype)
    if reason := missing_pooler_reason(shapes):
        if not config.generates:
            raise ValueError(reason)
        logger.warning("this model can't embed, and only generates: %s", reason)
        planned = dataclasses.replace(planned, pooler=None)
    # A quantized model is built again. Its plan needs the plain model's weights, and may put layers in other stacks.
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
    stored_quantization: QuantizationConfig | None = None,  # as config.json has it
) -> list[jax.Array]:
    """Returns the arrays of the abstract model `layout.shapes`, in its pytree's order, filled from the checkpoint."""
    plan = LoadPlan(WeightMap(layout.shapes, family), checkpoint, stored_quantization)
    weights = _fill(layout, plan.slices, lambda one: plan.read(one, layout.device), progress)
    if (origin := layout.shapes.config.origin) is not None:
        origin.note_load(plan)  # so that a save has the same names, and the tensors that the model doesn't use
    checkpoint.check_unchanged()  # a file that changed meanwhile may be from another save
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
            yield from writes_for(layout.weights[weight_slice.leaf], weight_slice, read(weight_slice), layout.device)
            bar.update(math.prod(weight_slice.shape))
            interrupts.deliver()

    with tqdm(desc="Loading", total=total, unit=" weights", unit_scale=True, disable=not progress) as bar:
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
