"""The parts of `jax-runner check`, as a list of jobs. Their seconds and memory are estimates for an H100.

A job names a function in one of this folder's modules, which only the job's own process imports.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any

from ...shapes import QUANTIZATIONS
from ..jobs import CheckJob
from ..worker import Result

ALL_PARTS = (
    "backends",
    "pool",
    "card",
    "kernels",
    "experts",
    "recurrent",
    "quantized",
    "engine",
    "training",
    "quantized-steps",
    "samplers",
    "graphs",
    "layers",
    "tiles",
    "collectives",
)
PARTS = tuple(part for part in ALL_PARTS if part != "quantized-steps")  # its five engines would take too long
LAYER_VARIANTS: dict[str, dict[str, Any]] = {
    "unrolled": {"unroll": True},
    "scanned": {"unroll": False},
    "scanned, with XLA's products": {"unroll": False, "uses_cublas": False},
}
_ENGINE_GIB = {"Llama-3.1-8B": 20, "Llama-3.2-1B": 5, "tiny": 0}
# For arrays of more than 2^31 elements. XLA's usual allocator would take twice their size, and keep it.
_EXACT_ALLOCATOR = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
# XLA reads these once, as it is loaded.
_LOGGING_GRAPHS = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "command_buffer_thunk=3"}
_SUITE_SHARDS = 4


def jobs_of(parts: Collection[str], machine: Result) -> list[CheckJob]:
    """Returns the jobs of these parts, for a machine as `card.identify` describes it."""
    return [job for job in (*_comparisons(machine), *_timings(machine)) if job.part in parts]


def quantized_token_counts(machine: Result) -> tuple[int, ...]:
    """Returns the sizes at which quantized layers are timed, as buckets pad them. A batch of 1 has 8 tokens."""
    return (8, 64, 2048) if machine["platform"] == "gpu" else (8,)


def _job(part: str, function: str, *arguments: Any, **needs: Any) -> CheckJob:
    return CheckJob(part, f"{__package__}.{function}", arguments, **needs)


def _comparisons(machine: Result) -> Iterator[CheckJob]:
    """Yields the jobs that check results, in an order that keeps all cores busy within an H100's memory."""
    on_gpu = machine["platform"] == "gpu"
    model = machine["models"][0]
    num_shards = _SUITE_SHARDS if on_gpu else 1

    def comparison(part: str, function: str, *arguments: Any, **needs: Any) -> CheckJob:
        return _job(part, function, *arguments, is_required=True, **needs)

    def large(part: str, function: str, gib: float) -> CheckJob:
        return comparison(part, function, gib=gib, variables=_EXACT_ALLOCATOR)

    yield comparison("engine", "engine:compare", model, gib=_ENGINE_GIB[model])
    yield large("pool", "attention:compare_in_a_large_pool", gib=11)
    yield large("experts", "experts:compare_in_a_large_stack", gib=15)
    for backend in machine["backends"]:
        for shard in range(num_shards):
            yield comparison("backends", "attention:compare", backend, shard, num_shards)
    yield large("quantized", "quantized:compare_in_a_large_stack", gib=6)
    yield large("recurrent", "recurrent:compare", gib=11)
    for backend in machine["backends"] if on_gpu else ["portable"]:  # the quicker on a CPU
        yield comparison("quantized", "quantized:compare", backend)
        yield comparison("experts", "experts:compare", backend)
    yield comparison("training", "training:train", machine["models"][-1], turn_seconds=75, is_exclusive=True)


def _timings(machine: Result) -> Iterator[CheckJob]:
    on_gpu = machine["platform"] == "gpu"
    large, small = machine["models"][0], machine["models"][-1]
    small_gib = _ENGINE_GIB[small]
    yield _job("card", "card:measure", turn_seconds=3)
    for backend in machine["backends"] if on_gpu else ["portable"]:
        if backend != "xla":
            yield _job("kernels", "attention:time_backend", backend, turn_seconds=8)
    yield _job("kernels", "attention:time_dense", turn_seconds=3)
    yield _job("experts", "experts:time_experts", turn_seconds=8)
    yield _job("recurrent", "recurrent:time_scans", turn_seconds=8)
    for num_tokens in quantized_token_counts(machine):
        yield _job("quantized", "quantized:time_forms", num_tokens, turn_seconds=6)
    yield _job("engine", "engine:time_model", small, gib=small_gib, turn_seconds=4)
    for form in (None, *QUANTIZATIONS):
        gib = math.ceil(_ENGINE_GIB[large] * (0.6 if form else 1))
        yield _job("quantized-steps", "quantized:time_step", large, form, gib=gib, turn_seconds=3)
    for has_processors in (False, True):
        yield _job("samplers", "samplers:time_samplers", large, has_processors, gib=6, turn_seconds=5)
    yield _job("graphs", "graphs:count_graph_updates", small, gib=small_gib, turn_seconds=4, variables=_LOGGING_GRAPHS)
    for variant in LAYER_VARIANTS:
        yield _job("layers", "engine:try_layers", small, variant, gib=small_gib, turn_seconds=2)
    for kind in ("decode", "prefill"):
        yield _job("tiles", "attention:try_tiles", kind, turn_seconds=4)
    yield _job("engine", "defaults:start_cold", large, turn_seconds=140, is_exclusive=True)
    yield _job("engine", "defaults:start_warm", large, turn_seconds=35, is_exclusive=True)
    # Collectives come last, since one that hangs may leave the cards unusable.
    needs = {"turn_seconds": 90, "is_exclusive": True} if machine["num_devices"] > 1 else {}
    yield _job("collectives", "engine:try_collectives", large, **needs)
