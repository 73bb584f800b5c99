"""The engine for callers with their own loop."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ..utils import checks
from .client import EngineClient
from .core import EngineCore
from .inputs.input_processor import InputProcessor
from .inputs.prompts import Prompt
from .outputs.results import RequestOutput
from .params import LoRARequest, SamplingParams


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineModelConfig:
    """What an engine runs, once its options are fitted to the machine. The names are those of vLLM's `ModelConfig`."""

    model: str  # the Hub name or folder, as given; for a model in memory, its architecture
    dtype: str
    max_model_len: int  # the effective one
    vocab_size: int
    hidden_size: int
    max_logprobs: int
    supported_tasks: tuple[str, ...] = ("generate",)  # also "transcription", "embed" and "classify"
    seed: int = 0
    revision: str | None = None  # None: the default branch, or a folder
    hf_config: Any = dataclasses.field(default=None, repr=False)  # config.json's fields as attributes; None without one

    @property
    def hf_text_config(self) -> Any:
        return self.hf_config

    @property
    def runner_type(self) -> str:
        return "generate" if "generate" in self.supported_tasks else "pooling"

    @property
    def is_encoder_decoder(self) -> bool:
        return "transcription" in self.supported_tasks

    def get_vocab_size(self) -> int:
        return self.vocab_size

    def get_hidden_size(self) -> int:
        return self.hidden_size


class LLMEngine:
    """The class of `LLM.llm_engine`. It shares steps with `generate`, but neither sees the other's outputs."""

    def __init__(self, core: EngineCore, input_processor: InputProcessor, model_config: EngineModelConfig) -> None:
        self.model_config = model_config
        self._core = core
        self._input_processor = input_processor
        self._client = EngineClient(core)

    @property
    def tokenizer(self) -> Any:
        return self._input_processor.tokenizer

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        arrival_time: float | None = None,  # by `time.time`, for its metrics; None: now
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        priority: int = 0,
    ) -> str:
        """Queues a request, and returns its id."""
        checks.instance("request_id", request_id, str, "a string")
        self._client.check_unused(request_id)  # before it uses up a seed
        group = self._input_processor.process_one(
            request_id, prompt, params, lora_request, priority, tokenization_kwargs, arrival_time
        )
        self._client.add([group])
        return request_id

    def step(self) -> list[RequestOutput]:
        """Runs one step, and returns the output of each request that has new tokens, as its `output_kind` asks.

        With `async_scheduling`, a step's tokens come with the next call.
        """
        with self._core.lock:
            self._core.step()
            return self._client.take_outputs()

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drops requests, with no further output. Ids that are unknown or finished are ignored."""
        checks.instance("request_ids", request_ids, Iterable, "a string or a list of strings")
        ids = [request_ids] if isinstance(request_ids, str) else list(request_ids)
        for request_id in ids:
            checks.instance("each of request_ids", request_id, str, "a string")
        self._client.abort(ids)

    def has_unfinished_requests(self) -> bool:
        return self._client.has_unfinished_requests

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forgets all cached prefixes. While a request runs, it returns False unless that may be computed again."""
        checks.flag("reset_running_requests", reset_running_requests)
        if not reset_running_requests:
            return self._core.reset_prefix_cache()
        self._core.invalidate_cache(lambda: None)
        return True
