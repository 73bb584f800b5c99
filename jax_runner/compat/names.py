"""The modules of vLLM's that are mirrored, with what each of their names stands for.

docs/vllm.md shows this table, and a test keeps the two alike.
"""

from collections.abc import Mapping

VERSION_TUPLE = (0, 35, 0)
VERSION = "0.35.0+jaxrunner"  # as in site/


def _from(module: str, *names: str, **renamed: str) -> dict[str, str]:
    own_names = {name: name for name in names} | renamed
    return {name: f"jax_runner.{module}:{own_name}" for name, own_name in own_names.items()}


_VERSION = _from("compat.names", __version__="VERSION", __version_tuple__="VERSION_TUPLE")
_LLM = _from("compat.engines", LLM="CompatLLM")
_LLM_ENGINE = _from("compat.engines", LLMEngine="CompatLLMEngine")
_ASYNC_LLM_ENGINE = _from("compat.engines", AsyncLLMEngine="CompatAsyncLLM")
_ENGINE_ARGS = _from("compat.arguments", EngineArgs="CompatEngineArgs", AsyncEngineArgs="CompatEngineArgs")
_SAMPLING_PARAMS = _from("engine.params", "SamplingParams")
_INPUTS = _from("engine.inputs.prompts", "TextPrompt", "TokensPrompt", PromptType="Prompt")
_POOLING_PARAMS = _from("engine.pooling.token_embeddings", PoolingParams="TokenPoolingParams")
_POOLING_OUTPUTS = _from(
    "engine.pooling.results",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "PoolingOutput",
    "PoolingRequestOutput",
    "ScoringOutput",
    "ScoringRequestOutput",
)
_OUTPUTS = _from("engine.outputs.results", "CompletionOutput", "RequestOutput") | _POOLING_OUTPUTS
_ENGINES = _LLM | _LLM_ENGINE | _ASYNC_LLM_ENGINE | _ENGINE_ARGS
_TOKENIZER = _from("compat.tokenizers", "get_tokenizer")
_CLEANUP = _from("compat.platform", "cleanup_dist_env_and_memory")

MODULES: Mapping[str, Mapping[str, str]] = {
    "vllm": _ENGINES | _SAMPLING_PARAMS | _POOLING_PARAMS | _INPUTS | _OUTPUTS | _VERSION,
    "vllm.assets.audio": _from("compat.assets", "AudioAsset"),
    "vllm.benchmarks.datasets": _from("compat.datasets", "add_dataset_parser", "get_samples"),
    "vllm.config": _from("compat.arguments", "PoolerConfig", "ProfilerConfig"),
    "vllm.distributed": _CLEANUP,
    "vllm.distributed.parallel_state": _CLEANUP,
    "vllm.engine.arg_utils": _ENGINE_ARGS,
    "vllm.engine.async_llm_engine": _ASYNC_LLM_ENGINE,
    "vllm.engine.llm_engine": _LLM_ENGINE,
    "vllm.entrypoints.llm": _LLM,
    "vllm.inputs": _INPUTS,
    "vllm.logprobs": _from("engine.outputs.results", "Logprob"),
    "vllm.lora.request": _from("engine.params", "LoRARequest"),
    "vllm.model_executor.model_loader": _from("compat.sharded_state", "ShardedStateLoader"),
    "vllm.outputs": _OUTPUTS,
    "vllm.platforms": _from("compat.platform", "current_platform"),
    "vllm.pooling_params": _POOLING_PARAMS | _from("engine.pooling.token_embeddings", "LateChunkingParams"),
    "vllm.renderers.hf": _from("compat.tokenizers", "resolve_chat_template"),
    "vllm.sampling_params": (
        _SAMPLING_PARAMS
        | _from("engine.params", "RequestOutputKind", "StructuredOutputsParams")
        | _from("entrypoints.beam_search", "BeamSearchParams")
    ),
    "vllm.tokenizers": _TOKENIZER,
    "vllm.transformers_utils.repo_utils": {"hf_api": "huggingface_hub:HfApi"},
    "vllm.transformers_utils.tokenizer": _TOKENIZER,
    "vllm.utils": _from("compat.utils", "random_uuid"),
    "vllm.utils.argparse_utils": _from("compat.utils", "FlexibleArgumentParser"),
    "vllm.utils.network_utils": _from("compat.utils", "get_open_port"),
    "vllm.utils.print_utils": _from("compat.utils", "print_embeddings"),
    "vllm.v1.engine.async_llm": _from("compat.engines", AsyncLLM="CompatAsyncLLM"),
    "vllm.v1.engine.llm_engine": _LLM_ENGINE,
    "vllm.v1.metrics.reader": _from(
        "compat.metrics",
        Metric="MetricReading",
        Counter="CounterReading",
        Gauge="GaugeReading",
        Histogram="HistogramReading",
        Vector="VectorReading",
    ),
    "vllm.version": _VERSION,
}
