"""How the decoder is split among devices.

Each device runs a smaller decoder: some of the heads, some of the MLP and some of the vocabulary. So a fused weight's
shard is no plain slice of it, but a slice of each of its parts. A layer has two all-reduces, one after each part.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..layers.axes import EXPERT_MLP, EXPERTS, SPLIT_AXES, Axis, AxisPart, axes_by_path, build_shapes
from ..model import declared_weights, named_weights

_MAX_SHARDS = 256  # in an error's list


class _Rule(enum.Enum):
    DIVIDE = enum.auto()  # the devices must divide the units
    DIVIDE_OR_COPY = enum.auto()  # where there are fewer units than devices, several devices have the same one
    PAD = enum.auto()  # the last unit is repeated until they divide


type _Rules = Mapping[str, _Rule]  # by logical axis; one that has none isn't split

_RULES = dict.fromkeys(SPLIT_AXES, _Rule.DIVIDE) | {"kv_heads": _Rule.DIVIDE_OR_COPY, "vocab": _Rule.PAD}


class Split(NamedTuple):
    axis: int  # counted from the end, so that it holds for a stack and for one layer
    indices: np.ndarray  # [shards, length] what each device has along that axis


class Shards(NamedTuple):
    whole: Any  # the model, with shapes in place of weights
    local: Any  # one device's model, likewise
    splits: Sequence[Split | None]  # by leaf; None: every device has all of it
    declared_splits: Mapping[int, Split | None]  # of `declared_weights`, by their first leaves; empty on one device


def shard(model: Any, num_shards: int, by_expert: bool = False) -> Shards:
    """Splits a model of shapes among devices. With `by_expert`, each has whole experts, and not a slice of each."""
    if num_shards == 1:
        return Shards(model, model, [None] * len(jax.tree.leaves(model)), {})
    if not model.supports_tensor_parallel:
        raise ValueError(
            f"tensor_parallel_size={num_shards} can't split your own architecture; data_parallel_size works"
        )
    weight_axes = axes_by_path(model)
    rules = _RULES | {EXPERTS if by_expert else EXPERT_MLP: _Rule.DIVIDE}
    parts = {part for axes in weight_axes.values() for parts in axes for part in parts}

    def can_split(count: int) -> bool:
        # Stacks that differ only in their KV heads could become alike, and so one stack.
        is_even = all(_can_split(part, count, rules) for part in parts)
        return is_even and model.config.shard(count, by_expert).stacks.members == model.config.stacks.members

    if not can_split(num_shards):
        sizes = ", ".join(str(size) for size in range(1, _MAX_SHARDS + 1) if can_split(size))
        divided = "heads, MLP and number of experts" if by_expert else "heads and MLP"
        if model.config.quantized is not None:
            divided += ", without cutting a group of its quantized weights"
        raise ValueError(f"tensor_parallel_size={num_shards} doesn't divide this model's {divided}; these do: {sizes}")
    local = build_shapes(type(model), model.config.shard(num_shards, by_expert))
    splits = {path: _split(axes, num_shards, rules) for path, axes in weight_axes.items()}
    declared_splits = {leaf: splits[path] for path, (leaf, _) in declared_weights(model).items()}
    return Shards(model, local, [splits[path] for path in named_weights(model)], declared_splits)


def _can_split(part: AxisPart, num_shards: int, rules: _Rules) -> bool:
    match rules.get(part.name):
        case _Rule.DIVIDE:
            return part.units % num_shards == 0
        case _Rule.DIVIDE_OR_COPY:
            return part.units % num_shards == 0 or num_shards % part.units == 0
        case _:
            return True


def _split(axes: tuple[Axis, ...], num_shards: int, rules: _Rules) -> Split | None:
    """Splits a weight along its first axis that has a rule. Returns None if none has."""
    for position, parts in enumerate(axes, -len(axes)):
        if any(part.name in rules for part in parts):
            runs = []
            start = 0
            for part in parts:
                runs.append(start + _indices(part, num_shards, rules))
                start += part.size
            return Split(position, np.concatenate(runs, axis=1))
    return None


def _indices(part: AxisPart, num_shards: int, rules: _Rules) -> np.ndarray:
    """Returns [shards, length]: the indices that each device has of one part."""
    shards = np.arange(num_shards)[:, None]
    match rules.get(part.name):
        case None:
            return np.tile(np.arange(part.size), (num_shards, 1))
        case _Rule.PAD:
            length = -(-part.units // num_shards) * part.unit_size
            return np.minimum(shards * length + np.arange(length), part.size - 1)
        case _:
            first_units = shards * part.units // num_shards
            length = max(1, part.units // num_shards) * part.unit_size
            return first_units * part.unit_size + np.arange(length)
