"""The calls on an engine's weights: reading, updating and saving them, and freeing memory for a trainer.

Each runs between two steps, under the engine's lock. On several hosts, all processes must make the same call.
"""

import collections
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..engine.params import LoRARequest
from ..models import Family, Model
from ..models.checkpoint.checkpoint import Checkpoint
from ..models.loading.updates import read_folder_updates, read_updates
from ..models.saving.checkpoint import save_checkpoint
from ..models.saving.export import Export
from ..runner.distributed.placement import engine_jax_config
from ..utils import checks, interrupts
from .assembly import Engine


class EngineWeights:
    """Implements `LLM`'s calls on weights. `LLM`'s docstrings describe their arguments."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._core = engine.core
        self._shapes = engine.runner.plan.shapes
        self._placement = engine.runner.placement
        self._device_state = engine.runner.device_state
        self._store = self._device_state.weights

    def model(self) -> Model:
        with self._core.lock, interrupts.held(), engine_jax_config():
            self._device_state.check_open()
            if not self._store.has_model:
                self._placement.barrier("model")
            return self._store.model()

    def update(self, weights: Any) -> None:
        family = self._engine.family
        with self._core.lock, interrupts.held():
            if isinstance(weights, str | os.PathLike):
                weights = Checkpoint(weights)
                if self._engine.pack_adapter is None:
                    weights.check_has_no_adapter()
                updates = read_folder_updates(weights, self._store.layout, self._family("update_weights from a folder"))
            else:
                updates = read_updates(weights, self._shapes, family)
            self._device_state.check_open()
            self._store.check_update(updates)
            origin = self._store.origin
            if origin is not None and family is not None:
                origin = origin.updated_from(weights, self._shapes, family)
            self._placement.barrier("update_weights")
            with engine_jax_config():
                self._core.invalidate_cache(lambda: self._store.update(updates, origin))

    def export(self) -> dict[str, np.ndarray]:
        with self._exporting("export_weights") as export:
            return dict(export.tensors)

    def save(self, folder: str | os.PathLike[str], weights: Any, overwrite: bool, max_shard_bytes: int) -> None:
        checks.instance("folder", folder, str | os.PathLike, "a path")
        checks.instance("weights", weights, Mapping | Model | None, "NNX state of the model")
        checks.flag("overwrite", overwrite)
        max_shard_bytes = checks.integer("max_shard_bytes", max_shard_bytes, 1)
        if self._shapes.config.origin is None:
            raise ValueError("save_pretrained needs a model that came from a checkpoint, whose config.json it writes")
        with self._exporting("save_pretrained", weights) as export, self._placement.failing_together("save_pretrained"):
            try:
                if not self._placement.has_peers or jax.process_index() == 0:
                    save_checkpoint(
                        Path(folder).expanduser(),
                        export,
                        tokenizer=self._engine.input_processor.tokenizer,
                        generation_config=self._engine.generation_config,
                        max_shard_bytes=max_shard_bytes,
                        overwrite=overwrite,
                    )
            finally:
                if self._placement.has_peers:
                    collections.deque(export.tensors, maxlen=0)  # every process takes part in gathering each tensor

    def load_adapter(self, name: str, model: Model) -> LoRARequest:
        checks.instance("name", name, str, "a string")
        checks.instance("model", model, Model, "a model from add_lora")
        if self._engine.pack_adapter is None:
            raise ValueError("load_adapter needs an LLM that was built with enable_lora=True")
        with self._core.lock, interrupts.held(), engine_jax_config():
            self._device_state.check_open()
            self._placement.barrier("load_adapter")
            return self._engine.pack_adapter(name, model)

    def sleep(self, level: int | None) -> None:
        level = checks.optional_integer("level", level, 1, 2)
        with self._core.lock, interrupts.held():
            self._device_state.check_open()
            self._core.sleep()
            if level == 2:
                self._device_state.drop_weights()

    def wake_up(self, tags: Sequence[str] | None) -> None:
        checks.instance("tags", tags, list | tuple | None, "a list of names")
        for tag in tags or ():
            checks.one_of("each of tags", tag, ("weights", "kv_cache"))
        if not tags or "kv_cache" in tags:
            self._core.wake_up()

    def _family(self, use: str) -> Family:
        if self._engine.family is None:
            raise ValueError(f"{use} needs a model of a registered family, which names its tensors")
        return self._engine.family

    @contextlib.contextmanager
    def _exporting(self, call: str, weights: Any = None) -> Iterator[Export]:
        """Yields the tensors by checkpoint name. No step or update runs meanwhile, so all are of one version."""
        family = self._family(call)
        given = [] if weights is None else read_updates(weights, self._shapes, None)
        with self._core.lock, interrupts.held(), engine_jax_config(), jax.transfer_guard_device_to_host("allow"):
            self._device_state.check_open()
            self._placement.barrier(call)
            export = Export(self._shapes, self._store.origin, family, self._store.plain, given)
            if not export.is_all_given:  # a trainer may have donated the engine's own
                self._store.check()
                self._store.reload()
            yield export
