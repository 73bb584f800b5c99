"""vLLM's `sharded_state` calls. What they save is an ordinary checkpoint, from which each device takes its part."""

import os
from pathlib import Path
from typing import Any

from ..entrypoints.llm import LLM
from ..models.saving.checkpoint import MAX_SHARD_BYTES
from ..utils import checks

# vLLM's script then copies the original's small files to the path, and their index would name the wrong files.
_SUBFOLDER = "sharded_state"


class ShardedStateLoader:
    """The patterns of file names, which vLLM's scripts show in their help."""

    TP_ONLY_PATTERN = f"{_SUBFOLDER}/*.safetensors"
    PP_AND_TP_PATTERN = TP_ONLY_PATTERN


class ShardedStateSaver:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def save_sharded_state(
        self, path: str | os.PathLike[str], pattern: str | None = None, max_size: int | None = None
    ) -> None:
        checks.one_of("pattern", pattern, (None, ShardedStateLoader.TP_ONLY_PATTERN))
        max_size = checks.optional_integer("max_size", max_size, 1)
        self._llm.save_pretrained(Path(path, _SUBFOLDER), max_shard_bytes=max_size or MAX_SHARD_BYTES)


def find_sharded_state(model: Any) -> Path:
    checks.instance("with load_format='sharded_state', model", model, str | os.PathLike, "a folder")
    folder = Path(model, _SUBFOLDER).expanduser()
    if not folder.is_dir():
        raise ValueError(
            f"load_format='sharded_state' reads what jax-runner's save_sharded_state wrote, and there is no "
            f"{str(folder)!r}; vLLM's own shards can't be read, so load the checkpoint that they came from"
        )
    return folder
