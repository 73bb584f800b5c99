"""Compares each timing with the card's peak rates, its target, its baseline or our own time for the same case.

These fields of a result say what to compare it with:

- "case" names its work without saying who did it, so that all who do that work can be compared.
- "peer" names another library that did the work.
- "baseline" names the result that it should be faster than.
- "sample" has some of its outputs, which must be like ours if it is a peer's.
"""

import math
from collections.abc import Sequence

from .worker import Result

# By case, a figure and its target on an H100. The rates are vLLM's, as NVIDIA's aiconfigurator publishes them. The
# step times are at or under estimates of vLLM's.
TARGETS = {
    "attention, decode of 32 x 4096": ("gb_per_s", 2950),
    "attention, prefill of 1 x 8192": ("tflop_per_s", 603),
    "experts, decode of 64": ("gb_per_s", 2860),
    "gated delta, decode of 256 in 256": ("gb_per_s", 2950),
    "Llama-3.1-8B, decode of 1 x 1024": ("ms", 5.6),
    "Llama-3.1-8B, decode of 32 x 1024": ("ms", 7.0),
    "Llama-3.1-8B, decode of 256 x 1024": ("ms", 19),
    "Llama-3.1-8B, prefill of 1 x 8192": ("ms", 195),
    "Llama-3.1-8B in fp8 by channel": ("ms", 3.3),
    "Llama-3.1-8B in int4": ("ms", 2.4),
}
# By a result's rate, the names of its ratio to the card's peak, and of that peak.
_PEAK_RATIOS = {
    "gb_per_s": ("share_of_copy", "copy_gb_per_s"),
    "tflop_per_s": ("share_of_matmul", "matmul_tflop_per_s"),
    "gb_per_s_at_batch_1": ("share_of_floor", "copy_gb_per_s"),
}
# The largest distance between two samples, over the length of ours. Outputs of different work lie about 1.4 apart.
_MAX_DISTANCE = 0.05
_MAX_FP8_DISTANCE = 0.2  # the activations are rounded to 3 bits before each of four products


def with_comparisons(result: Result, results: Sequence[Result], device: str) -> Result:
    """Returns the result with the figures that need other results, which are None if those are missing."""
    added: Result = {}
    for rate, (ratio, peak) in _PEAK_RATIOS.items():
        if rate in result:
            added[ratio] = next((result[rate] / other[peak] for other in results if peak in other), None)
    if "baseline" in result:
        baseline = _our_first(results, "name", result["baseline"])
        added["speedup"] = None if baseline is None else baseline["ms"] / result["ms"]
    if "peer" in result:
        ours = _our_first(results, "case", result["case"])
        added |= {"our_speed": None} if ours is None else _against_peer(result, ours)
    elif "H100" in device and result.get("case") in TARGETS:
        figure, target = TARGETS[result["case"]]
        share_of_target = target / result[figure] if figure == "ms" else result[figure] / target
        added |= {f"target_{figure}": float(target), "share_of_target": share_of_target}
    return {name: value for name, value in (result | added).items() if name != "sample"}


def _our_first(results: Sequence[Result], field: str, value: str) -> Result | None:
    """Returns our first timing with this value in a field, which is that of the preferred backend."""
    return next((one for one in results if one.get(field) == value and "ms" in one and "peer" not in one), None)


def _against_peer(theirs: Result, ours: Result) -> Result:
    """Returns our speed relative to a peer's, or an error if their outputs show that the two did different work."""
    figures = {"against": ours["name"], "our_ms": ours["ms"]}
    if "sample" in theirs:
        distance = math.dist(theirs["sample"], ours["sample"]) / (math.hypot(*ours["sample"]) or math.nan)
        figures["distance"] = distance
        if not distance <= (_MAX_FP8_DISTANCE if "fp8" in ours["case"] else _MAX_DISTANCE):
            return figures | {"error": f"its outputs differ from ours by {distance:.3g} of their length"}
    return figures | {"our_speed": theirs["ms"] / ours["ms"]}
