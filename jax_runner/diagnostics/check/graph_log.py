"""Reads from XLA's log how often CUDA graphs are launched and recorded again. It has no other way to tell."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator

# The environment of a process that logs them. XLA reads it once, as it is loaded.
LOGGING_GRAPHS = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "command_buffer_thunk=3"}

# From xla/backends/gpu/runtime/command_buffer_thunk.cc. A graph is "Updated" when a buffer's address has moved, and
# "Initialized" before every launch if one of its commands asks for that.
_LAUNCH = re.compile(r"Execute command buffer; num_executions=")
_RECORDING = re.compile(r"(?:Updated|Recorded|Initialized) command buffer(?: on device #\d+)? in (\d+) μs")
_STDERR = 2


def graph_figures(log: str, num_steps: int) -> dict[str, float | None]:
    """For steps after the first few, in which any recording is a repeat. All None if the log shows no launch."""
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
    """Diverts standard error, that of native code too. Its lines are in the list once the block has ended."""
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
