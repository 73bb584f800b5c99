"""The engine's classes, with vLLM's meaning of their options and the methods that only its scripts call."""

import copy
import os
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.engine_args import EngineArgs
from ..config.speculative import read_speculative_config
from ..engine.llm_engine import LLMEngine
from ..engine.params import LoRARequest, PoolingParams
from ..engine.pooling.pairs import Pairs
from ..engine.pooling.reranking import reranking_job
from ..engine.pooling.results import ScoringRequestOutput
from ..engine.pooling.token_embeddings import TOKEN_EMBED, TokenEmbedder
from ..entrypoints.async_llm import AsyncLLM
from ..entrypoints.llm import LLM, Loras, Poolings, Prompts
from ..models import Model
from ..models.checkpoint.checkpoint import Checkpoint
from ..models.checkpoint.sentence_transformers import sentence_files
from ..utils import checks
from . import arguments
from .metrics import MetricReading, read_metrics
from .sharded_state import ShardedStateSaver, find_sharded_state


class CompatLLM(LLM):
    def __init__(self, model: str | os.PathLike[str] | Model, *, profiler_config: Any = None, **options: Any) -> None:
        arguments.check_environment()
        self._profile_folder = arguments.read_profile_folder(profiler_config)
        options = arguments.translate_options(options)
        if options.get("load_format") == "sharded_state":
            model = find_sharded_state(model)
            options["load_format"] = "auto"
        embeds_tokens = arguments.asks_for_token_embeddings(options.get("pooler_config"))
        if embeds_tokens:
            options = arguments.as_embedding_model(options)
        self._answers = arguments.read_answer_tokens(options.get("hf_overrides"))
        if self._answers is not None:
            options = arguments.as_language_model(options)
        super().__init__(model, **options)
        engine = self.engine
        self._token_embedder = TokenEmbedder(engine.pooling_processor, engine.hidden_shape) if embeds_tokens else None
        self._is_in_memory = isinstance(model, Model)
        self._load_format = options.get("load_format", "auto")
        self._download_dir = options.get("download_dir")
        self._max_drafts = read_speculative_config(options.get("speculative_config")).num_drafts
        # A copy shares the engine. `self` would make a cycle, and `del llm` would then free nothing.
        self.llm_engine = CompatLLMEngine(copy.copy(self))

    def embed(self, prompts: Prompts, **options: Any) -> list[Any]:
        return super().embed(prompts, **options) if self._token_embedder is None else self.encode(prompts, **options)

    def score(
        self,
        queries: Prompts,
        documents: Prompts,
        *,
        chat_template: str | None = None,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        pooling = self.engine.pooling_processor
        if chat_template is not None or self._answers is not None:
            pairs = Pairs(queries, documents)
            job = reranking_job(
                pooling, pairs, chat_template, self._answers, pooling_params, lora_request, tokenization_kwargs
            )
        elif self._token_embedder is not None:
            pairs = Pairs(queries, documents)
            job = self._token_embedder.scoring_job(pairs, pooling_params, lora_request, tokenization_kwargs)
        else:
            job = pooling.process_pairs(
                queries, documents, pooling_params, lora_request, tokenization_kwargs=tokenization_kwargs
            )
        return self._run(job, use_tqdm)

    def get_metrics(self) -> list[MetricReading]:
        core = self.engine.core
        return read_metrics(core.load(), core.draft_outcomes(), self._max_drafts, self.model_config.model)

    def start_profile(self, profile_prefix: str | os.PathLike[str] | None = None) -> None:
        super().start_profile(Path(self._profile_folder, profile_prefix or ""))

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,  # there is no other process to wait for
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """Runs one of the two methods of vLLM's workers that load the weights after a start with dummy ones."""
        methods: dict[str, Any] = {"update_config": self._update_config, "reload_weights": self._reload_weights}
        checks.one_of("collective_rpc's method", method, tuple(methods))
        return [methods[method](*args, **kwargs or {})]

    def _pool(
        self,
        task: str | None,
        prompts: Prompts,
        params: Poolings,
        use_tqdm: bool,
        loras: Loras,
        tokenization_kwargs: Mapping[str, Any] | None,
    ) -> list[Any]:
        if self._token_embedder is not None:
            checks.one_of(f"with a pooler_config for {TOKEN_EMBED}, the task", task, (TOKEN_EMBED, None))
            return self._run(self._token_embedder.embedding_job(prompts, params, loras, tokenization_kwargs), use_tqdm)
        if task == TOKEN_EMBED:
            raise ValueError(f"pooling_task={TOKEN_EMBED!r} needs pooler_config=PoolerConfig(task={TOKEN_EMBED!r})")
        return super()._pool(task, prompts, params, use_tqdm, loras, tokenization_kwargs)

    def _update_config(self, overrides: Mapping[str, Any]) -> None:
        allowed = [{"load_config": {"load_format": name}} for name in ("auto", "safetensors")]
        checks.one_of("update_config's overrides", overrides, allowed)
        self._load_format = overrides["load_config"]["load_format"]

    def _reload_weights(self, weights_path: str | os.PathLike[str] | None = None) -> None:
        if weights_path is not None:
            checkpoint = Checkpoint(weights_path, download_dir=self._download_dir)
        elif self._is_in_memory:
            raise ValueError("reload_weights needs a weights_path, since this model came from no checkpoint")
        elif self._load_format == "dummy":
            raise ValueError("reload_weights needs update_config to change load_format='dummy' first")
        else:
            config = self.model_config
            checkpoint = Checkpoint(config.model, config.revision, download_dir=self._download_dir)
        checkpoint.weight_files()  # fetches them into its folder
        checkpoint.optional_files(sentence_files(checkpoint))
        self.update_weights(checkpoint.folder)


class CompatLLMEngine(LLMEngine):
    def __init__(self, llm: CompatLLM) -> None:
        super().__init__(llm.engine.core, llm.engine.input_processor, llm.model_config)
        self.vllm_config = types.SimpleNamespace(model_config=llm.model_config)
        self.engine_core = ShardedStateSaver(llm)
        self.get_metrics = llm.get_metrics
        self.get_tokenizer = llm.get_tokenizer

    @staticmethod
    def from_engine_args(engine_args: EngineArgs) -> LLMEngine:
        return CompatLLM.from_engine_args(engine_args).llm_engine


class CompatAsyncLLM(AsyncLLM):
    def __init__(self, model: str | os.PathLike[str] | Model, **options: Any) -> None:
        if arguments.asks_for_token_embeddings(options.get("pooler_config")):
            raise ValueError(f"pooler_config's task={TOKEN_EMBED!r} is not supported by AsyncLLM; use LLM")
        super().__init__(CompatLLM(model, **options))
        self._owns_llm = True
