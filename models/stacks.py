"""A transformer's layers. Equal ones are stacked in one module."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from .config import ModelConfig
from .context import Context
from .layers.axes import ModuleWithAxes, axis
from .layers.cross_attention import CrossAttention
from .layers.embedding import PerLayerInput
from .layers.norm import Norm
from .layers.quantized import quantize_parameters
from .layers.spec import BuildOptions, LayerSpec


class DecoderLayer(ModuleWithAxes):
    """Its mixer and its feed-forward part are the attributes that their specs name."""

    def __init__(self, spec: LayerSpec, config: ModelConfig, options: BuildOptions) -> None:
        self.spec = spec
        self.residual_scale = config.residual_scale
        self.post_norm = config.post_norm
        self.mixer_norm = Norm(options.hidden_axis, options)
        setattr(self, spec.mixer.name, spec.mixer.build(options))
        self.mixer_output_norm = Norm(options.hidden_axis, options) if config.output_norms else None
        if spec.cross_attention is not None:
            self.cross_norm = Norm(options.hidden_axis, options)
            self.cross_attention = CrossAttention(spec.cross_attention, options)
        if spec.feed_forward is not None:
            self.mlp_norm = None if spec.feed_forward.normalises_inputs else Norm(options.hidden_axis, options)
            setattr(self, spec.feed_forward.name, spec.feed_forward.build(options))
            self.mlp_output_norm = Norm(options.hidden_axis, options) if config.output_norms else None
        self.own_input = None if config.per_layer_inputs is None else PerLayerInput(config.per_layer_inputs, options)
        self.has_scalar = config.layer_scalars
        if self.has_scalar:
            self.layer_scalar = self.declare("layer_scalar", (axis("scalar", 1),), options.dtype, options.stack, fill=1)
        quantize_parameters(self, spec.quantized)

    def __call__(self, hidden: jax.Array, context: Context, layer: int) -> jax.Array:
        mixer = getattr(self, self.spec.mixer.name)
        hidden = self._add(hidden, mixer, (context, layer), self.mixer_norm, self.mixer_output_norm)
        if self.spec.cross_attention is not None:
            hidden = self._add(hidden, self.cross_attention, (context, layer), self.cross_norm, None)
        if self.spec.feed_forward is not None:
            feed_forward = getattr(self, self.spec.feed_forward.name)
            hidden = self._add(hidden, feed_forward, (context,), self.mlp_norm, self.mlp_output_norm)
        if self.own_input is not None and context.per_layer_inputs is not None:
            hidden += self.own_input(hidden, context.per_layer_inputs[context.depth], context)
        return hidden * self.layer_scalar[None] if self.has_scalar else hidden

    def _add(
        self,
        hidden: jax.Array,
        part: Callable[..., jax.Array],
        arguments: tuple[Any, ...],  # after its inputs
        norm: Norm | None,
        output_norm: Norm | None,
    ) -> jax.Array:
        if self.post_norm and norm is not None:
            return norm(hidden + part(hidden, *arguments))
        update = part(hidden if norm is None else norm(hidden), *arguments)
        if output_norm is not None:
            update = output_norm(update)
        return hidden + scaled(update, self.residual_scale)


def build_options(config: ModelConfig) -> BuildOptions:
    return BuildOptions(
        hidden_size=config.hidden_size,
        dtype=config.dtype,
        norm=config.norm,
        norm_eps=config.norm_eps,
        num_shards=config.num_shards,
        has_cache_scales=config.has_cache_scales,
    )


def build_stacks(config: ModelConfig) -> nnx.List:
    options = build_options(config)
    stacks = [
        DecoderLayer(spec, config, dataclasses.replace(options, stack=(len(layers),)))
        for spec, layers in zip(config.stacks.kinds, config.stacks.members, strict=True)
    ]
    return nnx.List(stacks)


def run_stacks(stacks: nnx.List, config: ModelConfig, hidden: jax.Array, context: Context) -> jax.Array:
    """All layers, in order."""
    first_layer = 0
    for spec, run in itertools.groupby(config.layer_specs):
        count = len(list(run))
        hidden = context.repeat(stacks[config.stacks.kinds.index(spec)], first_layer, count, hidden)
        first_layer += count
    return hidden


def scaled(values: jax.Array, scale: float) -> jax.Array:
    return values if scale == 1 else (values.astype(jnp.float32) * scale).astype(values.dtype)
