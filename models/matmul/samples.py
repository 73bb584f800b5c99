"""Seeded batches for a layer of experts, with NaN wherever nothing may be read."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...attention.paged.samples import TOLERANCES
from .config import Activation, ExpertShape, MatmulBackend
from .experts import ExpertWeights, apply_experts

FIRST_EXPERT = 1  # the one in front stands for the other layers
_MOST_DRAWN = 1_000_003  # larger weights repeat these values; a prime, so that no two rows are the same


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


class ExpertArrays(NamedTuple):
    """The arguments of `apply_experts`, in NumPy."""

    inputs: np.ndarray
    expert_ids: np.ndarray
    routing_weights: np.ndarray
    weights: ExpertWeights


@dataclasses.dataclass(frozen=True)
class ExpertSample:
    """Of several experts, the last gets no token. Every expert that gets none has weights of NaN."""

    shape: ExpertShape
    num_tokens: int
    top_k: int
    num_padded: int = 0  # tokens at the end, whose rows and routing weights are NaN
    # "skewed": expert 0 gets every token. "remote": about half of the choices are another device's experts.
    routing: Literal["even", "skewed", "remote"] = "even"
    has_bias: bool = False
    seed: int = 0

    @functools.cached_property
    def arrays(self) -> ExpertArrays:
        rng = np.random.default_rng(self.seed)
        expert_ids = self._choose(rng)
        routing_weights = rng.dirichlet(np.ones(self.top_k), self.num_tokens).astype(np.float32)
        inputs = rng.normal(size=(self.num_tokens, self.shape.hidden_size)).astype(jnp.dtype(self.shape.dtype))
        padding = slice(self.num_tokens - self.num_padded, None)
        expert_ids[padding] = -1
        routing_weights[padding] = np.nan
        inputs[padding] = np.nan
        return ExpertArrays(inputs, expert_ids, routing_weights, self._weights(rng, expert_ids))

    def run(self, backend: MatmulBackend, activation: Activation = swiglu, least_elements: int = 0) -> np.ndarray:
        """Experts of zeros go in front of the stack, so that it starts after `least_elements` of `down`."""
        *batch, weights = jax.device_put(self.arrays)
        spare = -(-least_elements // weights.down[0].size)
        if spare:
            weights = jax.tree.map(lambda stack: jnp.pad(stack, [(spare, 0)] + [(0, 0)] * (stack.ndim - 1)), weights)
        outputs = apply_experts(backend, *batch, weights, activation, spare + FIRST_EXPERT)
        return np.asarray(outputs).astype(np.float64)

    def _choose(self, rng: np.random.Generator) -> np.ndarray:
        count = self.shape.num_experts
        ids = np.arange(max(1, count - 1))
        if self.routing == "remote":
            ids = np.concatenate([ids, -1 - ids[::2], count + ids[::2]])
        scores = rng.random((self.num_tokens, len(ids)))
        if self.routing == "skewed":
            scores[:, 0] = -1
        return rng.permuted(ids[scores.argsort(axis=1)[:, : self.top_k]], axis=1).astype(np.int32)

    def _weights(self, rng: np.random.Generator, expert_ids: np.ndarray) -> ExpertWeights:
        count, hidden, inner, dtype = dataclasses.astuple(self.shape)
        is_chosen = np.concatenate([np.zeros(FIRST_EXPERT, bool), np.isin(np.arange(count), expert_ids)])

        def draw(scale: float, *sizes: int) -> Any:
            shape = len(is_chosen), *sizes
            values = rng.normal(scale=scale, size=min(int(np.prod(shape)), _MOST_DRAWN))
            stack = np.resize(values.astype(jnp.dtype(dtype)), shape)
            stack[~is_chosen] = np.nan
            return stack

        return ExpertWeights(
            up=draw(hidden**-0.5, 2 * inner, hidden),
            down=draw(inner**-0.5, hidden, inner),
            up_bias=draw(0.5, 2 * inner) if self.has_bias else None,
            down_bias=draw(0.5, hidden) if self.has_bias else None,
            num_experts=count,
        )


def mismatch(found: np.ndarray, expected: np.ndarray, dtype: str) -> str | None:
    """What differs by more than rounding, or None. A token that reaches no expert must be exactly zero."""
    is_close = np.isclose(found, expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
    is_wrong = np.where(expected.any(axis=1, keepdims=True), ~is_close, found != 0)
    if not is_wrong.any():
        return None
    token, column = np.argwhere(is_wrong)[0]
    values = f"{found[token, column]:.4g}, not {expected[token, column]:.4g}"
    return f"column {column} of token {token} is {values} ({is_wrong.sum()} values differ)"
