"""Whisper's encoder: two convolutions over a clip's log-mel features, and then bidirectional layers."""

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx

from .config import ModelConfig
from .context import Context
from .layer_loop import run_stacks
from .layers.activations import ACTIVATIONS
from .layers.axes import Axis, ModuleWithAxes, axis
from .layers.linear import Linear, matmul
from .layers.norm import Norm
from .layers.spec import BuildOptions
from .stacks import build_options, build_stacks

FRAMES_PER_POSITION = 2
_KERNEL_SIZE = 3


class FrameConvolution(ModuleWithAxes):
    def __init__(self, in_axis: Axis, stride: int, options: BuildOptions) -> None:
        self.stride = stride
        kernel = axis("kernel", _KERNEL_SIZE)
        self.weight = self.declare("weight", (options.hidden_axis, in_axis, kernel), options.dtype, ())
        self.bias = self.declare("bias", (options.hidden_axis,), options.dtype, ())

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Maps [clips, frames, in] to [clips, frames / stride, hidden], as a product, which needs no cuDNN."""
        num_frames = inputs.shape[1]
        padded = jnp.pad(inputs, [(0, 0), (1, 1), (0, 0)])
        windows = [padded[:, shift : shift + num_frames : self.stride] for shift in range(_KERNEL_SIZE)]
        weight = rearrange(self.weight[...], "out inner kernel -> out (kernel inner)")
        outputs = matmul(jnp.concatenate(windows, axis=2), weight) + self.bias[...][None, None].astype(jnp.float32)
        return ACTIVATIONS["gelu"](outputs).astype(inputs.dtype)


class AudioEncoder(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        options = build_options(config)
        self.conv1 = FrameConvolution(axis("mel", config.num_mel_bins or 0), 1, options)
        self.conv2 = FrameConvolution(options.hidden_axis, FRAMES_PER_POSITION, options)
        self.positions = Linear(options.hidden_axis, axis("positions", config.max_positions or 0), options)
        self.blocks = build_stacks(config)
        self.norm = Norm(options.hidden_axis, options)

    def __call__(self, features: jax.Array, context: Context) -> jax.Array:
        """Maps [clips, frames, mel bins] to [clips * positions, hidden]."""
        hidden = self.conv2(self.conv1(features.astype(self.config.dtype))) + self.positions.weight[...][None]
        hidden = rearrange(hidden, "clip position hidden -> (clip position) hidden")
        return self.norm(run_stacks(self.blocks, hidden, context))
