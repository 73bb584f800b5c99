"""Runs the parts of `jax-runner check`, each in a process of its own and within a share of the time."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..isolation import Failure, isolated
from .graph_log import LOGGING_GRAPHS

type Result = dict[str, Any]  # has a "name", an "error" if it failed, and a reason under "skipped" if it didn't run


class _Part(NamedTuple):
    function: str
    share: int  # of the time; a part that is early leaves its time to the later ones
    may_end_early: bool = False  # it is a list of timings, so a slow machine skips the last ones rather than fail
    is_told_its_time: bool = False  # as a second argument, in seconds or None, to leave out what would not fit
    least_devices: int = 1
    variables: Mapping[str, str] = {}
    is_default: bool = True  # or it needs more time than a share, and runs only when it is named


_PARTS = {
    "backends": _Part("check_kernels:compare", 19),
    "pool": _Part("check_kernels:compare_in_a_large_pool", 5),
    "card": _Part("check_card:measure", 1),
    "kernels": _Part("check_kernels:time_backends", 8, may_end_early=True),
    "experts": _Part("check_experts:check_experts", 10, may_end_early=True),
    "recurrent": _Part("check_recurrent:check_scans", 4, may_end_early=True),
    "quantized": _Part("check_quantized:check_quantized", 8, may_end_early=True),
    "engine": _Part("check_engine:time_models", 16, is_told_its_time=True),
    "quantized-steps": _Part("check_quantized:time_quantized_steps", 16, may_end_early=True, is_default=False),
    "samplers": _Part("check_samplers:time_samplers", 4, may_end_early=True),
    "graphs": _Part("check_engine:count_graph_updates", 3, variables=LOGGING_GRAPHS),
    "layers": _Part("check_engine:try_layers", 3, may_end_early=True),
    "tiles": _Part("check_kernels:try_tiles", 3, may_end_early=True),
    # Last, since a collective that hangs may leave the cards unusable.
    "collectives": _Part("check_engine:try_collectives", 6, least_devices=2),
}
ALL_PARTS = tuple(_PARTS)
PARTS = tuple(name for name, part in _PARTS.items() if part.is_default)
_SHARING_THE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_START_SECONDS = 60
_ALL_SECONDS = 470
_MOST_PROCESSES_A_BACKEND = 4  # each takes some of the GPU's memory
_LAST_START = 0.7  # of its time, after which a part that may end early starts no other timing


def run_check(parts: Collection[str], show: Callable[[str, Result], None]) -> dict[str, Any]:
    """If the driver doesn't start, the report has that "error" and no parts."""
    start = time.monotonic()
    [machine] = isolated(f"{__package__}.check_card:identify", variables=_SHARING_THE_GPU, seconds=_START_SECONDS)
    if "error" in machine:
        return {"label": "Nothing was run.", "ok": False, **machine, "parts": {}}
    on_gpu = machine["platform"] == "gpu"
    chosen = [part for part in ALL_PARTS if part in parts]
    runnable = [part for part in chosen if _PARTS[part].least_devices <= machine["num_devices"]]
    card: Result = {}

    def collect(part: str, *arguments: Any) -> list[Result]:
        seconds = (start + _ALL_SECONDS - time.monotonic()) * _share(part, runnable) if on_gpu else None
        results = []
        for result in _run_part(part, arguments, seconds):
            results.append(result)
            show(part, result)
        return results

    reports = {}
    for part in chosen:
        if part not in runnable:
            reason = f"it needs {_PARTS[part].least_devices} devices, and JAX has {machine['num_devices']}"
            results = [{"name": part, "skipped": reason}]
            show(part, results[0])
        elif part == "backends":  # untimed, and mostly compiling, so they run side by side
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                by_shard = pool.map(lambda shard: collect("backends", *shard), _shards(machine["backends"], on_gpu))
                results = [result for results in by_shard for result in results]
        else:
            results = collect(part, card)
        if part == "card":
            card = {name: value for result in results for name, value in result.items() if isinstance(value, float)}
        reports[part] = {"ok": not any(result.get("error") for result in results), "results": results}
    on_cpu = "Run on a CPU at tiny sizes, with Pallas kernels interpreted. The figures say nothing about a GPU."
    return {
        "label": f"Run on {machine['device']}." if on_gpu else on_cpu,
        "ok": all(report["ok"] for report in reports.values()),
        **machine,
        "seconds": time.monotonic() - start,
        "parts": reports,
    }


def _shards(backends: Sequence[str], on_gpu: bool) -> list[tuple[str, int, int]]:
    """For each process: a backend, which shard of its cases, and of how many. A CPU runs a single case."""
    cores_each = (os.cpu_count() or 1) // len(backends)
    count = max(1, min(cores_each, _MOST_PROCESSES_A_BACKEND)) if on_gpu else 1
    return [(backend, index, count) for backend in backends for index in range(count)]


def _share(part: str, parts: Sequence[str]) -> float:
    """Of the time that is left when it starts."""
    return _PARTS[part].share / sum(_PARTS[later].share for later in parts[parts.index(part) :])


def _run_part(name: str, arguments: Sequence[Any], seconds: float | None) -> Iterator[Result]:
    part = _PARTS[name]
    start = time.monotonic()
    variables = {**_SHARING_THE_GPU, **part.variables}
    if part.is_told_its_time:
        arguments = [*arguments, seconds]
    results = isolated(f"{__package__}.{part.function}", *arguments, variables=variables, seconds=seconds)
    rest = f"the rest of {arguments[0] if name == 'backends' else name}"
    try:
        with contextlib.closing(results):
            for result in results:
                yield result
                if part.may_end_early and seconds and time.monotonic() - start > _LAST_START * seconds:
                    yield {"name": rest, "skipped": f"its {seconds:.0f} s are nearly up; --parts {name} gives it more"}
                    break
    except Failure as failure:
        yield {"name": rest, "error": str(failure)}
