"""An LLM inference engine in JAX for NVIDIA GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from .config.engine_args import AsyncEngineArgs, EngineArgs
from .engine.inputs.prompts import TextPrompt, TokensPrompt
from .engine.outputs.results import CompletionOutput, Logprob, RequestOutput
from .engine.params import LoRARequest, PoolingParams, RequestOutputKind, SamplingParams, StructuredOutputsParams
from .engine.pooling.results import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingRequestOutput,
    ScoringRequestOutput,
)

if TYPE_CHECKING:
    from .entrypoints.async_llm import AsyncLLM
    from .entrypoints.beam_search import BeamSearchParams
    from .entrypoints.llm import LLM
    from .models.registry import register_model

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "BeamSearchParams",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "register_model",
]
_DEFERRED = {
    "LLM": ".entrypoints.llm",
    "AsyncLLM": ".entrypoints.async_llm",
    "BeamSearchParams": ".entrypoints.beam_search",
    "register_model": ".models.registry",
}


def __getattr__(name: str) -> Any:
    # Deferred, so that `--help` doesn't wait for JAX, and `jax_runner.attention` doesn't import the models.
    if name in _DEFERRED:
        return getattr(importlib.import_module(_DEFERRED[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
