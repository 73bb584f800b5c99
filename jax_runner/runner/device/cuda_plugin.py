"""Finds out why JAX's CUDA plugin doesn't work on a machine whose driver does."""

import contextlib
import importlib.metadata
import os
import re
import subprocess
import sys

INSTALL_ADVICE = 'run pip install ".[cuda12]" in a clone of jax-runner (or ".[cuda13]" for CUDA 13)'

_CUDA_VERSIONS = (12, 13)
_START_SECONDS = 60
_START_SCRIPT = """
import jax
try:
    jax.devices("cuda")
except RuntimeError as error:
    raise SystemExit(error)
"""


def version_mismatch() -> str | None:
    """Returns a message if every installed plugin is for another jaxlib, which would refuse to load its kernels."""
    plugins = [_versions_of(f"jax-cuda{cuda}-plugin", f"jax-cuda{cuda}-pjrt") for cuda in _CUDA_VERSIONS]
    plugins = [packages for packages in plugins if packages]
    jaxlib = _versions_of("jaxlib").get("jaxlib")
    if not plugins or jaxlib is None or any({jaxlib} == set(packages.values()) for packages in plugins):
        return None
    found = ", ".join(f"{name} {version}" for packages in plugins for name, version in packages.items())
    return f"JAX's CUDA plugin ({found}) doesn't match jaxlib {jaxlib}; {INSTALL_ADVICE}"


def start_failure() -> str | None:
    """Starts the plugin in a new process, and returns all that it printed if it fails there.

    JAX logs a plugin's error and keeps no record of it, and it may have done so long before an engine was built.
    """
    environment = {**os.environ, "JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-P", "-c", _START_SCRIPT]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_START_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"JAX's CUDA plugin didn't start within {_START_SECONDS} s"
    if not done.returncode:
        return None
    printed = done.stderr.strip() or f"Its process ended with status {done.returncode}."
    return f"JAX's CUDA plugin failed to start\n{printed}"


def _versions_of(*names: str) -> dict[str, str]:
    """Returns the versions of the packages that are installed, without the suffixes that jaxlib ignores."""
    versions = {}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = re.sub(r"\.?[^\d.].*", "", importlib.metadata.version(name))
    return versions
