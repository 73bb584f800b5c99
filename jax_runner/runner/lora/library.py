"""Keeps the adapters that requests have named lately, so that a call doesn't read them again."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from ...engine.params import LoRARequest
from ...models import Family
from ...models.loading.adapter_config import ADAPTER_CONFIG
from ...models.loading.adapters import ADAPTER_WEIGHTS, Adapter, AdapterReader
from ...models.loading.checkpoint import Checkpoint
from ...models.loading.tensor_files import FileVersion, check_version, file_version
from .stacks import LoRALayout
from .trained import TrainedAdapter, TrainedLoRARequest

_SPARE_ADAPTERS = 8  # kept on the host, beyond those that fit the device


class AdapterLibrary:
    def __init__(
        self, layout: LoRALayout, family: Family, max_loras: int, base_files: Callable[[], list[Path]] | None = None
    ) -> None:
        """`base_files` are the model's own, against which an embedding that was saved with an adapter is checked."""
        reader = AdapterReader(layout.shards.whole, family, layout.pieces, layout.max_rank, base_files)

        @functools.lru_cache(max_loras + _SPARE_ADAPTERS)
        def read(name: str, versions: tuple[FileVersion | None, ...]) -> Adapter:
            adapter = reader.read(Checkpoint(name, small_files=[ADAPTER_CONFIG]))
            # Otherwise the config and the weights could be from different saves.
            for path, version in zip(_files(name), versions, strict=True):
                check_version(path, version)
            return adapter

        self._layout = layout
        self._read = read

    def __call__(self, request: LoRARequest) -> Adapter | TrainedAdapter:
        if isinstance(request, TrainedLoRARequest):
            if request.adapter.layout is not self._layout:
                raise ValueError(f"the adapter {request.lora_name!r} is another LLM's; call load_adapter on this one")
            return request.adapter
        name = os.fspath(request.lora_path)
        try:
            return self._read(name, tuple(map(file_version, _files(name))))
        except ValueError as error:
            raise ValueError(f"the adapter {request.lora_name!r} at {name!r} can't be used: {error}") from error


def _files(name: str) -> list[Path]:
    """For a Hub name they don't exist, and so never change."""
    return [Path(os.path.expanduser(name), file) for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
