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
from ..engine.outputs.pooling_results import ScoringRequestOutput
from ..entrypoints.async_llm import AsyncLLM
from ..entrypoints.llm import LLM, Poolings, Prompts
from ..models import Model
from ..models.checkpoint.checkpoint import Checkpoint
from ..models.checkpoint.sentence_transformers import sentence_files
from ..utils import checks
from . import reranking, token_embeddings
from .arguments import check_environment, read_profiler_config, translate_options
from .metrics import MetricReading, read_metrics
from .pooling_params import TOKEN_EMBED, as_embedding_model, asks_for_token_embeddings
from .sharded_state import ShardedStateSaver, find_sharded_state


class CompatLLM(LLM):
    def __init__(self, model: str | os.PathLike[str] | Model, *, profiler_config: Any = None, **options: Any) -> None:
        check_environment()
        self._profile_folder = read_profiler_config(profiler_config).torch_profiler_dir or "jax-runner-profile"
        options = translate_options(options)
        if options.get("load_format") == "sharded_state":
            model = find_sharded_state(model)
            options["load_format"] = "auto"
        self._embeds_tokens = asks_for_token_embeddings(options.get("pooler_config"))
        if self._embeds_tokens:
            options = as_embedding_model(options)
        self._answer_tokens = reranking.read_answer_tokens(options.get("hf_overrides"))
        if self._answer_tokens is not None:
            options = reranking.as_language_model(options)
        super().__init__(model, **options)
        self._is_in_memory = isinstance(model, Model)
        self._load_format = options.get("load_format", "auto")
        self._download_dir = options.get("download_dir")
        self._max_drafts = read_speculative_config(options.get("speculative_config")).num_drafts
        # A copy shares the engine. `self` would make a cycle, and `del llm` would then free nothing.
        self.llm_engine = CompatLLMEngine(copy.copy(self))

    def encode(
        self, prompts: Prompts, pooling_params: Poolings = None, *, pooling_task: str | None = None, **options: Any
    ) -> list[Any]:
        if self._embeds_tokens:
            checks.one_of(f"with a pooler_config for {TOKEN_EMBED}, the task", pooling_task, (TOKEN_EMBED, None))
            return token_embeddings.embed_tokens(self, prompts, pooling_params, **options)
        if pooling_task == TOKEN_EMBED:
            raise ValueError(f"pooling_task={TOKEN_EMBED!r} needs pooler_config=PoolerConfig(task={TOKEN_EMBED!r})")
        return super().encode(prompts, pooling_params, pooling_task=pooling_task, **options)

    def embed(self, prompts: Prompts, **options: Any) -> list[Any]:
        return self.encode(prompts, **options) if self._embeds_tokens else super().embed(prompts, **options)

    def score(
        self, queries: Prompts, documents: Prompts, *, chat_template: str | None = None, **options: Any
    ) -> list[ScoringRequestOutput]:
        if chat_template is None and self._answer_tokens is None:
            if self._embeds_tokens:
                return token_embeddings.score_by_tokens(self, reranking.pair_up(queries, documents), **options)
            return super().score(queries, documents, **options)
        pairs = reranking.pair_up(queries, documents)
        prompts = reranking.render_pairs(self, pairs, chat_template, options.get("tokenization_kwargs"))
        if self._answer_tokens is None:
            return reranking.score_by_classifier(self, prompts, **options)
        return reranking.score_by_answer(self, prompts, self._answer_tokens, **options)

    def get_metrics(self) -> list[MetricReading]:
        return read_metrics(self._core.load(), self._core.draft_outcomes(), self._max_drafts, self.model_config.model)

    def start_profile(self, profile_prefix: str | os.PathLike[str] | None = None) -> None:
        super().start_profile(Path(self._profile_folder, profile_prefix or ""))

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,  # there is no other process to wait for
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """The two of a worker's methods that load the weights after a start with dummy ones."""
        methods: dict[str, Any] = {"update_config": self._update_config, "reload_weights": self._reload_weights}
        checks.one_of("collective_rpc's method", method, tuple(methods))
        return [methods[method](*args, **kwargs or {})]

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
        super().__init__(llm._core, llm._input_processor, llm.model_config)
        self.vllm_config = types.SimpleNamespace(model_config=llm.model_config)
        self.engine_core = ShardedStateSaver(llm)
        self.get_metrics = llm.get_metrics
        self.get_tokenizer = llm.get_tokenizer

    @staticmethod
    def from_engine_args(engine_args: EngineArgs) -> LLMEngine:
        return CompatLLM.from_engine_args(engine_args).llm_engine


class CompatAsyncLLM(AsyncLLM):
    def __init__(self, model: str | os.PathLike[str] | Model, **options: Any) -> None:
        if asks_for_token_embeddings(options.get("pooler_config")):
            raise ValueError(f"pooler_config's task={TOKEN_EMBED!r} is not supported by AsyncLLM; use LLM")
        super().__init__(CompatLLM(model, **options))
        self._owns_llm = True
