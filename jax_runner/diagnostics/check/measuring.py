"""What the parts of `jax-runner check` share."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...attention.paged.selection import compute_capability
from ...config.engine import DEFAULT_UTILIZATION
from ...runner.device.startup import open_device
from .worker import Result, Timer

# A benchmark's peers draw the same values, and sample the same places of their outputs.
NUM_DRAWN = 1_000_003  # larger arrays repeat these values; a prime, so that rows differ
SAMPLE_SIZE = 64


def capability() -> str | None:
    """Starts JAX. None without an NVIDIA GPU, where every part takes tiny sizes."""
    return compute_capability(open_device(DEFAULT_UTILIZATION))


def seeded(seed: int, *shape: int, scale: float = 1, dtype: Any = jnp.bfloat16) -> jax.Array:
    """Returns normal values that NumPy draws. A card draws less power on constants, and so would run faster."""
    return _repeat((scale * _normal_values(seed)).astype(dtype), shape)


@functools.cache
def _normal_values(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(NUM_DRAWN, np.float32)


@functools.partial(jax.jit, static_argnames="shape")
def _repeat(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.resize(values, shape)


def sample_of(outputs: jax.Array | np.ndarray) -> list[float]:
    places = np.random.default_rng(0).integers(outputs.size, size=SAMPLE_SIZE)
    return np.asarray(outputs).ravel()[places].astype(float).tolist()


def compile_program(program: Any, draw: Callable[[], tuple[Any, ...]]) -> Callable[..., Any]:
    """Compiles a jitted function for the arguments that `draw` would make, so that no memory is held until a turn."""
    return program.lower(*jax.eval_shape(draw)).compile()


def timer_of(program: Any, draw: Callable[[], tuple[Any, ...]], figures: Callable[[float, Any], Result]) -> Timer:
    """Compiles now. The timer passes the seconds of a call, and the call's outputs, to `figures`."""
    compiled = compile_program(program, draw)

    def timer() -> Result:
        arguments = draw()
        return figures(seconds_per_call(compiled, *arguments), compiled(*arguments))

    return timer


def seconds_per_call(function: Callable[..., Any], *arguments: Any) -> float:
    """The median of several rounds, after compiling. A round queues some calls, so that dispatch is hidden."""
    rounds, calls = (7, 5) if capability() else (1, 1)
    jax.block_until_ready(function(*arguments))
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*arguments)
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)
