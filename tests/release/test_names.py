"""The import paths, members, arguments and flags that the releases' docs name."""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import shlex
import sys

import pytest

from jax_runner import LLM, EngineArgs, SamplingParams, StructuredOutputsParams, compat
from jax_runner.config.engine import EngineConfig
from tests.release import SECOND

# By module or class.
MEMBERS = {
    "jax_runner": """
        LLM AsyncLLM EngineArgs AsyncEngineArgs TextPrompt TokensPrompt LoRARequest SamplingParams
        StructuredOutputsParams RequestOutputKind BeamSearchParams RequestOutput CompletionOutput Logprob PoolingParams
        PoolingRequestOutput EmbeddingRequestOutput ClassificationRequestOutput ScoringRequestOutput register_model""",
    "jax_runner.attention": """
        AttentionConfig AttentionMetadata Attended PagedCache Rope build_metadata paged_attention plan_attention
        select_backend""",
    "jax_runner.models": "Context Family Model ModelConfig Source add_lora llama_config llama_sources save_adapter",
    "jax_runner.compat": "enable",
    "jax_runner.server": "start_server",
    "jax_runner:LLM": """
        from_engine_args generate chat stream beam_search embed classify score encode model update_weights
        export_weights save_pretrained load_adapter sleep wake_up logprobs hidden_states warmup stats log_steps
        start_profile stop_profile get_tokenizer get_default_sampling_params reset_prefix_cache close""",
    "jax_runner:AsyncLLM": """
        generate encode abort pause_generation resume_generation is_paused update_weights reset_prefix_cache sleep
        wake_up is_sleeping check_health is_running from_engine_args get_tokenizer get_num_unfinished_requests
        shutdown""",
    "jax_runner:RequestOutputKind": "CUMULATIVE DELTA FINAL_ONLY",
    "jax_runner:SamplingParams": """
        temperature min_p top_k top_p seed n presence_penalty frequency_penalty repetition_penalty logit_bias
        allowed_token_ids bad_words min_tokens structured_outputs max_tokens stop stop_token_ids
        include_stop_str_in_output ignore_eos logprobs prompt_logprobs routed_experts detokenize skip_special_tokens
        spaces_between_special_tokens truncate_prompt_tokens trace_decode_token_ids output_kind""",
    "jax_runner:StructuredOutputsParams": "json regex choice grammar json_object whitespace_pattern",
    "jax_runner:BeamSearchParams": "beam_width max_tokens length_penalty ignore_eos temperature skip_special_tokens",
    "jax_runner:PoolingParams": "dimensions use_activation",
    "jax_runner.attention:AttentionConfig": """
        num_heads num_kv_heads head_dim dtype page_size kv_cache_dtype rope sliding_window scale score_cap has_sinks
        is_causal cache_dtype""",
    "jax_runner.models:Family": """
        architecture model_type configure sources prefixes overflows_float16 build text_config merge_overrides
        older_fields older_names unused_tensors has_mtp_layers interleaves_experts fields_by_layer""",
    "jax_runner.models:ModelConfig": """
        vocab_size hidden_size intermediate_size max_positions dtype layers embedding_scale residual_scale
        logit_scale""",
    "jax_runner.models:Model": "forward logits token_logprobs",
    "jax_runner.models:Context": "attend",
}

# A name before the star may be given by position. A name without a default may have one or not.
SIGNATURES = {
    "jax_runner:LLM": """
        model, *, tokenizer=None, skip_tokenizer_init=False, revision=None, tokenizer_revision=None, download_dir,
        dtype='auto', quantization=None, kv_cache_dtype='auto', hf_overrides=None, runner='auto', convert='auto',
        pooler_config=None, load_format='auto', max_model_len, max_num_seqs, max_num_batched_tokens, block_size=16,
        gpu_memory_utilization, kv_cache_memory_bytes, num_gpu_blocks_override, enable_prefix_caching=True,
        async_scheduling=True, scheduling_policy='fcfs', token_buckets, enforce_eager=False, attention_backend='auto',
        seed=0, max_logprobs=20, logprobs_mode='raw_logprobs', enable_return_routed_experts=False,
        speculative_config=None, enable_lora=False, max_loras=1, max_lora_rank=16, tensor_parallel_size=1,
        data_parallel_size=1, decode_context_parallel_size=1, enable_expert_parallel=False, capture_collectives=False,
        use_tqdm_on_load=True""",
    "jax_runner:LLM.generate": """
        prompts, sampling_params=None, *, use_tqdm=True, lora_request=None, priority=None, tokenization_kwargs=None""",
    "jax_runner:LLM.chat": """
        messages, sampling_params=None, *, lora_request, chat_template, chat_template_content_format='auto', tools=None,
        chat_template_kwargs=None, add_generation_prompt=True, continue_final_message=False""",
    "jax_runner:LLM.stream": "prompts, sampling_params=None, *, lora_request",
    "jax_runner:LLM.beam_search": "prompts, params, *, lora_request, priority, use_tqdm, concurrency_limit",
    "jax_runner:LLM.embed": "prompts, *, pooling_params, tokenization_kwargs, lora_request, use_tqdm",
    "jax_runner:LLM.classify": "prompts, *, pooling_params, tokenization_kwargs, lora_request, use_tqdm",
    "jax_runner:LLM.encode": "prompts, *, pooling_params, tokenization_kwargs, lora_request, use_tqdm",
    "jax_runner:LLM.score": "queries, documents, *, pooling_params, tokenization_kwargs, lora_request, use_tqdm",
    "jax_runner:LLM.logprobs": "prompts, *, lora_request",
    "jax_runner:LLM.hidden_states": "prompts, layers=(-1,), *, lora_request",
    "jax_runner:LLM.update_weights": "weights",
    "jax_runner:LLM.save_pretrained": "folder, *, max_shard_bytes=4 << 30",
    "jax_runner:LLM.load_adapter": "name, model",
    "jax_runner:LLM.sleep": "level=1",
    "jax_runner:LLM.wake_up": "tags=None",
    "jax_runner:LLM.start_profile": "folder",
    "jax_runner:LLM.reset_prefix_cache": "reset_running_requests=False",
    "jax_runner:AsyncLLM.generate": """
        prompt, sampling_params, request_id, *, lora_request=None, priority=0, tokenization_kwargs=None""",
    "jax_runner:AsyncLLM.encode": """
        prompt, pooling_params, request_id, *, lora_request=None, priority=0, tokenization_kwargs=None""",
    "jax_runner:AsyncLLM.pause_generation": "*, mode='abort', clear_cache=True",
    "jax_runner:AsyncLLM.sleep": "level=1",
    "jax_runner:AsyncLLM.wake_up": "tags=None",
    "jax_runner.attention:Rope": "frequencies, scale, long_frequencies, long_threshold",
    "jax_runner.attention:select_backend": "config, name='auto', device=None, *, decode_query_lens=(1, 8)",
    "jax_runner.attention:PagedCache.zeros": "config, num_pages, num_layers=1",
    "jax_runner.attention:build_metadata": """
        *, query_lens, num_computed, prompt_lens, page_table, num_tokens, page_size, decode_query_len, mixed,
        encoder_seq_lens""",
    "jax_runner.attention:plan_attention": "config, metadata",
    "jax_runner.attention:paged_attention": """
        config, qkv, cache, plan, layer=0, *, sinks=None, write_cache=True, return_lse=False""",
    "jax_runner.models:Source": "name, rows, transposed",
    "jax_runner.models:Model.__call__": "ids, lengths=None, *, segment_ids=None, routed_experts=None",
    "jax_runner.models:Model.token_logprobs": "ids, lengths=None, *, segment_ids=None, routed_experts=None",
    "jax_runner.models:add_lora": "model, rank, alpha, targets='all-linear', *, seed=0",
    "jax_runner.models:save_adapter": "model, folder",
}

# By an expression in `llm`, one of its results, and the record of one of its steps.
ATTRIBUTES = {
    "llm": "supported_tasks",
    "llm.model_config": """
        model supported_tasks revision dtype max_model_len vocab_size hidden_size max_logprobs seed hf_config""",
    "llm.llm_engine": "add_request step abort_request has_unfinished_requests reset_prefix_cache model_config",
    "llm.stats()": """
        num_steps num_programs num_preemptions num_actual_tokens num_input_tokens num_cached_tokens num_blocks
        num_free_blocks num_draft_tokens num_accepted_tokens""",
    "step": """
        replica time kind num_actual_tokens num_attn_tokens num_input_tokens num_prefill_rows num_decode_rows
        num_preemptions""",
    "result": "request_id prompt prompt_token_ids prompt_logprobs outputs finished num_cached_tokens",
    "result.metrics": """
        arrival_time queued_ts scheduled_ts first_token_ts last_token_ts first_token_latency num_generation_tokens
        num_preemptions""",
    "result.outputs[0]": "index text token_ids cumulative_logprob logprobs finish_reason stop_reason routed_experts",
    "result.outputs[0].logprobs[0].popitem()[1]": "logprob rank decoded_token",
}

ENGINE_FLAGS = """
    --tokenizer T --skip-tokenizer-init --revision R --tokenizer-revision R --download-dir D --dtype float32
    --quantization fp8 --kv-cache-dtype fp8 --hf-overrides {} --runner pooling --convert embed --pooler-config {}
    --load-format dummy --max-model-len 8 --max-num-seqs 2 --max-num-batched-tokens 8 --block-size 32
    --gpu-memory-utilization 0.5 --kv-cache-memory-bytes 1024 --num-gpu-blocks-override 8 --enable-prefix-caching
    --async-scheduling --scheduling-policy priority --token-buckets 4,8 --enforce-eager --attention-backend xla --seed 1
    --max-logprobs 2 --logprobs-mode processed_logprobs --enable-return-routed-experts --speculative-config {}
    --enable-lora --max-loras 2 --max-lora-rank 8 --tensor-parallel-size 2 --data-parallel-size 2
    --decode-context-parallel-size 2 --enable-expert-parallel --capture-collectives"""
COMMANDS = [
    f"generate --model M {ENGINE_FLAGS}",
    "generate --model M --chat --lora PATH --temperature 0.5 --top-p 0.5 --top-k 2 --min-p 0.1 --n 2 a prompt",
    """generate --model M --structured-outputs '{"choice": ["yes", "no"]}' prompt""",
    "generate --model M --input FILE --input-format csv --output FILE --resume --served-model-name gpt-4o",
    "chat --model M --system TEXT --lora PATH",
    f"serve M {ENGINE_FLAGS}",
    """serve M --host 127.0.0.1 --port 0 --api-key one two --served-model-name one two --lora-modules NAME=PATH
    --chat-template FILE --default-chat-template-kwargs {} --generation-config vllm --override-generation-config {}
    --tool-call-parser hermes --reasoning-parser qwen3 --no-enable-auto-tool-choice --max-body-bytes 1000
    --max-completions 2 --max-num-queued-reqs 2 --max-audio-seconds 60 --client-timeout 5 --shutdown-timeout 5
    --no-warmup""",
    "inspect --model M --gpu h100 --tensor-parallel-size 8 --buckets decode:32,mixed:2048 --no-samplers --json",
    "inspect --model M --gpu t4 --max-num-batched-tokens 512",
    "check --output check.json --parts kernels",
    "bench --model M --workload mixed --json",
    "run script.py --its --own --flags",
]


def has_member(owner, name):
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    return hasattr(owner, name) or any(field.name == name for field in fields)


def broken_calls(documented, function):
    """Returns the names of the documented parameters that `function` doesn't take in the documented way."""
    expected = inspect.signature(eval(f"(lambda {documented}: 0)")).parameters
    found = {name: one for name, one in inspect.signature(function).parameters.items() if name != "self"}
    positional = [name for name, one in found.items() if one.kind is one.POSITIONAL_OR_KEYWORD]
    return [
        name
        for index, (name, one) in enumerate(expected.items())
        if name not in found
        or (one.kind is one.POSITIONAL_OR_KEYWORD and positional[index : index + 1] != [name])
        or (one.default is not one.empty and found[name].default != one.default)
    ]


@pytest.mark.parametrize("path", MEMBERS)
def test_members(path):
    owner = pkgutil.resolve_name(path)
    assert [name for name in MEMBERS[path].split() if not has_member(owner, name)] == []


@pytest.mark.parametrize("path", SIGNATURES)
def test_arguments(path):
    assert broken_calls(SIGNATURES[path], pkgutil.resolve_name(path)) == []


@pytest.mark.parametrize(
    "changed", [lambda b, a, *, c=1: 0, lambda a, b, *, c=2: 0, lambda a, b: 0, lambda a, *, b, c=1: 0]
)
def test_a_changed_signature_would_be_seen(changed):
    assert not broken_calls("a, b, *, c=1", lambda a, b, new=0, *, c=1: 0)
    assert broken_calls("a, b, *, c=1", changed)


def test_the_attributes_of_an_engine_and_its_results(llm):
    with llm.log_steps() as steps:
        [result] = llm.generate([1], SamplingParams(temperature=0, max_tokens=1, logprobs=0), use_tqdm=False)
    for expression, names in ATTRIBUTES.items():
        owner = eval(expression, {"llm": llm, "result": result, "step": steps[0]})
        assert [name for name in names.split() if not hasattr(owner, name)] == []


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.split()[0])
def test_flags(line):
    command, *words = shlex.split(line)
    parser = argparse.ArgumentParser(allow_abbrev=False)
    importlib.import_module(f"jax_runner.cli.{command}").add_arguments(parser)
    assert parser.parse_known_args(words)[1] == []


def test_engine_args_has_every_option():
    options = inspect.signature(LLM).parameters.keys() - {"options"}
    assert options <= vars(EngineArgs("a model")).keys()


def test_vllms_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    compat.enable()
    try:
        for module, names in SECOND["vllm_modules"].items():
            assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
            del sys.modules[name]


@pytest.mark.parametrize(
    ("owner", "make"),
    [
        ("LLM", lambda **options: EngineConfig.from_arguments(options)),
        ("SamplingParams", SamplingParams),
        ("StructuredOutputsParams", lambda **options: StructuredOutputsParams(regex="a", **options)),
    ],
)
def test_the_options_that_change_nothing(owner, make):
    for name, values in SECOND["inert_options"][owner].items():
        for value in (None, *values):
            assert make(**{name: value}) == make()
