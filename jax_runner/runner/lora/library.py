"""Keeps the adapters that requests have named lately, so that a call doesn't read them again."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import jax

from ...engine.params import LoRARequest
from ...models import Family
from ...models.loading.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, read_adapter
from ...models.loading.checkpoint import Checkpoint
from .stacks import LoRALayout

_SPARE_ADAPTERS = 8  # kept on the host, beyond those that fit the device


class AdapterLibrary:
    def __init__(self, layout: LoRALayout, family: Family, max_loras: int) -> None:
        leaves = jax.tree.leaves(layout.shards.whole)

        @functools.lru_cache(max_loras + _SPARE_ADAPTERS)
        def read(name: str, version: Any) -> Adapter:
            source = Checkpoint(name, small_files=[ADAPTER_CONFIG])
            return read_adapter(source, layout.pieces, leaves, family, layout.max_rank)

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
        files = [(folder / name).stat() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
        return tuple((file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files)
    return None
