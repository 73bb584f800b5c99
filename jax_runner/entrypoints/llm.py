"""The `LLM` class, which gives a caller's arguments to the engine's processors and runs the requests.

A prompt's way: the `InputProcessor` tokenizes it and makes a `RequestGroup`, with a `Request` for each of `n` samples.
`client.generate` adds those to the `EngineCore`, which queues each with a `Scheduler`, and steps until all have ended.
"""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..config.engine import EngineConfig
from ..config.engine_args import EngineArgs
from ..engine import client
from ..engine.inputs.chat import Conversation, chat_prompts
from ..engine.inputs.chat_template import load_chat_template
from ..engine.inputs.prompts import Prompt
from ..engine.inputs.tokenization import read_tokenization
from ..engine.llm_engine import LLMEngine
from ..engine.outputs.results import RequestOutput, Stats, StepRecord
from ..engine.params import LoRARequest, PoolingParams, RequestOutputKind, SamplingParams
from ..engine.pooling.prompt_values import hidden_states_job, logprobs_job
from ..engine.pooling.requests import PrefillJob, pooled_outputs
from ..engine.pooling.results import ClassificationRequestOutput, EmbeddingRequestOutput, Pooled, ScoringRequestOutput
from ..engine.request import RequestGroup
from ..models import Model
from ..models.saving.checkpoint import MAX_SHARD_BYTES
from ..utils import checks, profiling
from .assembly import start_engine
from .beam_search import BeamSearchOutput, BeamSearchParams, beam_search
from .weights import EngineWeights

type Prompts = Prompt | Sequence[Prompt]
type Params = SamplingParams | Sequence[SamplingParams] | None
type Poolings = PoolingParams | Sequence[PoolingParams] | None
type Loras = LoRARequest | Sequence[LoRARequest | None] | None
type Priorities = int | Sequence[int] | None


def _with_options_in_signature[Function: Callable[..., None]](function: Function) -> Function:
    """Adds the engine's options to a signature, so that `help` and a notebook's completion show them."""
    *positional, others = inspect.signature(function).parameters.values()
    options = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in dataclasses.fields(EngineConfig)
    ]
    function.__signature__ = inspect.Signature([*positional, *options, others])  # type: ignore[attr-defined]
    return function


class LLM:
    """A model, ready to generate. `EngineConfig` lists the options, and None lets the engine fit the machine."""

    @_with_options_in_signature
    def __init__(self, model: str | os.PathLike[str] | Model, **options: Any) -> None:
        self.engine = start_engine(model, **options)  # internal: `AsyncLLM` and the server share its parts
        self.model_config = self.engine.model_config
        self.supported_tasks = self.model_config.supported_tasks
        self.llm_engine = LLMEngine(self.engine.core, self.engine.input_processor, self.model_config)
        self._weights = EngineWeights(self.engine)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        priority: Priorities = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or a list of them, and returns the results in the same order.

        A prompt is a string, ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`. The parameters are one object, or
        one per prompt; with none, the checkpoint's `generation_config.json` supplies them.
        """
        groups = self._process_inputs(prompts, sampling_params, lora_request, priority, tokenization_kwargs)
        return client.generate(self.engine.core, groups, "Generating" if use_tqdm else None)

    def stream(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        lora_request: Loras = None,
        priority: Priorities = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Runs `generate` as an iterator of what each step adds. Closing the iterator aborts its requests."""
        groups = self._process_inputs(prompts, sampling_params, lora_request, priority, tokenization_kwargs)
        return client.stream(self.engine.core, groups, RequestOutputKind.DELTA)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: Priorities = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Runs `generate` on one conversation or a list of them, through the chat template."""
        checks.flag("add_generation_prompt", add_generation_prompt)
        checks.flag("continue_final_message", continue_final_message)
        checks.instance("chat_template_kwargs", chat_template_kwargs, Mapping | None, "a dictionary")
        options: dict[str, Any] = {
            "chat_template": load_chat_template(chat_template, self.engine.input_processor.tokenizer),
            "chat_template_content_format": chat_template_content_format,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
        }
        tokenization = read_tokenization(tokenization_kwargs)
        if tokenization_kwargs and tokenization_kwargs.get("add_special_tokens"):
            raise ValueError("add_special_tokens=True does not apply to chat, whose template writes them")
        each_params = sampling_params if isinstance(sampling_params, list | tuple) else [sampling_params]
        limits = [tokenization.max_tokens, *(getattr(one, "truncate_prompt_tokens", None) for one in each_params)]
        options |= chat_template_kwargs or {}
        prompts = chat_prompts(self.engine.input_processor, messages, options, to_truncate=any(limits))
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
            tokenization_kwargs=tokenization_kwargs,
        )

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        lora_request: Loras = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
        priority: Priorities = None,
    ) -> list[BeamSearchOutput]:
        """Returns each prompt's best `beam_width` sequences. `concurrency_limit` bounds the prompts in progress."""
        return beam_search(self.engine, prompts, params, lora_request, priority, concurrency_limit, use_tqdm)

    def logprobs(self, prompts: Prompts, *, use_tqdm: bool = False, lora_request: Loras = None) -> list[np.ndarray]:
        """Returns [n - 1] in float32 for each prompt of n tokens: each token's log-probability after those before."""
        return self._run(logprobs_job(self.engine.input_processor, prompts, lora_request), use_tqdm)

    def hidden_states(
        self, prompts: Prompts, layers: Sequence[int] = (-1,), *, use_tqdm: bool = False, lora_request: Loras = None
    ) -> list[np.ndarray]:
        """Returns [layers, tokens, hidden] in float32 for each prompt. 0 is the embedding, and -1 the final norm."""
        job = hidden_states_job(self.engine.input_processor, self.engine.hidden_shape, prompts, layers, lora_request)
        return self._run(job, use_tqdm)

    def encode(
        self,
        prompts: Prompts,
        pooling_params: Poolings = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Pooled]:
        """Returns what `embed` or `classify` would, as an array in `.outputs.data`."""
        return self._pool(pooling_task, prompts, pooling_params, use_tqdm, lora_request, tokenization_kwargs)

    def embed(
        self,
        prompts: Prompts,
        *,
        pooling_params: Poolings = None,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Returns each prompt's `.outputs.embedding`, pooled and normalised as the checkpoint says."""
        outputs = self._pool("embed", prompts, pooling_params, use_tqdm, lora_request, tokenization_kwargs)
        return list(map(EmbeddingRequestOutput.from_base, outputs))

    def classify(
        self,
        prompts: Prompts,
        *,
        pooling_params: Poolings = None,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Returns each prompt's `.outputs.probs`, by label."""
        outputs = self._pool("classify", prompts, pooling_params, use_tqdm, lora_request, tokenization_kwargs)
        return list(map(ClassificationRequestOutput.from_base, outputs))

    def score(
        self,
        queries: Prompts,
        documents: Prompts,
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Returns each document's `.outputs.score`, a cross-encoder's or a cosine. There is one query, or one each."""
        job = self.engine.pooling_processor.process_pairs(
            queries, documents, pooling_params, lora_request, tokenization_kwargs=tokenization_kwargs
        )
        return self._run(job, use_tqdm)

    @property
    def model(self) -> Model:
        """The Flax NNX model, on the engine's own arrays. Changes to it reach the engine through `update_weights`."""
        return self._weights.model()

    def update_weights(self, weights: Any) -> None:
        """Takes NNX state of `model` or a mapping of checkpoint names to arrays, whole or in part; or a folder.

        It empties the prefix cache, and unfinished requests go on under the new weights. A bad update changes nothing.
        """
        self._weights.update(weights)

    def export_weights(self) -> dict[str, np.ndarray]:
        """Returns the engine's weights on the host, by checkpoint name: the inverse of `update_weights`."""
        return self._weights.export()

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        weights: Any = None,
        overwrite: bool = False,
        *,
        max_shard_bytes: int = MAX_SHARD_BYTES,
    ) -> None:
        """Writes a folder that transformers, vLLM and `LLM` load. If it fails, what was there stays whole.

        `weights` is a trainer's NNX state, which is saved in its own type in place of the engine's. Without
        `overwrite`, the only weights that a save replaces are those of this model's own earlier save.
        """
        self._weights.save(folder, weights, overwrite, max_shard_bytes)

    def load_adapter(self, name: str, model: Model) -> LoRARequest:
        """Returns a request for the present adapter of a model from `add_lora`. It is copied from device to device."""
        return self._weights.load_adapter(name, model)

    def sleep(self, level: int = 1) -> None:
        """Frees the cache until `wake_up`. Level 2 drops the weights too, which an update must then bring back."""
        self._weights.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Restores the cache, unless `tags` has only vLLM's "weights", which an update allocates by itself."""
        self._weights.wake_up(tags)

    def warmup(self, *, use_tqdm: bool = True) -> None:
        """Compiles every program that generating can use. Without it, each compiles at its first use."""
        self.engine.warmup(use_tqdm)

    def log_steps(self) -> contextlib.AbstractContextManager[list[StepRecord]]:
        """Returns a context manager whose list gets a record of each step: `with llm.log_steps() as steps:`."""
        return self.engine.core.logging_steps()

    def start_profile(self, folder: str | os.PathLike[str] = "jax-runner-profile") -> None:
        """Starts a JAX trace, in which the host's phases are named."""
        profiling.start(folder)

    def stop_profile(self) -> Path:
        """Writes the trace, for XProf or Perfetto, and returns its folder."""
        return profiling.stop()

    def stats(self) -> Stats:
        return self.engine.core.stats()

    def get_tokenizer(self) -> Any:
        return self.engine.input_processor.require_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        try:
            return SamplingParams(**self.engine.sampling_defaults)
        except (ValueError, TypeError) as error:
            raise ValueError(f"generation_config.json can't be followed, so pass sampling_params: {error}") from error

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forgets all cached prefixes. While a request runs, it returns False unless that may be computed again."""
        return self.llm_engine.reset_prefix_cache(reset_running_requests)

    def close(self) -> None:
        """Frees device memory, as dropping the last reference does."""
        self.engine.core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM({self.engine.summary})"

    def _process_inputs(
        self,
        prompts: Prompts,
        params: Params,
        loras: Loras,
        priority: Priorities,
        tokenization_kwargs: Mapping[str, Any] | None,
    ) -> list[RequestGroup]:
        params = self.get_default_sampling_params() if params is None else params
        return self.engine.input_processor.process(
            prompts, params, loras, priority=priority, tokenization_kwargs=tokenization_kwargs
        )

    def _pool(
        self,
        task: str | None,
        prompts: Prompts,
        params: Poolings,
        use_tqdm: bool,
        loras: Loras,
        tokenization_kwargs: Mapping[str, Any] | None,
    ) -> list[Pooled]:
        processor = self.engine.pooling_processor
        groups = processor.process(prompts, params, loras, task=task, tokenization_kwargs=tokenization_kwargs)
        return self._run(PrefillJob(groups, lambda: pooled_outputs(groups)), use_tqdm)

    def _run[Output](self, job: PrefillJob[Output], use_tqdm: bool) -> list[Output]:
        client.generate(self.engine.core, job.groups, "Reading" if use_tqdm else None)
        return job.outputs()
