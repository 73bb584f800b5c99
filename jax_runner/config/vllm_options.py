"""vLLM's options that do nothing here. They are accepted only at values that can't change a result.

docs/vllm.md shows this table, and a test keeps the two alike.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..utils import checks


class InertOption(NamedTuple):
    reason: str  # why it needs no work; for one with `values`, also why any other is refused
    values: tuple[Any, ...] | None = None  # those that are accepted, besides None; None: all
    flag_type: type | None = None  # how `EngineArgs.add_cli_args` reads it; None: it has no flag


def _any_value(reason: str, **flag_types: type | None) -> dict[str, InertOption]:
    return {name: InertOption(reason, None, flag_type) for name, flag_type in flag_types.items()}


ENGINE_OPTIONS: Mapping[str, InertOption] = {
    **_any_value("A checkpoint's own code is never run", trust_remote_code=bool, code_revision=str),
    **_any_value(
        "Counts and timings are always kept, and never logged",
        disable_log_stats=bool,
        enable_log_requests=bool,
        disable_log_requests=bool,
    ),
    **_any_value("It needs no preparing, and is always available", enable_sleep_mode=bool, enable_trace_replay=bool),
    **_any_value(
        "Prefill is always chunked, and scheduling never changes results",
        enable_chunked_prefill=bool,
        long_prefill_token_threshold=int,
        disable_hybrid_kv_cache_manager=bool,
        prefix_caching_hash_algo=str,
        stream_interval=int,
    ),
    **_any_value("A preempted request is computed again, not swapped out", swap_space=float),
    **_any_value("The engine decides where adapters are kept", max_cpu_loras=int, fully_sharded_loras=bool),
    **_any_value(
        "XLA compiles the programs and their collectives; `token_buckets` sets their sizes",
        compilation_config=dict,
        optimization_level=int,
        cudagraph_capture_sizes=None,
        max_cudagraph_capture_size=int,
        max_seq_len_to_capture=int,
        disable_cascade_attn=bool,
        disable_custom_all_reduce=bool,
    ),
    **_any_value(
        "The loader has one way to read files", max_parallel_loading_workers=int, safetensors_load_strategy=str
    ),
    **_any_value(
        "No prompt holds images or video, or names a file",
        limit_mm_per_prompt=dict,
        language_model_only=bool,
        disable_chunked_mm_input=bool,
        skip_mm_profiling=bool,
        mm_processor_cache_gb=float,
        allowed_local_media_path=str,
        allowed_media_domains=None,
    ),
    "tokenizer_mode": InertOption("The tokenizer is transformers' fast one", ("auto", "hf"), str),
    "config_format": InertOption("The config is config.json", ("auto", "hf"), str),
    "model_impl": InertOption("Models are the engine's own", ("auto", "vllm"), str),
    "generation_config": InertOption("The checkpoint's generation_config.json is followed", ("auto",), str),
    "distributed_executor_backend": InertOption("One process drives all of a host's devices", ("mp", "uni"), str),
    "pipeline_parallel_size": InertOption("Models are split only by `tensor_parallel_size`", (1,), int),
    "cpu_offload_gb": InertOption("All weights stay on the device", (0,), float),
    "enable_prompt_embeds": InertOption("A prompt can't be given as embeddings", (False,), bool),
    "logits_processors": InertOption("Sampling runs on the device, and calls no Python", ([],)),
    "kv_transfer_config": InertOption("The cache never leaves its engine", ()),
}

SAMPLING_OPTIONS: Mapping[str, InertOption] = {
    **_any_value("Parameters are always copied", skip_clone=None),
    **_any_value("A stream has an output for every step", stream_interval=None),
    **_any_value("A prompt is computed again wherever its log-probabilities need it", skip_reading_prefix_cache=None),
    "best_of": InertOption("Every completion is returned; ask for several with `n`", (1,)),
    "flat_logprobs": InertOption("Log-probabilities are lists of dictionaries", (False,)),
    "watermarking": InertOption("There is no watermark", (False,)),
    "logits_processors": InertOption("Sampling runs on the device, and calls no Python", ([],)),
    "extra_args": InertOption("There are no plugins to read them", ({},)),
}

STRUCTURE_OPTIONS: Mapping[str, InertOption] = {
    **_any_value("JSON has no free white space unless `whitespace_pattern` allows it", disable_any_whitespace=None),
    "disable_additional_properties": InertOption("Set `additionalProperties` in the schema", (False,)),
    "structural_tag": InertOption("Write it as a `grammar`", ()),
}


def without_inert(arguments: Mapping[str, Any], table: Mapping[str, InertOption]) -> dict[str, Any]:
    """Returns the arguments that aren't in the table. Raises for one in the table that asks for something."""
    for name, value in arguments.items():
        option = table.get(name)
        if option is None or option.values is None or value is None:
            continue
        if getattr(value, "ndim", 0) > 0 or value not in option.values:
            allowed = " or ".join(map(repr, option.values or [None]))
            raise ValueError(
                f"{name}={checks.brief(value)} is not supported; leave it out, or at {allowed}. {option.reason}."
            )
    return {name: value for name, value in arguments.items() if name not in table}
