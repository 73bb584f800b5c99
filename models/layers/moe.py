"""The feed-forward parts that are mixtures of experts."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ..context import Context
from .axes import SHARD_AXES, axis
from .experts import Experts, ExpertsSpec
from .linear import Linear
from .mlp import MLPSpec
from .norm import Norm
from .routers import RouterSpec
from .spec import BuildOptions, FeedForwardSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoESpec(FeedForwardSpec):
    name = "moe"

    router: RouterSpec
    experts: ExpertsSpec
    shared: MLPSpec | None = None  # an MLP that every token passes through too; None: there is none
    has_shared_gate: bool = False  # a sigmoid of the token scales what that gives

    def build(self, options: BuildOptions) -> nnx.Module:
        return MoE(self, options)

    def shard(self, num_shards: int) -> Self:
        return self._shard(num_shards, by_expert=False)

    def shard_by_expert(self, num_shards: int) -> Self:
        return self._shard(num_shards, by_expert=True)

    def _shard(self, num_shards: int, by_expert: bool) -> Self:
        shared = None if self.shared is None else self.shared.shard(num_shards)
        return dataclasses.replace(self, experts=self.experts.shard(num_shards, by_expert), shared=shared)


class MoE(nnx.Module):
    def __init__(self, spec: MoESpec, options: BuildOptions) -> None:
        self.num_shards = options.num_shards
        self.router = spec.router.build(options)
        self.experts = Experts(spec.experts, options)
        self.shared = None if spec.shared is None else spec.shared.build(options)
        gate = axis("gate", 1)
        self.shared_gate = (
            Linear(options.hidden_axis, gate, options, is_quantizable=False) if spec.has_shared_gate else None
        )

    def __call__(self, inputs: jax.Array, context: Context) -> jax.Array:
        outputs = self.experts(inputs, self.router(inputs, context.replayed_routing), context)
        if self.shared is not None:
            shared = self.shared(inputs, context, sums_shards=False)  # one all-reduce serves both
            if self.shared_gate is not None:
                shared *= jax.nn.sigmoid(self.shared_gate(inputs).astype(jnp.float32)).astype(shared.dtype)
            outputs += shared
        return _sum_shards(outputs, self.num_shards)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormedMoESpec(MoESpec):
    """Gemma 4's. The experts and the shared MLP each stand between two norms of their own."""

    normalises_inputs = True

    def build(self, options: BuildOptions) -> nnx.Module:
        return NormedMoE(self, options)


class NormedMoE(nnx.Module):
    def __init__(self, spec: NormedMoESpec, options: BuildOptions) -> None:
        assert spec.shared is not None
        self.num_shards = options.num_shards
        self.router = spec.router.build(options)
        self.experts_norm = Norm(options.hidden_axis, options)
        self.experts = Experts(spec.experts, options)
        self.experts_output_norm = Norm(options.hidden_axis, options)
        self.shared_norm = Norm(options.hidden_axis, options)
        self.shared = spec.shared.build(options)
        self.shared_output_norm = Norm(options.hidden_axis, options)

    def __call__(self, hidden: jax.Array, context: Context) -> jax.Array:
        routed = self.experts(self.experts_norm(hidden), self.router(hidden, context.replayed_routing), context)
        shared = self.shared(self.shared_norm(hidden), context)
        return self.experts_output_norm(_sum_shards(routed, self.num_shards)) + self.shared_output_norm(shared)


def _sum_shards(parts: jax.Array, num_shards: int) -> jax.Array:
    return parts if num_shards == 1 else lax.psum(parts, SHARD_AXES)
