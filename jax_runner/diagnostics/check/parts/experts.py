"""Checks the experts' grouped product against the reference, and times it at Qwen3-30B-A3B's sizes."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ....models.matmul import MATMUL, ExpertShape, ExpertWeights, MatmulBackend, apply_experts
from ....models.matmul.samples import swiglu
from ....models.matmul.suite import EXPERT_CASES
from ..worker import CheckTask, Timer, task
from .comparisons import compare_matmul, large_offset, matmul_backends, matmul_trial
from .measuring import capability, kernel_timer, seeded

_LEAST_PADDED = 8  # the smallest bucket on a GPU
_DECODE_CASE = {"decode": EXPERT_CASES["decode"]}


class ExpertWorkload(NamedTuple):
    shape: ExpertShape
    top_k: int
    num_layers: int  # enough that no layer is still in the L2 cache at its next turn
    num_calls: int  # in one program, taking the layers in turn
    decode_sizes: tuple[int, ...]
    prefill_sizes: tuple[int, ...]

    @property
    def cases(self) -> dict[str, int]:
        """Maps each timed batch's name to its number of tokens."""
        sizes = {"decode": self.decode_sizes, "prefill": self.prefill_sizes}
        return {f"{kind} of {size}": size for kind in sizes for size in sizes[kind]}

    def choices(self, num_tokens: int) -> np.ndarray:
        """Returns [calls, tokens, k] experts, chosen uniformly at random."""
        scores = np.random.default_rng(0).random((self.num_calls, num_tokens, self.shape.num_experts))
        return scores.argsort()[..., : self.top_k].astype(np.int32)


_ON_GPU = ExpertWorkload(ExpertShape(128, 2048, 768), 8, 4, 12, decode_sizes=(1, 8, 64), prefill_sizes=(2048, 8192))
_ON_CPU = ExpertWorkload(ExpertShape(4, 64, 64), 2, 2, 2, decode_sizes=(1,), prefill_sizes=(32,))


def expert_workload(capability: str | None) -> ExpertWorkload:
    return _ON_GPU if capability else _ON_CPU


def compare(backend: str) -> Iterator[CheckTask]:
    return compare_matmul([backend], EXPERT_CASES if capability() else _DECODE_CASE)


def compare_in_a_large_stack() -> Iterator[CheckTask]:
    shape = expert_workload(capability()).shape
    yield from compare_matmul(matmul_backends(shape), _DECODE_CASE, "{backend}, past element {offset}", large_offset())
    yield task("trial", matmul_trial, shape)


def time_experts() -> Iterator[CheckTask]:
    workload = expert_workload(capability())
    for name in matmul_backends(workload.shape):
        if name != "xla":  # it waits for the host at every tile
            backend = MATMUL.first_choice(workload.shape, name, capability())
            for case, num_tokens in workload.cases.items():
                yield task(f"{name}, {case}", _time_layer, backend, workload, case, num_tokens)


def _time_layer(backend: MatmulBackend, workload: ExpertWorkload, case: str, num_tokens: int) -> Timer:
    """Times all that follows the router: the sort, both products and the sum."""
    shape = workload.shape
    choices = workload.choices(num_tokens)
    expert_ids = np.pad(choices, [(0, 0), (0, max(0, _LEAST_PADDED - num_tokens)), (0, 0)], constant_values=-1)
    expert_size = 3 * shape.hidden_size * shape.intermediate_size

    def draw() -> tuple[Any, ...]:
        num_stacked = workload.num_layers * shape.num_experts
        up = seeded(1, num_stacked, 2 * shape.intermediate_size, shape.hidden_size, scale=shape.hidden_size**-0.5)
        down = seeded(2, num_stacked, shape.hidden_size, shape.intermediate_size, scale=shape.intermediate_size**-0.5)
        routing_weights = jnp.full(expert_ids.shape[1:], 1 / workload.top_k, jnp.float32)
        weights = ExpertWeights(up, down, None, None, shape.num_experts)
        hidden = seeded(0, expert_ids.shape[1], shape.hidden_size)
        return hidden, jax.device_put(list(expert_ids)), routing_weights, weights

    work: dict[str, Any]
    if num_tokens in workload.decode_sizes:  # each chosen expert's weights count once
        num_chosen = float(np.mean([len(np.unique(ids)) for ids in choices]))
        work = {"num_bytes": num_chosen * expert_size * jnp.dtype(shape.dtype).itemsize}
    else:  # only real rows count
        work = {"flops": 2 * num_tokens * workload.top_k * expert_size}
    program = jax.jit(functools.partial(_run_layers, backend))
    return kernel_timer(program, draw, workload.num_calls, **work, sampled_rows=num_tokens, case=f"experts, {case}")


def _run_layers(
    backend: MatmulBackend,
    hidden: jax.Array,
    expert_ids: list[jax.Array],
    routing_weights: jax.Array,
    weights: ExpertWeights,
) -> list[jax.Array]:
    """Returns the first layer's outputs, and the last hidden states."""
    outputs = []
    for call, ids in enumerate(expert_ids):
        # As in a model, a layer's choices are not known before the last layer's results.
        hidden, ids = lax.optimization_barrier((hidden, ids))
        first_expert = call * weights.num_experts % weights.up.shape[0]
        outputs.append(apply_experts(backend, hidden, ids, routing_weights, weights, swiglu, first_expert))
        hidden += outputs[-1]
    return [outputs[0], hidden]
