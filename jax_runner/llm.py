"""The `LLM` class, which puts a checkpoint, a runner and an engine together."""

import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tqdm.auto import tqdm

from . import checks
from .attention import select_backend
from .chat import Conversation, render_conversations
from .engine.core import EngineCore
from .engine.intake import Intake, Prompt
from .engine.llm_engine import LLMEngine
from .engine.outputs import RequestOutput, Stats
from .engine.params import SamplingParams
from .engine.request import Request
from .engine.scheduler import Scheduler
from .models.checkpoint import Checkpoint
from .models.generation import eos_ids, sampling_defaults
from .models.overrides import apply_overrides
from .models.registry import resolve_model
from .models.weights import abstract_model, load_model, random_model
from .runner.cache_groups import CacheGroups
from .runner.compile_cache import persistent_cache
from .runner.device import open_device
from .runner.memory import fit_to_memory
from .runner.model_runner import ModelRunner
from .runner.options import DEFAULT_UTILIZATION, RunnerOptions
from .runner.plan import draft_plan

logger = logging.getLogger("jax_runner")

type Params = SamplingParams | Sequence[SamplingParams] | None

# vLLM's options that aren't built, with the value at which each asks for nothing.
_UNBUILT = {
    "tensor_parallel_size": 1,
    "data_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "speculative_config": None,
    "enable_lora": False,
    "max_loras": 1,
    "max_lora_rank": 16,
    "logprobs_mode": "raw_logprobs",
    "quantization": None,
    "kv_cache_dtype": "auto",
    "enable_chunked_prefill": True,
    "trust_remote_code": False,
}


class LLM:
    """A model, ready to generate. docs/api.md describes the arguments; None lets the engine fit the machine."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | None = None,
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
        use_tqdm_on_load: bool = True,
        **unbuilt: Any,
    ) -> None:
        checks.refuse_unbuilt(unbuilt, _UNBUILT)
        checks.instance("model", model, str | os.PathLike, "a Hub name or a folder")
        checks.instance("tokenizer", tokenizer, str | os.PathLike | None, "a Hub name or a folder")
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
        )

        device = open_device(gpu_memory_utilization or DEFAULT_UTILIZATION)
        checkpoint, is_dummy = Checkpoint(model, revision), load_format == "dummy"
        raw_config = apply_overrides(checkpoint.config(), hf_overrides or {})
        family, config = resolve_model(raw_config, dtype, on_gpu=device.platform == "gpu")
        shapes = abstract_model(config, family)
        with persistent_cache():
            groups = CacheGroups.of(config, options.block_size, lambda one: select_backend(one, attention_backend, device))
        if enable_prefix_caching and groups.is_recurrent:
            logger.warning("prefix caching is off, because this model's recurrent state is not kept by prefix")
            enable_prefix_caching = False
        self._generation_config = {} if is_dummy else checkpoint.generation_config()
        self._tokenizer = None
        if tokenizer is not None:
            self._tokenizer = Checkpoint(tokenizer).tokenizer()
        elif not skip_tokenizer_init and (checkpoint.has_tokenizer() or not is_dummy):
            self._tokenizer = checkpoint.tokenizer()

        plan = fit_to_memory(draft_plan(shapes, options, groups, device.platform), options, device)
        self._intake = Intake(
            tokenizer=self._tokenizer,
            vocab_size=config.vocab_size,
            eos_ids=eos_ids(raw_config, self._generation_config, self._tokenizer),
            max_model_len=plan.limits.max_model_len,
            max_logprobs=plan.limits.max_logprobs,
            seed=seed,
            length_note=", which is all that the KV cache can hold" if plan.is_shortened else "",
        )
        files = [] if is_dummy else checkpoint.weight_files()
        with persistent_cache():
            if is_dummy:
                decoder = random_model(shapes, family, seed, device, use_tqdm_on_load)
            else:
                decoder = load_model(shapes, family, files, device, use_tqdm_on_load)
        self._runner = ModelRunner(plan, decoder, device)
        scheduler = Scheduler(
            plan.limits, enable_prefix_caching, config.long_threshold, plan.dispatcher.tokens_to_take
        )
        self._core = EngineCore(self._runner, scheduler, overlap=async_scheduling)
        self._request_ids = map(str, itertools.count())
        self.llm_engine = LLMEngine(self._core, self._intake)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or a list of them, and returns the results in the same order.

        A prompt is a string, `{"prompt": text}` or `{"prompt_token_ids": ids}`. The parameters are one object, or one
        per prompt; with none, the checkpoint's `generation_config.json` supplies them.
        """
        checks.refuse_unbuilt({"lora_request": lora_request}, {"lora_request": None})
        prompt_list: Sequence[Any] = prompts if isinstance(prompts, list | tuple) else [prompts]
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        params = sampling_params if isinstance(sampling_params, list | tuple) else [sampling_params] * len(prompt_list)
        if len(params) != len(prompt_list):
            raise ValueError(f"sampling_params has {len(params)} entries for {len(prompt_list)} prompts; give one each")
        ids = [next(self._request_ids) for _ in prompt_list]
        requests = self._intake.make_requests(ids, prompt_list, params)
        try:
            self._core.add(requests)
            self._run_until_over(requests, use_tqdm)
        except BaseException:
            self._core.abort(requests)
            raise
        if any(request.is_aborted for request in requests):
            raise RuntimeError("this LLM was closed while it was generating")
        return self._core.outputs(requests)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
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
        texts = render_conversations(self._tokenizer, messages, options | dict(chat_template_kwargs or {}))
        # A template writes its own special tokens, so the tokenizer must not add another BOS.
        prompts = [
            {"prompt": text, "prompt_token_ids": self._intake.encode(f"conversation {index}", text, False)}
            for index, text in enumerate(texts)
        ]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request)

    def warmup(self, *, use_tqdm: bool = True) -> None:
        """Compiles every program that this configuration can use. Without it, each compiles at its first use."""
        self._core.warmup(use_tqdm)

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

    def _run_until_over(self, requests: list[Request], progress: bool) -> None:
        unfinished, num_tokens = set(requests), 0
        with tqdm(desc="Generating", total=len(requests), unit=" prompts", miniters=0, disable=not progress) as bar:
            for awaited in requests:
                while not awaited.is_over:
                    extended = self._core.advance()
                    if progress:
                        ours = unfinished.intersection(extended)
                        num_tokens += len(ours)
                        ended = {request for request in ours if request.is_over}
                        unfinished -= ended
                        bar.set_postfix_str(f"{num_tokens} tokens", refresh=False)
                        bar.update(len(ended))
