"""An LLM inference engine in JAX for NVIDIA GPUs."""

from typing import TYPE_CHECKING, Any

from .engine.outputs import CompletionOutput, Logprob, RequestOutput
from .engine.params import SamplingParams

if TYPE_CHECKING:
    from .llm import LLM

__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # Deferred, so that `--help` doesn't wait for JAX, and `jax_runner.attention` doesn't import the models.
    if name == "LLM":
        from .llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
