"""Times PyTorch's programs on the values that jax_runner/diagnostics/check/parts/measuring.py draws."""

import math
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from . import Result, Task, Timer

Program = Callable[[], torch.Tensor]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# If these differ from ours, the comparison of outputs fails.
_NUM_DRAWN = 1_000_003
_SAMPLE_SIZE = 64
_ROUNDS = 7
_CALLS = 5


def seeded(seed: int, *shape: int, scale: float = 1, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    values = scale * np.random.default_rng(seed).standard_normal(_NUM_DRAWN, np.float32)
    size = math.prod(shape)
    return torch.from_numpy(values).to(dtype).to(DEVICE).repeat(-(-size // _NUM_DRAWN))[:size].view(shape)


def timed(peer: str, case: str, build: Callable[[int], Program], num_layers: int) -> Task:
    """Returns the task of timing one layer. `build` makes so many layers, and a program that runs them."""

    def prepare() -> Timer:
        build(1)()  # compiles, with little memory
        torch.cuda.empty_cache()
        return timer

    def timer() -> Result:
        seconds, outputs = _measure(build(num_layers))
        places = np.random.default_rng(0).integers(outputs.numel(), size=_SAMPLE_SIZE)
        sample = outputs.cpu().float().numpy().ravel()[places].tolist()
        return {"ms": 1e3 * seconds / num_layers, "peer": peer, "case": case, "sample": sample}

    return f"{peer}, {case}", prepare


def _measure(program: Program) -> tuple[float, torch.Tensor]:
    """Returns the median seconds of a call, and its outputs. A GPU replays a CUDA graph, as it does for ours."""
    if DEVICE == "cpu":
        start = time.perf_counter()
        outputs = program()
        return time.perf_counter() - start, outputs
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # libraries set up a stream's work space at its first use, which can't be captured
        program()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = program()
    times = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            graph.replay()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / _CALLS)
    return statistics.median(times), outputs
