"""How the decoder is split among devices.

Each device runs a narrower decoder: some of the heads, some of the MLP and some of the vocabulary. So a fused weight's
shard is no plain slice of it, but a slice of each of its parts.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from ..attention import AttentionConfig
from .config import LayerConfig, ModelConfig
from .decoder import Decoder

_MAX_SHARDS = 256  # in an error's list


class Part(NamedTuple):
    """A run of a weight's rows, in units that can't be cut. Where there are too few, devices share one."""

    units: int
    unit_size: int = 1


class Split(NamedTuple):
    axis: int  # counted from the end, so that it holds for a stack and for one layer
    indices: np.ndarray  # [shards, length] what each device has along that axis; padding repeats the last


class Shards(NamedTuple):
    whole: Any  # the model, with shapes in place of weights
    local: Any  # one device's
    splits: Sequence[Split | None]  # by leaf; None: every device has all of it


def can_split(model: Any, count: int) -> bool:
    config = model.config
    parts = [part for layer in config.groups for part in _heads(layer)]
    return count == 1 or (
        type(model) is Decoder
        and (config.intermediate_size or 0) % count == 0
        and all(layer.num_heads % count == 0 for layer in config.groups)
        and all(part.units % count == 0 or count % part.units == 0 for part in parts)
    )


def shard(model: Any, count: int) -> Shards:
    """`model` has shapes in place of weights."""
    if count == 1:
        return Shards(model, model, [None] * len(jax.tree.leaves(model)))
    if type(model) is not Decoder:
        raise ValueError(f"tensor_parallel_size={count} can't split your own architecture; data_parallel_size works")
    if not can_split(model, count):
        sizes = ", ".join(str(size) for size in range(1, _MAX_SHARDS + 1) if can_split(model, size))
        raise ValueError(f"tensor_parallel_size={count} doesn't divide this model's heads and MLP; these do: {sizes}")
    config = model.config
    narrow = dataclasses.replace(
        config,
        layers=tuple(_narrow(layer, count) for layer in config.layers),
        intermediate_size=config.intermediate_size and config.intermediate_size // count,
        num_shards=count,
    )
    weights = jax.tree.leaves_with_path(model, lambda node: isinstance(node, nnx.Variable))
    paths = [jax.tree_util.keystr(keys, simple=True, separator=".") for keys, _ in weights]
    return Shards(model, nnx.eval_shape(lambda: Decoder(narrow)), [_split(config, path, count) for path in paths])


def _narrow(layer: LayerConfig, count: int) -> LayerConfig:
    heads = layer.num_heads // count
    if isinstance(layer, AttentionConfig):
        return dataclasses.replace(layer, num_heads=heads, num_kv_heads=max(1, layer.num_kv_heads // count))
    groups, sharers = max(1, layer.num_groups // count), max(1, count // layer.num_groups)
    return dataclasses.replace(layer, num_heads=heads, num_groups=groups, shards_per_group=sharers)


def _heads(layer: LayerConfig) -> list[Part]:
    """Queries, keys and values; or a recurrent layer's x, B and C."""
    if isinstance(layer, AttentionConfig):
        return [Part(layer.num_heads, layer.head_dim), *[Part(layer.num_kv_heads, layer.head_dim)] * 2]
    return [Part(layer.num_heads, layer.head_dim), *[Part(layer.num_groups, layer.state_size)] * 2]


def _split(config: ModelConfig, path: str, count: int) -> Split | None:
    if path in ("embedding.weight", "head.weight"):
        padded = np.arange(config.vocab_size + -config.vocab_size % count)
        return Split(-2, np.minimum(padded, config.vocab_size - 1).reshape(count, -1))
    if not path.startswith("blocks."):
        return None
    _, group, name = path.split(".", 2)
    heads, inner = _heads(config.groups[int(group)]), Part(config.intermediate_size or 0)
    per_head = Part(heads[0].units)
    projected = [heads[0], *heads, per_head]  # the gate, the convolution's inputs, and the time step
    axis, parts = {
        "attention.qkv.weight": (-2, heads),
        "attention.qkv.bias": (-1, heads),
        "mlp.up.weight": (-2, [inner] * (1 + config.gated_mlp)),
        "mlp.up.bias": (-1, [inner] * (1 + config.gated_mlp)),
        "mlp.down.weight": (-1, [inner]),
        "mamba.in_proj.weight": (-2, projected),
        "mamba.in_proj.bias": (-1, projected),
        "mamba.conv1d.weight": (-3, heads),
        "mamba.conv1d.bias": (-1, heads),
        **dict.fromkeys(("attention.out.weight", "mamba.out_proj.weight", "mamba.norm.weight"), (-1, heads[:1])),
        **dict.fromkeys(("mamba.A_log", "mamba.dt_bias", "mamba.D"), (-1, [per_head])),
    }.get(name, (0, []))
    runs, start = [], 0
    for units, unit_size in parts:
        firsts = start + np.arange(count) * units // count * unit_size
        runs.append(firsts[:, None] + np.arange(max(1, units // count) * unit_size))
        start += units * unit_size
    return Split(axis, np.concatenate(runs, axis=1)) if runs else None
