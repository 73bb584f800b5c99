"""Hashes what a compiled program depends on, so that it can be found again without tracing it.

This package's code is hashed from its files, and the libraries' by their versions. So a function that is patched at run
time changes no hash, and whoever patches one must turn the cache off.
"""

import dataclasses
import enum
import functools
import hashlib
import importlib
import os
import pkgutil
import re
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxlib import xla_client

_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = ("einops", "flax", "jax", "jaxlib", "ml_dtypes", "numpy")
# `_source_digest` or a version covers these packages' code, so a name is enough for their classes and functions.
_KNOWN_PACKAGES = ("builtins", "collections", "functools", _PACKAGE.name, *_LIBRARIES)
_PLAIN_TYPES = (types.NoneType, bool, int, float, str, bytes, range)
_VARIABLE_PREFIXES = ("XLA_FLAGS", "JAX_PALLAS_", "JAX_MOSAIC_")
# Tracing imports modules that define more settings, and a process that traces nothing must get the same key.
_SETTINGS = [name for name in jax.config.values if not re.search("_cache|_log_|_guard", name)]


class UnknownCode(Exception):
    """A value involves code whose changes a fingerprint would not show, such as a user's own architecture."""


def fingerprint(value: Any) -> str:
    """Returns a hash that is the same in every process. It raises `UnknownCode` for a value that it can't cover."""
    return hashlib.sha256(_describe(value).encode()).hexdigest()


def environment(devices: Sequence[jax.Device]) -> tuple[Any, ...]:
    """Returns the versions, the settings and the hardware that go into compiling for these devices."""
    return (
        _versions(),
        settings(),
        {name: os.environ[name] for name in sorted(os.environ) if name.startswith(_VARIABLE_PREFIXES)},
        devices[0].client.platform_version,
        _topology(devices),
        [(device.id, device.device_kind, getattr(device, "core_count", None)) for device in devices],
        devices[0].client.process_index(),
    )


def settings() -> tuple[str, ...]:
    """Returns the values of JAX's settings that may change a program, as this thread sees them."""
    values = jax.config.values
    return tuple(f"{name}={values[name]}" for name in _SETTINGS)


def _topology(devices: Sequence[jax.Device]) -> int | None:
    """Returns the hash of a card's properties or a processor's instructions that JAX's own cache uses, if any."""
    try:
        return xla_client.get_topology_for_devices(list(devices)).fingerprint()
    except jax.errors.JaxRuntimeError:
        return None


def source_version() -> str:
    """Returns a hash of this package's source. It raises `UnknownCode` if that has changed since it was imported."""
    if not _SOURCES or list(map(_stamp, _SOURCES)) != _IMPORTED_STAMPS:
        raise UnknownCode("the source is missing, or has changed since it was imported")
    return _source_digest()


def _stamp(path: str) -> tuple[int, int] | None:
    """Returns a file's size and time of change, or None if it is gone."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_ctime_ns


_SOURCES = sorted(
    os.path.join(folder, name)
    for folder, _, names in os.walk(_PACKAGE, followlinks=True)
    for name in names
    if name.endswith(".py") and not name.startswith(".")
)
_IMPORTED_STAMPS = list(map(_stamp, _SOURCES))


@functools.cache
def _source_digest() -> str:
    return fingerprint([hashlib.sha256(Path(path).read_bytes()).digest() for path in _SOURCES])


@functools.cache
def _versions() -> tuple[str, ...]:
    """Returns the versions that are running, which an upgrade under a live process doesn't change."""
    return sys.version, *(importlib.import_module(name).__version__ for name in _LIBRARIES)


def _describe(value: Any) -> str:
    kind = type(value)
    if kind in _PLAIN_TYPES or value is types.NoneType or isinstance(value, np.generic | np.dtype | jax.P):
        return repr(value)
    if isinstance(value, jax.sharding.Sharding) and not isinstance(value, jax.NamedSharding) and value.num_devices == 1:
        return f"{value.device_set}:{value.memory_kind}"
    if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
        return _public_name(value)
    return f"{_public_name(kind)}({','.join(map(_describe, _parts_of(value)))})"


def _parts_of(value: Any) -> Sequence[Any]:
    match value:
        case enum.Enum():
            return [value.name]
        case tuple() | list():
            return value
        case Mapping():
            return list(value.items())
        case functools.partial():
            return value.func, value.args, value.keywords
        case jax.tree_util.PyTreeDef():
            return value.node_data(), value.children()
        case jax.ShapeDtypeStruct():
            return value.shape, value.dtype, value.weak_type, value.sharding
        case jax.sharding.Mesh():
            return value.shape, value.axis_types, [device.id for device in value.devices.flat]
        case jax.NamedSharding():
            return value.mesh, value.spec, value.memory_kind
        case np.ndarray():
            return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
        case _ if dataclasses.is_dataclass(value):
            return [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
    raise UnknownCode(f"a {type(value).__name__} has no fingerprint")


def _public_name(value: Any) -> str:
    """Returns the name under which a class or a function is imported. A closure or a lambda has none."""
    name = f"{value.__module__}:{value.__qualname__}"
    if name.partition(":")[0].partition(".")[0] in _KNOWN_PACKAGES and _imported(name) is value:
        return name
    raise UnknownCode(f"{name} is not part of jax-runner or of its libraries")


@functools.cache
def _imported(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError):
        return None
