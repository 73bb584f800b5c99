"""Runs the parts of `jax-runner check`, each in a process of its own and within a share of the time."""

import os
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .isolated import Failure, isolated

type Result = dict[str, Any]  # has a "name", and an "error" if it failed

# In order, with their shares of the time. One that is early leaves its time to the others.
_PARTS = {
    "backends": ("check_kernels:compare", 14),
    "pool": ("check_kernels:compare_in_a_large_pool", 3),
    "card": ("check_card:measure", 1),
    "kernels": ("check_kernels:time_backends", 6),
    "engine": ("check_engine:time_models", 14),
    "layers": ("check_engine:try_layers", 4),
    "tiles": ("check_kernels:try_tiles", 5),
}
PARTS = tuple(_PARTS)
_SHARING_THE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_START_SECONDS, _ALL_SECONDS = 60, 470


def run_check(parts: Collection[str], show: Callable[[str, Result], None]) -> dict[str, Any]:
    start = time.monotonic()
    [machine] = isolated(f"{__package__}.check_card:identify", variables=_SHARING_THE_GPU, seconds=_START_SECONDS)
    on_gpu = machine["platform"] == "gpu"
    chosen = [part for part in PARTS if part in parts]
    card: Result = {}

    def collect(part: str, argument: Any) -> list[Result]:
        shares = [_PARTS[later][1] for later in chosen[chosen.index(part) :]]
        seconds = (start + _ALL_SECONDS - time.monotonic()) * shares[0] / sum(shares) if on_gpu else None
        function, results = f"{__package__}.{_PARTS[part][0]}", []
        try:
            for result in isolated(function, argument, variables=_SHARING_THE_GPU, seconds=seconds):
                results.append(result)
                show(part, result)
        except Failure as failure:
            results.append({"name": f"the rest of {argument if part == 'backends' else part}", "error": str(failure)})
            show(part, results[-1])
        return results

    reports = {}
    for part in chosen:
        if part == "backends":  # untimed, and mostly compiling, so they run side by side
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                by_backend = pool.map(lambda backend: collect("backends", backend), machine["backends"])
                results = [result for results in by_backend for result in results]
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
