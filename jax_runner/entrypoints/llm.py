"""The `LLM` class."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from ..config.engine import EngineConfig
from ..config.engine_args import EngineArgs
from ..engine import client
from ..engine.inputs.chat import Conversation, chat_prompts
from ..engine.inputs.chat_template_file import load_chat_template
from ..engine.inputs.prompts import Prompt
from ..engine.inputs.tokenization import read_tokenization
from ..engine.llm_engine import LLMEngine
from ..engine.outputs.pooling_results import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringRequestOutput,
)
from ..engine.outputs.prompt_outputs import HiddenStates, LogprobArray, PromptOutput
from ..engine.outputs.results import RequestOutput, Stats, StepRecord
from ..engine.params import LoRARequest, PoolingParams, RequestOutputKind, SamplingParams
from ..engine.pooling.requests import pooled_outputs
from ..engine.request import RequestGroup, requests_of
from ..models import Family, Model
from ..models.checkpoint.checkpoint import Checkpoint
from ..models.checkpoint.generation import sampling_defaults
from ..models.decoder import Decoder
from ..models.loading.folder_updates import read_folder_updates
from ..models.loading.updates import read_updates
from ..models.saving.checkpoint import MAX_SHARD_BYTES, save_checkpoint
from ..models.saving.export import Export
from ..runner.distributed.placement import engine_jax_config
from ..utils import checks, interrupts, profiling
from .assembly import start_engine
from .beam_search import BeamSearchOutput, BeamSearchParams, beam_search

type Prompts = Prompt | Sequence[Prompt]
type Params = SamplingParams | Sequence[SamplingParams] | None
type Poolings = PoolingParams | Sequence[PoolingParams] | None
type Loras = LoRARequest | Sequence[LoRARequest | None] | None
type Priorities = int | Sequence[int] | None


def _with_options_in_signature[Function: Callable[..., None]](function: Function) -> Function:
    """So that `help` and a notebook's completion show them."""
    *positional, others = inspect.signature(function).parameters.values()
    options = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in dataclasses.fields(EngineConfig)
    ]
    function.__signature__ = inspect.Signature([*positional, *options, others])  # type: ignore[attr-defined]
    return function


class LLM:
    """A model, ready to generate. docs/api.md describes the arguments; None lets the engine fit the machine."""

    @_with_options_in_signature
    def __init__(self, model: str | os.PathLike[str] | Model, **options: Any) -> None:
        self._engine = start_engine(model, **options)
        self._input_processor = self._engine.input_processor
        self._core = self._engine.core
        self._runner = self._engine.runner
        self.model_config = self._engine.model_config
        self.supported_tasks = self.model_config.supported_tasks
        self.llm_engine = LLMEngine(self._core, self._input_processor, self.model_config)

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
        return client.generate(self._core, groups, "Generating" if use_tqdm else None)

    def stream(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        lora_request: Loras = None,
        priority: Priorities = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """`generate`, as an iterator of what each step adds. Closing it aborts its requests."""
        groups = self._process_inputs(prompts, sampling_params, lora_request, priority, tokenization_kwargs)
        return client.stream(self._core, groups, RequestOutputKind.DELTA)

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
        """`generate` for one conversation or a list of them, through the chat template. See docs/chat.md."""
        checks.flag("add_generation_prompt", add_generation_prompt)
        checks.flag("continue_final_message", continue_final_message)
        checks.instance("chat_template_kwargs", chat_template_kwargs, Mapping | None, "a dictionary")
        options: dict[str, Any] = {
            "chat_template": load_chat_template(chat_template, self._input_processor.tokenizer),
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
        prompts = chat_prompts(self._input_processor, messages, options, to_truncate=any(limits))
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
        """For each prompt, the best `beam_width` sequences. It searches `concurrency_limit` prompts at once, or all."""
        return beam_search(
            self._core,
            self._input_processor,
            prompts,
            params,
            loras=lora_request,
            priority=priority,
            concurrency_limit=concurrency_limit,
            use_tqdm=use_tqdm,
        )

    def logprobs(self, prompts: Prompts, *, use_tqdm: bool = False, lora_request: Loras = None) -> list[np.ndarray]:
        """For each prompt of n tokens, [n - 1] in float32: each token's log-probability, given those before it."""
        self._input_processor.check_generates()
        return self._read_prompts(prompts, LogprobArray, use_tqdm, lora_request)

    def hidden_states(
        self, prompts: Prompts, layers: Sequence[int] = (-1,), *, use_tqdm: bool = False, lora_request: Loras = None
    ) -> list[np.ndarray]:
        """For each prompt, [layers, tokens, hidden] in float32. 0 is the embedding, and -1 follows the final norm."""
        plan = self._runner.plan
        depth = len(plan.config.layers)
        checks.instance("layers", layers, list | tuple | range, "a list of integers")
        wanted = tuple(checks.integer("each of layers", layer, -depth - 1, depth) % (depth + 1) for layer in layers)
        if not wanted:
            raise ValueError("layers must name at least one layer")
        if min(wanted) < depth and not isinstance(plan.shapes, Decoder):
            raise ValueError(
                f"layers={checks.brief(layers)} is not supported: your own architecture gives only its last, -1"
            )
        return self._read_prompts(
            prompts, lambda length: HiddenStates(length, wanted, plan.config.hidden_size), use_tqdm, lora_request
        )

    def encode(
        self,
        prompts: Prompts,
        pooling_params: Poolings = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """What `embed` or `classify` gives, as an array in `.outputs.data`. See docs/pooling.md."""
        groups = self._engine.pooling_processor.process(
            prompts, pooling_params, lora_request, task=pooling_task, tokenization_kwargs=tokenization_kwargs
        )
        client.generate(self._core, groups, "Reading" if use_tqdm else None)
        return pooled_outputs(groups)

    def embed(
        self,
        prompts: Prompts,
        *,
        pooling_params: Poolings = None,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """For each prompt, `.outputs.embedding`, pooled and normalised as the checkpoint says."""
        outputs = self.encode(
            prompts,
            pooling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            pooling_task="embed",
            tokenization_kwargs=tokenization_kwargs,
        )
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
        """For each prompt, `.outputs.probs`, by label."""
        outputs = self.encode(
            prompts,
            pooling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            pooling_task="classify",
            tokenization_kwargs=tokenization_kwargs,
        )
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
        """For each document, `.outputs.score`: a cross-encoder's, or a cosine. There is one query, or one for each."""
        scoring = self._engine.pooling_processor.process_pairs(
            queries, documents, pooling_params, lora_request, tokenization_kwargs=tokenization_kwargs
        )
        client.generate(self._core, scoring.groups, "Reading" if use_tqdm else None)
        return scoring.outputs()

    @property
    def model(self) -> Model:
        """The Flax NNX model, on the engine's own arrays. Changes to it reach the engine through `update_weights`."""
        with self._core.lock, interrupts.held(), engine_jax_config():
            self._runner.device_state.check_open()
            if not self._runner.device_state.weights.has_model:
                self._runner.placement.barrier("model")
            return self._runner.device_state.weights.model()

    def update_weights(self, weights: Any) -> None:
        """Takes NNX state of `model` or a mapping of checkpoint names to arrays, whole or in part; or a folder.

        It empties the prefix cache, and unfinished requests go on under the new weights. A bad update changes nothing.
        """
        shapes = self._runner.plan.shapes
        family = self._engine.family
        with self._core.lock, interrupts.held():
            store = self._runner.device_state.weights
            if isinstance(weights, str | os.PathLike):
                weights = Checkpoint(weights)
                if self._engine.pack_adapter is None:
                    weights.check_has_no_adapter()
                updates = read_folder_updates(weights, store.layout, self._family("update_weights from a folder"))
            else:
                updates = read_updates(weights, shapes, family)
            self._runner.device_state.check_open()
            store.check_update(updates)
            origin = store.origin
            if origin is not None and family is not None:
                origin = origin.updated_from(weights, shapes, family)
            self._runner.placement.barrier("update_weights")
            with engine_jax_config():
                self._core.invalidate_cache(lambda: store.update(updates, origin))

    def export_weights(self) -> dict[str, np.ndarray]:
        """The engine's weights on the host, by checkpoint name: the inverse of `update_weights`."""
        with self._exporting("export_weights") as export:
            return dict(export.tensors)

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
        checks.instance("folder", folder, str | os.PathLike, "a path")
        checks.instance("weights", weights, Mapping | Model | None, "NNX state of the model")
        checks.flag("overwrite", overwrite)
        max_shard_bytes = checks.integer("max_shard_bytes", max_shard_bytes, 1)
        if self._runner.plan.config.origin is None:
            raise ValueError("save_pretrained needs a model that came from a checkpoint, whose config.json it writes")
        placement = self._runner.placement
        with self._exporting("save_pretrained", weights) as export, placement.failing_together("save_pretrained"):
            try:
                if not placement.has_peers or jax.process_index() == 0:
                    save_checkpoint(
                        Path(folder).expanduser(),
                        export,
                        tokenizer=self._input_processor.tokenizer,
                        generation_config=self._engine.generation_config,
                        max_shard_bytes=max_shard_bytes,
                        overwrite=overwrite,
                    )
            finally:
                if placement.has_peers:
                    collections.deque(export.tensors, maxlen=0)  # every process takes part in gathering each one

    def load_adapter(self, name: str, model: Model) -> LoRARequest:
        """A request for the adapter of a model from `add_lora`, as it is now. It goes from device to device."""
        checks.instance("name", name, str, "a string")
        checks.instance("model", model, Model, "a model from add_lora")
        if self._engine.pack_adapter is None:
            raise ValueError("load_adapter needs an LLM that was built with enable_lora=True")
        with self._core.lock, interrupts.held(), engine_jax_config():
            self._runner.device_state.check_open()
            self._runner.placement.barrier("load_adapter")
            return self._engine.pack_adapter(name, model)

    def sleep(self, level: int = 1) -> None:
        """Frees the cache until `wake_up`. Level 2 drops the weights too, which an update must then bring back."""
        level = 1 if level is None else checks.integer("level", level, 1, 2)
        with self._core.lock, interrupts.held():
            self._runner.device_state.check_open()
            self._core.sleep()
            if level == 2:
                self._runner.device_state.drop_weights()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """vLLM's tag "weights" needs no work here, since an update allocates them. So only "kv_cache" wakes it."""
        checks.instance("tags", tags, list | tuple | None, "a list of names")
        for tag in tags or ():
            checks.one_of("each of tags", tag, ("weights", "kv_cache"))
        if not tags or "kv_cache" in tags:
            self._core.wake_up()

    def warmup(self, *, use_tqdm: bool = True) -> None:
        """Compiles every program that generating can use. Without it, each compiles at its first use."""
        self._engine.warmup(use_tqdm)

    def log_steps(self) -> contextlib.AbstractContextManager[list[StepRecord]]:
        """`with llm.log_steps() as steps:` fills a list with a record of each step."""
        return self._core.logging_steps()

    def start_profile(self, folder: str | os.PathLike[str] = "jax-runner-profile") -> None:
        """Starts a JAX trace, in which the host's phases are named."""
        profiling.start(folder)

    def stop_profile(self) -> Path:
        """Writes the trace, for XProf or Perfetto, and returns its folder."""
        return profiling.stop()

    def stats(self) -> Stats:
        return self._core.stats()

    def get_tokenizer(self) -> Any:
        if self._input_processor.tokenizer is None:
            raise ValueError("this LLM was built without a tokenizer")
        return self._input_processor.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        try:
            return SamplingParams(**self._sampling_defaults)
        except (ValueError, TypeError) as error:
            raise ValueError(f"generation_config.json can't be followed, so pass sampling_params: {error}") from error

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forgets all cached prefixes. While a request runs, it returns False unless that may be computed again."""
        return self.llm_engine.reset_prefix_cache(reset_running_requests)

    def close(self) -> None:
        """Frees device memory, as dropping the last reference does."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        config = self._runner.plan.config
        limits = self._runner.limits
        name = config.architecture or type(self._runner.plan.shapes).__name__
        device = self._runner.placement.device
        return f"LLM({name}, {config.dtype}, max_model_len={limits.max_model_len}, on {device.device_kind})"

    @functools.cached_property
    def _sampling_defaults(self) -> dict[str, Any]:
        """Read once, since it may warn."""
        config = self.model_config
        return sampling_defaults(self._engine.generation_config, config.vocab_size, config.is_encoder_decoder)

    def _family(self, use: str) -> Family:
        if self._engine.family is None:
            raise ValueError(f"{use} needs a model of a registered family, which names its tensors")
        return self._engine.family

    @contextlib.contextmanager
    def _exporting(self, call: str, weights: Any = None) -> Iterator[Export]:
        """No step or update runs meanwhile, so all tensors are of one version."""
        family = self._family(call)
        shapes = self._runner.plan.shapes
        given = [] if weights is None else read_updates(weights, shapes, None)
        store = self._runner.device_state.weights
        with self._core.lock, interrupts.held(), engine_jax_config(), jax.transfer_guard_device_to_host("allow"):
            self._runner.device_state.check_open()
            self._runner.placement.barrier(call)
            export = Export(shapes, store.origin, family, store.plain, given)
            if not export.is_all_given:  # a trainer may have donated the engine's own
                store.check()
                store.move_in()
            yield export

    def _process_inputs(
        self,
        prompts: Prompts,
        sampling_params: Params,
        loras: Loras,
        priority: Priorities = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestGroup]:
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        return self._input_processor.process(
            prompts, params, loras, priority=priority, tokenization_kwargs=tokenization_kwargs
        )

    def _read_prompts(
        self, prompts: Prompts, make_prompt_output: Callable[[int], PromptOutput], use_tqdm: bool, loras: Loras
    ) -> list[np.ndarray]:
        groups = self._input_processor.process_prompts_only(prompts, make_prompt_output, loras)
        client.generate(self._core, groups, "Reading" if use_tqdm else None)
        for index, request in enumerate(requests_of(groups)):
            if request.pending_prompt_output is not None:
                raise RuntimeError(f"prompt {index} can't be read: {request.completion.error}")
        outputs = [request.prompt_output for request in requests_of(groups)]
        return [output.values for output in outputs if isinstance(output, LogprobArray | HiddenStates)]
