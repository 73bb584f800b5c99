"""The options with which vLLM's scripts ask for token embeddings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..engine.params import PoolingParams
from ..utils import checks

TOKEN_EMBED = "token_embed"


@dataclasses.dataclass(frozen=True)
class LateChunkingParams:
    chunk_size: int  # in tokens, special ones included

    def __post_init__(self) -> None:
        checks.integer("chunk_size", self.chunk_size, 1)


@dataclasses.dataclass(kw_only=True, slots=True)
class CompatPoolingParams(PoolingParams):
    late_chunking_params: LateChunkingParams | None = None  # None: a vector for each token

    def __post_init__(self) -> None:
        chunking = self.late_chunking_params
        checks.instance("late_chunking_params", chunking, LateChunkingParams | None, "a LateChunkingParams")
        if chunking is not None:
            # The engine's own pooling refuses this task, where it would overlook the field.
            checks.one_of("with late_chunking_params, task", self.task, (TOKEN_EMBED, None))
            self.task = TOKEN_EMBED
        checks.one_of("task", self.task, ("embed", "classify", TOKEN_EMBED, None))
        checks.instance("use_activation", self.use_activation, bool | None, "True or False")
        self.dimensions = checks.optional_integer("dimensions", self.dimensions, 1)


def asks_for_token_embeddings(pooler_config: Any) -> bool:
    return isinstance(pooler_config, Mapping) and pooler_config.get("task") == TOKEN_EMBED


def as_embedding_model(options: Mapping[str, Any]) -> dict[str, Any]:
    """The engine loads no head, and the task is left to `token_embeddings.py`."""
    checks.one_of(f"with the task {TOKEN_EMBED!r}, convert", options.get("convert", "auto"), ("auto", "none", "embed"))
    pooler_config = {name: value for name, value in options["pooler_config"].items() if name != "task"}
    return {**options, "convert": "embed", "pooler_config": pooler_config}
