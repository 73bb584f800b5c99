"""JAX's trace. There is one for the process, so it outlives the engine that started it."""

import os
from pathlib import Path

import jax

from . import checks, interrupts

_running: list[Path] = []


@interrupts.held()
def start(folder: str | os.PathLike[str]) -> None:
    checks.instance("folder", folder, str | os.PathLike, "a path")
    path = Path(folder).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"folder={str(folder)!r} can't hold a profile: {error}") from error
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would multiply the host's time
    jax.profiler.start_trace(path, create_perfetto_trace=True, profiler_options=options)
    _running.append(path)


@interrupts.held()
def stop() -> Path:
    if not _running:
        raise RuntimeError("no profile is running; call start_profile() first")
    folder = _running.pop()
    jax.profiler.stop_trace()
    return folder
