"""Joins the loaded adapters to the model, inside a step's programs."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from ...models.layers.adapter import AdapterVectors
from ...models.layers.axes import named_modules
from ...models.layers.linear import LoRAWeights
from ...models.lora.targets import HEADS, LOOKED_UP
from ...models.model import named_weights
from ..distributed.partitions import BY_DEVICE
from .spec import ProgramSpec, Weights

# What adapters add to a matrix or have in place of a vector, by the weight's path and stacked by layer like it.
type LoRAStacks = dict[str, LoRAWeights | jax.Array]
# Each adapter's own embedding table or else the model's, by the table's path and by LoRA index.
type LoRATables = dict[str, tuple[jax.Array, ...]]

HEAD_ARRAYS = {"lora": BY_DEVICE}  # the extra argument of the programs that apply a head


def like_tables(spec: ProgramSpec) -> dict[str, PartitionSpec]:
    """Returns how adapters' embedding tables are split over the mesh, which is like the model's own."""
    paths = named_weights(spec.model(list(spec.partitions)))  # type: ignore[arg-type]
    return {path: partition for path, partition in zip(paths, spec.partitions, strict=True) if path in LOOKED_UP}


def head_arguments(stacks: LoRAStacks) -> list[LoRAStacks]:
    """Returns the arguments for `HEAD_ARRAYS`. An engine without adapters has none."""
    return [{path: stacks[path] for path in HEADS if path in stacks}] if stacks else []


def lora_mask_of(spec: ProgramSpec, lora_indices: jax.Array | None) -> jax.Array | None:
    """Turns [rows] LoRA indices into a [rows, max_loras] mask, in which a row of the base model is all false."""
    return None if lora_indices is None else jax.nn.one_hot(lora_indices, spec.max_loras, dtype=bool)


def attach_adapters(model: nnx.Module, stacks: LoRAStacks, tables: LoRATables, lora_indices: jax.Array) -> None:
    """Puts the adapters in every module but the head, so that they are sliced by layer along with the weights."""
    modules = dict(named_modules(model))
    for path, stack in stacks.items():
        module, _, parameter = path.rpartition(".")
        if not isinstance(stack, LoRAWeights):
            by_layer = jnp.broadcast_to(lora_indices, (*stack.shape[:-1], len(lora_indices)))
            setattr(modules[module], f"adapter_{parameter}", nnx.data(AdapterVectors(stack, by_layer)))
        elif path not in HEADS:
            modules[module].lora = nnx.data(stack)
    for path, by_index in tables.items():
        modules[path.removesuffix(".weight")].adapter_tables = nnx.data(by_index)


def with_head_lora(spec: ProgramSpec, weights: Weights, stacks: LoRAStacks | None) -> Any:
    """Returns the model, for a program that applies only its head. A tied embedding stands for the head there."""
    model = spec.model(weights)
    for path, stack in (stacks or {}).items():
        module = getattr(model, path.removesuffix(".weight"))
        (model.embedding if module is None else module).lora = nnx.data(stack)
    return model
