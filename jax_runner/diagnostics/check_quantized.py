"""Checks the quantized products against the reference, and times each form against bfloat16."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..models.layers.linear import matmul
from ..models.matmul import LinearShape, MatmulBackend, apply_linear, untried_matmul_backend
from ..models.matmul.backend import BACKENDS
from ..models.matmul.reference import verify
from ..models.matmul.samples import ExpertSample, LinearSample, draw_quantized
from ..models.matmul.selection import objection_to
from ..models.matmul.suite import (
    FP8_BY_BLOCK,
    FP8_BY_CHANNEL,
    INT4,
    INT4_WITH_ZEROS,
    LINEAR_CASES,
    MXFP4,
    QUANTIZED_EXPERT_CASES,
)
from ..models.quantization.scheme import QuantScheme
from ..runner.memory.work_space import total_bytes
from .check import Result
from .dummy_engine import decode_seconds, single_request_engine, sizes
from .measuring import attempt, capability, seconds_per_call, share
from .shapes import QUANTIZATIONS
from .suite import HUGE_POOL

FORMS = (FP8_BY_CHANNEL, INT4, FP8_BY_BLOCK, INT4_WITH_ZEROS, MXFP4)


class LayerWorkload(NamedTuple):
    matrices: tuple[tuple[int, int], ...]  # outputs and inputs; each takes the first outputs of the one before
    num_layers: int  # enough that no layer is still in the L2 cache at its next turn
    token_counts: tuple[int, ...]  # as buckets pad them


# Llama-3.1-8B's layer. A batch of 1 is padded to 8 tokens.
_ON_GPU = LayerWorkload(((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)), 4, token_counts=(8, 64, 2048))
_ON_CPU = LayerWorkload(((128, 128),), 2, token_counts=(8,))


def check_quantized(card: Result) -> Iterator[Result]:
    """What matters most comes first, in case time runs out: each form's results and speed at decode."""
    workload = _ON_GPU if capability() else _ON_CPU
    names = BACKENDS if capability() else ["triton"]  # the quicker to interpret
    names = [name for name in names if not objection_to(LinearShape(128, 128, INT4), name, capability())]
    cases = LINEAR_CASES | {f"experts, {name}": case for name, case in QUANTIZED_EXPERT_CASES.items()}
    first_cases = [f"{kind} decode" for kind in ("fp8", "int4", "fp4")]
    for case in first_cases:
        yield attempt(f"{names[0]}, {case}", _compare, names[0], cases[case], HUGE_POOL if capability() else 1)
    for num_tokens in workload.token_counts:
        plain = attempt(f"bfloat16, {num_tokens} tokens", _time_plain, workload, num_tokens, card)
        yield plain
        for scheme in FORMS:
            label = f"{names[0]}, {scheme}, {num_tokens} tokens"
            yield attempt(label, _time_quantized, names[0], scheme, workload, num_tokens, card, plain)
    for name in names if capability() else []:
        for case, sample in cases.items():
            if not objection_to(sample.shape, name, capability()) and not (name == names[0] and case in first_cases):
                yield attempt(f"{name}, {case}", _compare, name, sample, 0)


def time_quantized_steps(_: Result) -> Iterator[Result]:
    """Whole decode steps at batch 1, with the head and the host's work."""
    model = sizes().models[0]
    plain = attempt(f"{model} in bfloat16", _time_step, model, None, {})
    yield plain
    for name, quantization in QUANTIZATIONS.items():
        yield attempt(f"{model} in {name}", _time_step, model, quantization, plain)


def _compare(name: str, sample: ExpertSample | LinearSample, least_elements: int) -> Result:
    backend = untried_matmul_backend(sample.shape, name, capability())
    return {"error": verify(sample.run(backend, least_elements=least_elements), sample, backend)}


def _time_step(model: str, quantization: dict[str, Any] | None, plain: Result) -> Result:
    overrides = {"quantization_config": quantization}
    with single_request_engine(model, dtype="bfloat16", hf_overrides=overrides) as engine:
        backends = {
            backend.name for _, backend in engine.runner.plan.spec.backends if isinstance(backend, MatmulBackend)
        }
        result = {"ms": 1e3 * decode_seconds(engine, 1)}
    return (
        result if quantization is None else result | _speedup(result, plain) | {"backend": "+".join(sorted(backends))}
    )


def _time_plain(workload: LayerWorkload, num_tokens: int, card: Result) -> Result:
    def draw(shape: tuple[int, int]) -> jax.Array:
        return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16) * shape[1] ** -0.5

    def run(hidden: jax.Array, layers: list[list[jax.Array]]) -> jax.Array:
        for weight in jax.tree.leaves(layers):
            hidden = matmul(hidden[:, : weight.shape[1]], weight, hidden.dtype)
        return hidden

    layers = [list(map(draw, workload.matrices)) for _ in range(workload.num_layers)]
    options = {"xla_gpu_enable_triton_gemm": False} if capability() else {}  # cuBLAS, as in the engine
    return _time_layers(jax.jit(run, compiler_options=options), layers, workload, num_tokens, card)


def _time_quantized(
    name: str, scheme: QuantScheme, workload: LayerWorkload, num_tokens: int, card: Result, plain: Result
) -> Result:
    shapes = [LinearShape(*matrix, scheme) for matrix in workload.matrices]
    backends = [untried_matmul_backend(shape, name, capability()) for shape in shapes]
    draw = functools.partial(draw_quantized, np.random.default_rng(0), is_read=np.ones(workload.num_layers, bool))

    def run(hidden: jax.Array, stacks: list[Any]) -> jax.Array:
        for layer in range(workload.num_layers):
            for backend, stack in zip(backends, stacks, strict=True):
                hidden = apply_linear(backend, hidden[:, : stack.shape[2]], stack, layer)
        return hidden

    result = _time_layers(jax.jit(run), jax.device_put(list(map(draw, shapes))), workload, num_tokens, card)
    return result | _speedup(result, plain)


def _time_layers(run: Any, weights: Any, workload: LayerWorkload, num_tokens: int, card: Result) -> Result:
    """The time is one layer's, and the rate counts weights and scales."""
    inputs = jax.random.normal(jax.random.key(1), (num_tokens, workload.matrices[0][1]), jnp.bfloat16)
    seconds = seconds_per_call(run, inputs, weights)
    rate = total_bytes(weights) / seconds / 1e9
    return {
        "ms": 1e3 * seconds / workload.num_layers,
        "gb_per_s": rate,
        "share_of_copy": share(rate, card, "copy_gb_per_s"),
    }


def _speedup(result: Result, plain: Result) -> Result:
    """None if bfloat16's timing failed."""
    return {"speedup": plain["ms"] / result["ms"] if "ms" in plain else None}
