"""Keeps the adapters that requests have named lately, so that a call doesn't read them again."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable
from pathlib import Path

from ...engine.params import LoRARequest
from ...models import Family
from ...models.checkpoint.checkpoint import ADAPTER_CONFIG, SENTENCE_MODULES, Checkpoint
from ...models.checkpoint.tensor_files import FileVersion, check_version, file_version
from ...models.lora.peft_config import MERGE_ADVICE
from ...models.lora.reading import Adapter, AdapterReader
from ...models.lora.targets import LARGE_TABLES, LOOKED_UP
from ...models.lora.tensors import ADAPTER_WEIGHTS
from ..step.spec import Weights
from .stacks import LoRALayout
from .trained import TrainedAdapter, TrainedLoRARequest

_SPARE_ADAPTERS = 8  # kept on the host, beyond those that fit the device


class AdapterLibrary:
    """Maps a `LoRARequest` to its adapter, which it reads from files unless it has done so lately."""

    def __init__(
        self, layout: LoRALayout, family: Family, max_loras: int, base_files: Callable[[], list[Path]] = list
    ) -> None:
        """Makes an empty library.

        `base_files` gives the files that hold the engine's present embedding and head, or none. A copy of either that
        was saved with an adapter then takes no memory.
        """
        reader = AdapterReader(layout.shards.whole, family, layout.targets, layout.max_rank)

        @functools.lru_cache(max_loras + _SPARE_ADAPTERS)
        def read(name: str, versions: tuple[FileVersion | None, ...], base: tuple[Path, ...]) -> Adapter:
            adapter = reader.read(Checkpoint(name, small_files=[ADAPTER_CONFIG, SENTENCE_MODULES]), list(base))
            # Otherwise the config and the weights could be from different saves.
            for path, version in zip(_files(name), versions, strict=True):
                check_version(path, version)
            return _with_places(adapter, layout)

        self._layout = layout
        self._read = read
        self._base_files = base_files

    def __call__(self, request: LoRARequest) -> Adapter | TrainedAdapter:
        if isinstance(request, TrainedLoRARequest):
            if request.adapter.layout is not self._layout:
                raise ValueError(f"the adapter {request.lora_name!r} is another LLM's; call load_adapter on this one")
            return request.adapter
        name = os.fspath(request.lora_path)
        try:
            return self._read(name, tuple(map(file_version, _files(name))), tuple(self._base_files()))
        except ValueError as error:
            raise ValueError(f"the adapter {request.lora_name!r} at {name!r} can't be used: {error}") from error


def while_unchanged(
    files: Callable[[], list[Path]], weights: Callable[[], Weights], layout: LoRALayout
) -> Callable[[], list[Path]]:
    """Returns a function that gives the model's files, until they or the engine's embedding or head change."""
    versions = {path: file_version(path) for path in files()}
    leaves = [layout.targets.leaves[path] for path in layout.large_tables]
    loaded = {leaf: weakref.ref(weights()[leaf]) for leaf in leaves}

    def unchanged_files() -> list[Path]:
        present = dict(enumerate(weights()))
        is_loaded = all((table := ref()) is not None and table is present.get(leaf) for leaf, ref in loaded.items())
        return list(versions) if is_loaded and versions == {path: file_version(path) for path in versions} else []

    return unchanged_files


def _with_places(adapter: Adapter, layout: LoRALayout) -> Adapter:
    """Limits an adapter that has tables of its own to the LoRA indices that have room for them."""
    num_large = len({id(table) for path, table in adapter.tables.items() if path in LARGE_TABLES})
    if num_large > layout.max_large_tables:
        raise ValueError(
            "it has an embedding or a head of its own, and the GPU has too little memory to spare for that; leave more "
            f"beside the cache, with a smaller kv_cache_memory_bytes. {MERGE_ADVICE}"
        )
    needs_room = num_large or adapter.tables.keys() & LOOKED_UP
    return dataclasses.replace(adapter, num_places=layout.num_table_owners) if needs_room else adapter


def _files(name: str) -> list[Path]:
    """Returns the paths of an adapter's files. For a Hub name they don't exist, and so never change."""
    return [Path(os.path.expanduser(name), file) for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
