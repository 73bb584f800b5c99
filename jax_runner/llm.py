"""The `LLM` class."""

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from . import assembly, checks, profiling, sources
from .chat import Conversation, chat_prompts
from .engine import calls
from .engine.intake import Prompt, as_prompt_list
from .engine.llm_engine import LLMEngine
from .engine.outputs import RequestOutput, Stats, StepRecord
from .engine.params import LoRARequest, SamplingParams
from .engine.readouts import HiddenStates, LogprobArray, Readout
from .engine.request import RequestGroup, requests_of
from .models import Model
from .models.decoder import Decoder
from .models.generation import sampling_defaults
from .models.updates import read_updates
from .models.weights import pieces_of
from .runner.compile_cache import persistent_cache
from .runner.options import RunnerOptions
from .runner.placement import own_settings, place

type Prompts = Prompt | Sequence[Prompt]
type Params = SamplingParams | Sequence[SamplingParams] | None
type Loras = LoRARequest | Sequence[LoRARequest | None] | None

# vLLM's options that aren't built, with the value at which each asks for nothing.
_UNBUILT = {
    "pipeline_parallel_size": 1,
    "quantization": None,
    "kv_cache_dtype": "auto",
    "enable_chunked_prefill": True,
    "trust_remote_code": False,
}


class LLM:
    """A model, ready to generate. docs/api.md describes the arguments; None lets the engine fit the machine."""

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        *,
        tokenizer: Any = None,
        revision: str | None = None,
        dtype: Any = "auto",
        skip_tokenizer_init: bool = False,
        hf_overrides: Mapping[str, Any] | None = None,
        load_format: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        block_size: int = 16,
        gpu_memory_utilization: float | None = None,
        kv_cache_memory_bytes: int | None = None,
        num_gpu_blocks_override: int | None = None,
        enable_prefix_caching: bool = True,
        async_scheduling: bool = True,
        enforce_eager: bool = False,
        token_buckets: Sequence[int] | None = None,
        attention_backend: str = "auto",
        seed: int | None = 0,
        max_logprobs: int = 20,
        logprobs_mode: str = "raw_logprobs",
        speculative_config: Mapping[str, Any] | None = None,
        enable_lora: bool = False,
        max_loras: int = 1,
        max_lora_rank: int = 16,
        tensor_parallel_size: int = 1,
        data_parallel_size: int = 1,
        decode_context_parallel_size: int = 1,
        capture_collectives: bool = False,
        use_tqdm_on_load: bool = True,
        **unbuilt: Any,
    ) -> None:
        checks.refuse_unbuilt(unbuilt, _UNBUILT)
        checks.instance("model", model, str | os.PathLike | Model, "a Hub name, a folder or a jax_runner.models.Model")
        if not hasattr(tokenizer, "backend_tokenizer"):
            checks.instance(
                "tokenizer", tokenizer, str | os.PathLike | None, "a Hub name, a folder or a fast tokenizer"
            )
        checks.instance("revision", revision, str | None, "a string")
        checks.instance("hf_overrides", hf_overrides, Mapping | None, "a dictionary")
        checks.one_of("load_format", load_format, ("auto", "safetensors", "dummy"))
        checks.flag("skip_tokenizer_init", skip_tokenizer_init)
        checks.flag("enable_prefix_caching", enable_prefix_caching)
        checks.flag("async_scheduling", async_scheduling)
        if skip_tokenizer_init and tokenizer is not None:
            raise ValueError(f"tokenizer={tokenizer!r} and skip_tokenizer_init=True contradict each other")
        seed = checks.optional_integer("seed", seed) or 0
        options = RunnerOptions(
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            block_size=block_size,
            gpu_memory_utilization=gpu_memory_utilization,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            num_gpu_blocks_override=num_gpu_blocks_override,
            enforce_eager=enforce_eager,
            token_buckets=token_buckets,
            attention_backend=attention_backend,
            max_logprobs=max_logprobs,
            logprobs_mode=logprobs_mode,
            speculative_config=speculative_config,
            enable_lora=enable_lora,
            max_loras=max_loras,
            max_lora_rank=max_lora_rank,
            tensor_parallel_size=tensor_parallel_size,
            data_parallel_size=data_parallel_size,
            decode_context_parallel_size=decode_context_parallel_size,
            capture_collectives=capture_collectives,
        )

        device = assembly.start_device(options)
        placement, dummy_seed = place(device, options), seed if load_format == "dummy" else None
        loading: dict[str, Any] = {"dummy_seed": dummy_seed, "device": device, "progress": use_tqdm_on_load}
        if isinstance(model, Model):
            if revision is not None or hf_overrides or load_format != "auto":
                raise ValueError(
                    "revision, hf_overrides and load_format apply to checkpoints, not to a model in memory"
                )
            source = sources.from_memory(model, dtype=dtype, tokenizer=tokenizer)
        else:
            source = sources.from_checkpoint(
                model,
                revision=revision,
                overrides=hf_overrides or {},
                dtype=dtype,
                tokenizer=tokenizer,
                skip_tokenizer=skip_tokenizer_init,
                **loading,
            )
        self._family, self._tokenizer = source.family, source.tokenizer
        self._generation_config = source.generation_config
        draft = sources.for_drafts(options.speculation, source, **loading)
        if placement.has_peers:
            assembly.check_peers(source, draft, options, seed, enable_prefix_caching, async_scheduling)
        self._runner = assembly.start_runner(source, draft, options, placement)
        self._core = assembly.start_core(self._runner, enable_prefix_caching, async_scheduling)
        self._intake = assembly.start_intake(source, self._runner.plan, options, seed)
        self._request_ids = map(str, itertools.count())
        self.llm_engine = LLMEngine(self._core, self._intake)

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, use_tqdm: bool = True, lora_request: Loras = None
    ) -> list[RequestOutput]:
        """Completes one prompt or a list of them, and returns the results in the same order.

        A prompt is a string, ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`. The parameters are one object, or
        one per prompt; with none, the checkpoint's `generation_config.json` supplies them.
        """
        groups = self._make_groups(prompts, sampling_params, lora_request)
        calls.run(self._core, requests_of(groups), "Generating" if use_tqdm else None)
        return self._core.outputs(groups)

    def stream(
        self, prompts: Prompts, sampling_params: Params = None, *, lora_request: Loras = None
    ) -> Generator[RequestOutput, None, None]:
        """`generate`, as an iterator of what each step adds. Closing it aborts its requests."""
        return calls.follow(self._core, self._make_groups(prompts, sampling_params, lora_request), deltas=True)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them, through the chat template."""
        checks.instance("chat_template", chat_template, str | None, "a string")
        checks.flag("add_generation_prompt", add_generation_prompt)
        checks.flag("continue_final_message", continue_final_message)
        checks.instance("tools", tools, list | tuple | None, "a list")
        checks.instance("chat_template_kwargs", chat_template_kwargs, Mapping | None, "a dictionary")
        options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
        }
        prompts = chat_prompts(self._tokenizer, self._intake, messages, options | dict(chat_template_kwargs or {}))
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request)

    def logprobs(self, prompts: Prompts, *, use_tqdm: bool = False, lora_request: Loras = None) -> list[np.ndarray]:
        """For each prompt of n tokens, [n - 1] in float32: each token's log-probability, given those before it."""
        return self._read_out(prompts, LogprobArray, use_tqdm, lora_request)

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
            raise ValueError(f"layers={layers!r} is not supported: your own architecture gives only its last, -1")
        return self._read_out(
            prompts, lambda length: HiddenStates(length, wanted, plan.config.hidden_size), use_tqdm, lora_request
        )

    @property
    def model(self) -> Model:
        """The Flax NNX model, on the engine's own arrays. Changes to it reach the engine through `update_weights`."""
        with self._core.lock, own_settings():
            self._runner.check_open()
            if not self._runner.weights.has_model:
                self._runner.placement.meet("model")
            return self._runner.weights.model()

    def update_weights(self, weights: Any) -> None:
        """Takes NNX state of `model`, or a mapping of checkpoint names to arrays, whole or in part.

        It empties the prefix cache, and unfinished requests go on under the new weights. A bad update changes nothing.
        """
        updates = read_updates(weights, self._runner.plan.shapes, self._family)
        with self._core.lock:
            self._runner.check_open()
            self._runner.weights.check_update(updates)
            self._runner.placement.meet("update_weights")
            with self._core.forgetting(), own_settings():
                self._runner.weights.update(updates)

    def sleep(self, level: int = 1) -> None:
        """Frees the cache until `wake_up`. The weights stay where they are."""
        checks.refuse_unbuilt({"level": level}, {"level": 1})
        self._runner.check_open()
        self._core.sleep()

    def wake_up(self) -> None:
        self._core.wake_up()

    def warmup(self, *, use_tqdm: bool = True) -> None:
        """Compiles every program that this configuration can use. Without it, each compiles at its first use."""
        self._runner.placement.meet("warmup")
        self._core.warmup(use_tqdm)
        pieces = () if self._family is None else pieces_of(self._runner.plan.shapes, self._family)
        with persistent_cache(), own_settings():
            self._runner.weights.layout.compile_updates(pieces)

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
        if self._tokenizer is None:
            raise ValueError("this LLM was built without a tokenizer")
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        try:
            return SamplingParams(**sampling_defaults(self._generation_config))
        except (ValueError, TypeError) as error:
            raise ValueError(f"generation_config.json can't be followed, so pass sampling_params: {error}") from error

    def reset_prefix_cache(self) -> bool:
        """Forgets all cached prefixes. Does nothing, and returns False, while a request is running."""
        return self._core.reset_prefix_cache()

    def close(self) -> None:
        """Frees device memory, as dropping the last reference does."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        config, limits = self._runner.plan.config, self._runner.limits
        name = config.architecture or type(self._runner.plan.shapes).__name__
        return (
            f"LLM({name}, {config.dtype}, max_model_len={limits.max_model_len}, on {self._runner.device.device_kind})"
        )

    def _make_groups(
        self, prompts: Prompts, sampling_params: Params, lora_request: Loras = None, names: Sequence[str] | None = None
    ) -> list[RequestGroup]:
        prompt_list = as_prompt_list(prompts)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        params = sampling_params if isinstance(sampling_params, list | tuple) else [sampling_params] * len(prompt_list)
        if len(params) != len(prompt_list):
            raise ValueError(f"sampling_params has {len(params)} entries for {len(prompt_list)} prompts; give one each")
        ids = [next(self._request_ids) for _ in prompt_list]
        return self._intake.make_groups(ids, prompt_list, params, names, lora_request)

    def _read_out(
        self, prompts: Prompts, make_readout: Callable[[int], Readout], progress: bool, loras: Loras
    ) -> list[np.ndarray]:
        requests = self._intake.make_readers(as_prompt_list(prompts), make_readout, loras)
        calls.run(self._core, requests, "Reading" if progress else None)
        return [
            request.readout.values for request in requests if isinstance(request.readout, LogprobArray | HiddenStates)
        ]
