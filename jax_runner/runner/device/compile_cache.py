"""Keeps compiled programs on disk between processes."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

_MIN_SECONDS = "jax_persistent_cache_min_compile_time_secs"
_JAX_DEFAULT_MIN_SECONDS = 1.0
_CLOCK_SLACK_SECONDS = 2  # files have a coarser clock
_settings_lock = threading.RLock()


@contextlib.contextmanager
def persistent_cache() -> Iterator[None]:
    """Caches what is compiled inside, and leaves JAX's settings as they were for the user's own programs.

    If the user has chosen a directory or turned the cache off, their settings apply untouched.
    """
    with _settings_lock:
        current = jax.config.values
        folder = None if current["jax_compilation_cache_dir"] is not None else _own_folder()
        if folder is None:
            yield
            return
        ours: dict[str, Any] = {"jax_compilation_cache_dir": str(folder)}
        # Most of the programs compile in under JAX's threshold, and together they take many seconds.
        if current[_MIN_SECONDS] == _JAX_DEFAULT_MIN_SECONDS and _MIN_SECONDS.upper() not in os.environ:
            ours[_MIN_SECONDS] = 0.0
        theirs = {name: current[name] for name in ours}
        try:
            _apply(ours)
            yield
        finally:
            _apply(theirs)


def remove_damaged_entries() -> None:
    """JAX never replaces an entry, so one that a kill or a full disk cut short would be compiled in every run.

    Each is checked once after it has changed. A directory that the user has chosen is left alone.
    """
    try:
        from jax._src.compilation_cache import compress_executable, decompress_executable
    except ImportError:
        return
    if jax.config.values["jax_compilation_cache_dir"] is not None or (folder := _own_folder()) is None:
        return
    magic = compress_executable(b"")[:1]  # environments with other compressors share the folder
    stamp = folder / f"checked-{magic.hex()}"
    started = time.time() - _CLOCK_SLACK_SECONDS
    with contextlib.suppress(OSError):  # another process may be doing the same
        last_checked = stamp.stat().st_mtime if stamp.exists() else 0
        for path in folder.glob("*-cache"):
            if path.stat().st_ctime >= last_checked and (entry := path.read_bytes())[:1] in (magic, b"", b"\0"):
                try:
                    decompress_executable(entry)
                except Exception:  # each compressor has its own
                    path.unlink()
        stamp.touch()
        os.utime(stamp, (started, started))


def _own_folder() -> Path | None:
    """None if the cache is off, or there is nowhere to write it."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jax-runner"
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # its files are run as code
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def _apply(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads the directory only once otherwise
