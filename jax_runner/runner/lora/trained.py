"""Takes an adapter from a trainer's model to the engine's layout, on the device."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from ...engine.params import LoRARequest
from ...models.layers.adapter import TrainableAdapter
from ...models.layers.linear import LoRAWeights, adapters_of
from ...models.model import Model, declared_weights
from ..distributed.partitions import BY_SHARD
from ..distributed.placement import Placement
from ..step.adapters import LoRAStacks
from .stacks import LoRALayout


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedAdapter:
    key: bytes  # it differs at every load, since hashing the weights would take them through the host
    stacks: LoRAStacks = dataclasses.field(repr=False)  # as `load_adapter` takes them
    layout: LoRALayout = dataclasses.field(repr=False)
    num_places: int | None = None  # it has no tables, so any index can hold it


@dataclasses.dataclass(frozen=True)
class TrainedLoRARequest(LoRARequest):
    """A request for an adapter from a trainer's model. It has no path, and holds its weights while it lives."""

    adapter: TrainedAdapter = dataclasses.field(repr=False)


class AdapterPacker:
    """Turns the adapter of a trainer's model into a `LoRARequest` that this engine can serve."""

    def __init__(self, layout: LoRALayout, placement: Placement) -> None:
        self._layout = layout
        self._placement = placement
        self._pack = jax.jit(functools.partial(_pack, layout))
        self._num_loads = 0

    def __call__(self, name: str, model: Model) -> TrainedLoRARequest:
        adapters = adapters_of(model)
        self._check(model, adapters)
        stacks, is_finite = self._pack(self._placement.put(adapters, jax.P()))
        # Other requests multiply the adapter by zero, so a NaN would spoil them too.
        if not jax.device_get(is_finite):
            dtype = self._layout.shards.whole.config.dtype
            raise ValueError(f"the adapter {name!r} is not finite in {dtype}; its training has diverged")
        self._num_loads += 1
        adapter = TrainedAdapter(b"trained %d" % self._num_loads, self._placement.put(stacks, BY_SHARD), self._layout)
        return TrainedLoRARequest(name, self._num_loads, "", adapter)

    def _check(self, model: Model, adapters: dict[str, TrainableAdapter]) -> None:
        if not adapters:
            raise ValueError("the model has no adapter; give load_adapter the model that add_lora returned")
        own = self._layout.shards.whole
        ours = declared_weights(own)
        theirs = declared_weights(model)
        for path, adapter in adapters.items():
            weight = f"{path}.weight"
            is_alike = (
                model.config.architecture == own.config.architecture and model.layer_stacks() == own.layer_stacks()
            )
            if not is_alike or weight not in ours or ours[weight].weight.shape != theirs[weight].weight.shape:
                raise ValueError(f"the adapter of {path} doesn't fit this LLM; call add_lora on its own model")
            if adapter.rank > self._layout.max_rank:
                raise ValueError(
                    f"the adapter has rank {adapter.rank}, above max_lora_rank={self._layout.max_rank}; "
                    f"build the LLM with max_lora_rank={adapter.rank}"
                )


def _pack(layout: LoRALayout, adapters: dict[str, TrainableAdapter]) -> tuple[LoRAStacks, jax.Array]:
    """Returns all shards' stacks end to end, and whether they are finite."""
    num_shards = layout.shards.local.config.num_shards
    stacks: dict[str, Any] = layout.targets.blank_stacks(layout.shards.whole, layout.max_rank, jnp)
    trained = {}
    for module, adapter in adapters.items():
        path = f"{module}.weight"
        rows = layout.targets.first_rows[path]
        trained[path] = LoRAWeights(*adapter.fused(stacks[path].shrink.dtype, rows, layout.max_rank))
    shards = [layout.shard_of(stacks | trained, shard) for shard in range(num_shards)]
    is_finite = jnp.stack([jnp.isfinite(half).all() for half in jax.tree.leaves(trained)]).all()
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *shards), is_finite
