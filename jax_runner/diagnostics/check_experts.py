"""Checks the experts' grouped product against the reference, and times it at Qwen3-30B-A3B's sizes."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..models.matmul import ExpertShape, ExpertWeights, MatmulBackend, apply_experts, untried_matmul_backend
from ..models.matmul.backend import BACKENDS
from ..models.matmul.reference import dense_experts
from ..models.matmul.samples import ExpertSample, mismatch, swiglu
from ..models.matmul.selection import objection_to
from ..models.matmul.suite import EXPERT_CASES
from .check import Result
from .measuring import attempt, capability, seconds_per_call, share
from .suite import HUGE_POOL

_LEAST_PADDED = 8  # the smallest bucket on a GPU


class ExpertWorkload(NamedTuple):
    shape: ExpertShape
    top_k: int
    num_layers: int  # enough that no layer is still in the L2 cache at its next turn
    num_calls: int  # in one program, taking the layers in turn
    decode_sizes: tuple[int, ...]
    prefill_sizes: tuple[int, ...]


_ON_GPU = ExpertWorkload(ExpertShape(128, 2048, 768), 8, 4, 12, decode_sizes=(1, 8, 64), prefill_sizes=(2048, 8192))
_ON_CPU = ExpertWorkload(ExpertShape(4, 64, 64), 2, 2, 2, decode_sizes=(1,), prefill_sizes=(32,))


def check_experts(card: Result) -> Iterator[Result]:
    """One backend after another, the preferred one first, in case time runs out."""
    workload = _ON_GPU if capability() else _ON_CPU
    for name in BACKENDS if capability() else ["triton"]:  # the quicker to interpret
        if objection_to(workload.shape, name, capability()):
            continue
        backend = untried_matmul_backend(workload.shape, name, capability())
        for case in EXPERT_CASES if capability() else ["decode"]:
            yield attempt(f"{name}, {case}", _compare, backend, EXPERT_CASES[case], 0)
        elements = HUGE_POOL if capability() else 1
        yield attempt(f"{name}, past element {elements}", _compare, backend, EXPERT_CASES["decode"], elements)
        if name == "xla":
            continue  # it waits for the host at every tile
        for size in workload.decode_sizes:
            yield attempt(f"{name}, decode of {size}", _time_decode, backend, workload, size, card)
        for size in workload.prefill_sizes:
            yield attempt(f"{name}, prefill of {size}", _time_prefill, backend, workload, size, card)


def _compare(backend: MatmulBackend, sample: ExpertSample, least_elements: int) -> Result:
    found = sample.run(backend, least_elements=least_elements)
    return {"error": mismatch(found, dense_experts(sample), sample.shape.dtype)}


def _time_decode(backend: MatmulBackend, workload: ExpertWorkload, num_tokens: int, card: Result) -> Result:
    """The rate counts the chosen experts' weights, each once."""
    expert_ids = _choices(workload, num_tokens)
    seconds = _seconds_per_layer(backend, workload, expert_ids)
    num_chosen = float(np.mean([len(np.unique(ids[:num_tokens])) for ids in expert_ids]))
    expert_bytes = _expert_size(workload.shape) * jnp.dtype(workload.shape.dtype).itemsize
    rate = num_chosen * expert_bytes / seconds / 1e9
    return {"ms": 1e3 * seconds, "gb_per_s": rate, "share_of_copy": share(rate, card, "copy_gb_per_s")}


def _time_prefill(backend: MatmulBackend, workload: ExpertWorkload, num_tokens: int, card: Result) -> Result:
    """The rate counts real rows only."""
    seconds = _seconds_per_layer(backend, workload, _choices(workload, num_tokens))
    rate = 2 * num_tokens * workload.top_k * _expert_size(workload.shape) / seconds / 1e12
    return {"ms": 1e3 * seconds, "tflop_per_s": rate, "share_of_matmul": share(rate, card, "matmul_tflop_per_s")}


def _expert_size(shape: ExpertShape) -> int:
    return 3 * shape.hidden_size * shape.intermediate_size


def _choices(workload: ExpertWorkload, num_tokens: int) -> np.ndarray:
    """[calls, padded tokens, k], uniformly at random."""
    scores = np.random.default_rng(0).random((workload.num_calls, num_tokens, workload.shape.num_experts))
    expert_ids = scores.argsort()[..., : workload.top_k].astype(np.int32)
    return np.pad(expert_ids, [(0, 0), (0, max(0, _LEAST_PADDED - num_tokens)), (0, 0)], constant_values=-1)


def _seconds_per_layer(backend: MatmulBackend, workload: ExpertWorkload, expert_ids: np.ndarray) -> float:
    """Of all that follows the router: the sort, both products and the sum."""
    shape = workload.shape
    inputs = jax.random.normal(jax.random.key(0), (expert_ids.shape[1], shape.hidden_size), shape.dtype)
    routing_weights = jnp.full(expert_ids.shape[1:], 1 / workload.top_k, jnp.float32)
    arguments = inputs, jax.device_put(list(expert_ids)), routing_weights, _weights(shape, workload.num_layers)
    return seconds_per_call(_run_layers, backend, *arguments) / workload.num_calls


@functools.partial(jax.jit, static_argnames=("shape", "num_layers"))
def _weights(shape: ExpertShape, num_layers: int) -> ExpertWeights:
    """Random, since a card draws less power on constants and so runs faster. All experts have the same values."""

    def stack(*sizes: int) -> jax.Array:
        matrix = 0.01 * jax.random.normal(jax.random.key(1), sizes, shape.dtype)
        return jnp.broadcast_to(matrix, (num_layers * shape.num_experts, *sizes))

    up = stack(2 * shape.intermediate_size, shape.hidden_size)
    return ExpertWeights(up, stack(shape.hidden_size, shape.intermediate_size), None, None, shape.num_experts)


@functools.partial(jax.jit, static_argnames="backend")
def _run_layers(
    backend: MatmulBackend,
    hidden: jax.Array,
    expert_ids: list[jax.Array],
    routing_weights: jax.Array,
    weights: ExpertWeights,
) -> jax.Array:
    for call, ids in enumerate(expert_ids):
        # As in a model, a layer's choices are not known before the last layer's results.
        hidden, ids = lax.optimization_barrier((hidden, ids))
        first_expert = call * weights.num_experts % weights.up.shape[0]
        hidden += apply_experts(backend, hidden, ids, routing_weights, weights, swiglu, first_expert)
    return hidden
