"""The inputs and the timing that all parts share."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....attention.kernels.backends import compute_capability
from ....config.engine import DEFAULT_UTILIZATION
from ....runner.device.startup import open_device
from ..worker import Result, Timer

# A benchmark's peers draw the same values, and sample the same places of their outputs.
NUM_DRAWN = 1_000_003  # larger arrays repeat these values; a prime, so that rows differ
SAMPLE_SIZE = 64
_AMPERE = 8

type Draw = Callable[[], tuple[Any, ...]]  # makes a program's arguments


def capability() -> str | None:
    """Starts JAX, and returns the GPU's compute capability. Without a GPU it is None, and all sizes are tiny."""
    return compute_capability(open_device(DEFAULT_UTILIZATION))


def is_ampere_or_later() -> bool:
    return float(capability() or 0) >= _AMPERE


def random_prompts(count: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, length))


def seeded(seed: int, *shape: int, scale: float = 1, dtype: Any = jnp.bfloat16) -> jax.Array:
    """Returns normal values that NumPy draws. A card draws less power on constants, and so would run faster."""
    return _repeat((scale * _normal_values(seed)).astype(dtype), shape)


@functools.cache
def _normal_values(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(NUM_DRAWN, np.float32)


@functools.partial(jax.jit, static_argnames="shape")
def _repeat(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.resize(values, shape)


def compile_program(program: Any, draw: Draw) -> Callable[..., Any]:
    """Compiles a jitted function for the shapes that `draw` gives, so that a job holds no memory until its turn."""
    return program.lower(*jax.eval_shape(draw)).compile()


def kernel_timer(
    program: Any,
    draw: Draw,
    num_layers: int = 1,
    *,
    num_bytes: float = 0,
    flops: float = 0,
    sampled_rows: int = 0,
    donated: int | None = None,
    **labels: Any,
) -> Timer:
    """Compiles a jitted program of `num_layers` layers, and returns a timer that gives one layer's figures.

    `num_bytes` and `flops` are the work of one layer, and each gives a rate unless it is 0. A sample of the first
    output's first `sampled_rows` rows is kept to compare with a peer's. A program that updates the argument at index
    `donated` in place returns its outputs and that argument.
    """
    compiled = compile_program(program, draw)

    def timer() -> Result:
        arguments = list(draw())

        def call() -> Any:
            outputs = compiled(*arguments)
            if donated is not None:
                outputs, arguments[donated] = outputs
            return outputs

        seconds = seconds_per_call(call) / num_layers
        figures: Result = {"ms": 1e3 * seconds}
        if num_bytes:
            figures["gb_per_s"] = num_bytes / seconds / 1e9
        if flops:
            figures["tflop_per_s"] = flops / seconds / 1e12
        if sampled_rows:
            figures["sample"] = _sample_of(np.asarray(jax.tree.leaves(call())[0])[:sampled_rows])
        return figures | labels

    return timer


def _sample_of(outputs: np.ndarray) -> list[float]:
    places = np.random.default_rng(0).integers(outputs.size, size=SAMPLE_SIZE)
    return outputs.ravel()[places].astype(float).tolist()


def seconds_per_call(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns the median of several rounds, after a first call. A round queues several calls, to hide dispatch."""
    num_rounds, num_calls = (7, 5) if capability() else (1, 1)

    def run(count: int) -> None:
        for _ in range(count):
            result = function(*arguments)
        jax.block_until_ready(result)

    run(1)
    return statistics.median(seconds_of(run, num_calls) for _ in range(num_rounds)) / num_calls


def seconds_of(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start
