"""Keeps the adapters that requests have named lately, so that a call doesn't read them again."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import jax

from .engine.params import LoRARequest
from .models import Family
from .models.adapters import CONFIG, WEIGHTS, Adapter, read_adapter
from .models.checkpoint import Checkpoint
from .runner.plan import Plan

_SPARE_ADAPTERS = 8  # kept on the host, beyond those that fit the device


class AdapterLibrary:
    def __init__(self, plan: Plan, family: Family, max_rank: int) -> None:
        pieces, leaves = plan.adapted_pieces, jax.tree.leaves(plan.shapes)

        @functools.lru_cache(plan.limits.num_adapter_slots + _SPARE_ADAPTERS)
        def read(name: str, version: Any) -> Adapter:
            return read_adapter(Checkpoint(name, small_files=[CONFIG]), pieces, leaves, family, max_rank)

        self._read = read

    def __call__(self, request: LoRARequest) -> Adapter:
        name = os.fspath(request.lora_path)
        try:
            return self._read(name, _version(Path(os.path.expanduser(name))))
        except ValueError as error:
            raise ValueError(f"the adapter {request.lora_name!r} at {name!r} can't be used: {error}") from error


def _version(folder: Path) -> Any:
    """It changes when a trainer saves to the folder again. None for a Hub name."""
    with contextlib.suppress(OSError):
        files = [(folder / name).stat() for name in (CONFIG, WEIGHTS)]
        return tuple((file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files)
    return None
