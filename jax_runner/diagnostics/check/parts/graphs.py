"""Counts how often a step's CUDA graphs are launched and recorded again. XLA tells that only in its log."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator

from ....entrypoints.assembly import Engine
from ..worker import CheckTask, Result, Timer, task
from .dummy_engine import batching_engine, engine_loop, sizes, time_steps

# From xla/backends/gpu/runtime/command_buffer_thunk.cc. A graph is "Updated" when a buffer's address has moved, and
# "Initialized" before every launch if one of its commands asks for that.
_LAUNCH = re.compile(r"Execute command buffer; num_executions=")
_RECORDING = re.compile(r"(?:Updated|Recorded|Initialized) command buffer(?: on device #\d+)? in (\d+) μs")
_STDERR = 2


def count_graph_updates(model: str) -> Iterator[CheckTask]:
    """Counts launches and updates. The job's environment must turn XLA's log on, which slows steps down."""
    engine = batching_engine(model)
    for batch in (1, sizes().batch):
        yield task(f"{model}, decode at batch {batch}", _count, engine, batch)


def _count(engine: Engine, batch: int) -> Timer:
    def timer() -> Result:
        _, lines = time_steps(engine_loop(engine), batch, sizes().prompt_len, log=native_log)
        return graph_figures("\n".join(lines), sizes().steps)

    timer()  # compiles
    return timer


def graph_figures(log: str, num_steps: int) -> dict[str, float | None]:
    """Reads the log of settled steps, in which any recording is a repeat. With no launch, all figures are None."""
    launches = len(_LAUNCH.findall(log))
    microseconds = [int(duration) for duration in _RECORDING.findall(log)]
    figures = {
        "graph_launches_per_step": launches / num_steps,
        "graph_updates_per_step": len(microseconds) / num_steps,
        "graph_update_ms_per_step": sum(microseconds) / 1e3 / num_steps,
    }
    return {name: value if launches else None for name, value in figures.items()}


@contextlib.contextmanager
def native_log() -> Iterator[list[str]]:
    """Diverts standard error, native code's too, and yields a list that has its lines once the block has ended."""
    lines: list[str] = []
    with tempfile.TemporaryFile() as file:
        original = os.dup(_STDERR)
        try:
            os.dup2(file.fileno(), _STDERR)
            yield lines
        finally:
            os.dup2(original, _STDERR)
            os.close(original)
        file.seek(0)
        lines += file.read().decode(errors="replace").splitlines()
