"""Runs one engine in its own process, for beside_peers.py and encoders.py, and answers each line of jobs with figures.

This file runs in the engine's own environment, so it imports no other engine. All engines are greedy, ignore EOS and
reuse no prefix. They decode to text, except llama.cpp and the engines on random weights that card.py times.
"""

import dataclasses
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

Jobs = list[tuple[Any, int]]  # each input, and how many tokens or dimensions it must give
# Returns how many tokens each job got, or for an engine that times itself, its seconds.
Generate = Callable[[Jobs], list[int] | float]

_SAMPLE_RATE = 16_000


def offline_api(module: Any, options: dict[str, Any]) -> Generate:
    # On a GPU, beside_peers.py loads all the engines at once.
    arguments = options.get("arguments", {"gpu_memory_utilization": 0.3})
    llm = module.LLM(options["model"], dtype=options["dtype"], enable_prefix_caching=False, **arguments)
    if module.__name__ == "jax_runner" and sys.modules["jax"].default_backend() == "gpu":
        llm.warmup(use_tqdm=False)  # or programs would compile in the background while steps are timed

    def generate(jobs: Jobs) -> list[int]:
        params = [module.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for _, count in jobs]
        results = llm.generate([{"prompt_token_ids": prompt} for prompt, _ in jobs], params, use_tqdm=False)
        return [len(result.outputs[0].token_ids) for result in results]

    return generate


def jax_runner(options: dict[str, Any]) -> Generate:
    import jax_runner

    return offline_api(jax_runner, options)


def vllm(options: dict[str, Any]) -> Generate:
    import vllm

    return offline_api(vllm, options)


def load_transformers(options: dict[str, Any]) -> tuple[Any, Any]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(options["model"], dtype=options["dtype"])
    model.generation_config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model"], padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer


def transformers_generate(options: dict[str, Any]) -> Generate:
    """Generates in one padded batch, which runs until its longest output ends."""
    model, tokenizer = load_transformers(options)

    def generate(jobs: Jobs) -> list[int]:
        inputs = tokenizer.pad({"input_ids": [prompt for prompt, _ in jobs]}, return_tensors="pt").to(model.device)
        rows = model.generate(**inputs, max_new_tokens=max(count for _, count in jobs), do_sample=False).tolist()
        outputs = [row[inputs["input_ids"].shape[1] :][:count] for row, (_, count) in zip(rows, jobs, strict=True)]
        tokenizer.batch_decode(outputs)
        return list(map(len, outputs))

    return generate


def transformers_static(options: dict[str, Any]) -> Generate:
    """Generates one batch of equal lengths on random weights, with a static cache and `torch.compile`."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(options["model"])
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options["dtype"])).eval()
    model.generation_config.eos_token_id = None
    compiling = transformers.CompileConfig(fullgraph=True, dynamic=False)
    compiling._compile_all_devices = True  # or a CPU would not compile

    def generate(jobs: Jobs) -> list[int]:
        [count] = {count for _, count in jobs}
        ids = torch.tensor([prompt for prompt, _ in jobs], device=model.device)
        rows = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            cache_implementation="static",
            compile_config=compiling,
        )
        return [len(row) - ids.shape[1] for row in rows.tolist()]

    return generate


def transformers_continuous(options: dict[str, Any]) -> Generate:
    import transformers

    model, tokenizer = load_transformers(options)
    settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    # Its own defaults take most of the device's memory. The steps are as large as jax-runner's.
    pages, tokens = (1024, 512) if model.device.type == "cpu" else (4096, 8192)
    limits = transformers.ContinuousBatchingConfig(
        page_size=32, num_blocks=pages, max_batch_tokens=tokens, allow_block_sharing=False
    )

    def generate(jobs: Jobs) -> list[int]:
        with model.continuous_batching_context_manager(
            settings, continuous_batching_config=limits, persistent_manager=True
        ) as manager:
            ids = [manager.add_request(prompt, max_new_tokens=count) for prompt, count in jobs]
            outputs = {}
            while len(outputs) < len(ids):
                if (result := manager.get_result(timeout=1)) is not None and result.is_finished():
                    outputs[result.request_id] = result.generated_tokens
                elif not manager.is_running():
                    raise SystemExit("its generation thread has stopped")
        tokenizer.batch_decode(list(outputs.values()))
        return [len(outputs[request_id]) for request_id in ids]

    return generate


def llama_cpp(options: dict[str, Any]) -> Generate:
    """Runs llama-batched-bench, which draws its own tokens, and times the model without sampling or text."""

    def generate(jobs: Jobs) -> float:
        [(prompt_len, count)] = {(len(prompt), count) for prompt, count in jobs}
        context = max(512, len(jobs) * (prompt_len + count))
        threads = len(os.sched_getaffinity(0))
        flags = {
            "-m": options["gguf"],
            "-c": context,
            "-t": threads,
            "-npp": prompt_len,
            "-ntg": count - 1,  # the first token comes with the prompt
            "-npl": len(jobs),
        }
        command = [
            options["llama_cpp"],
            "--output-format",
            "jsonl",
            *(str(part) for flag in flags.items() for part in flag),
        ]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return json.loads(printed[printed.index("{") :])["t"]

    return generate


def noise_clip(seed: int, seconds: float) -> Any:
    """Makes a clip, whose content makes no difference to the work, since the number of tokens is given."""
    import numpy as np

    return np.random.default_rng(seed).uniform(-0.1, 0.1, int(seconds * _SAMPLE_RATE)).astype(np.float32)


def jax_runner_transcribe(options: dict[str, Any]) -> Generate:
    import jax_runner

    llm = jax_runner.LLM(options["model"], dtype=options["dtype"], enable_prefix_caching=False)
    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    defaults = llm.get_default_sampling_params()

    def generate(jobs: Jobs) -> list[int]:
        prompts = [
            {"prompt": prompt, "multi_modal_data": {"audio": (noise_clip(*clip), _SAMPLE_RATE)}} for clip, _ in jobs
        ]
        params = [dataclasses.replace(defaults, max_tokens=count, min_tokens=count) for _, count in jobs]
        return [len(result.outputs[0].token_ids) for result in llm.generate(prompts, params, use_tqdm=False)]

    return generate


def transformers_transcribe(options: dict[str, Any]) -> Generate:
    """Transcribes in one batch, which runs until its longest output ends."""
    import torch
    import transformers

    model = transformers.WhisperForConditionalGeneration.from_pretrained(options["model"], dtype=options["dtype"])
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    processor = transformers.WhisperProcessor.from_pretrained(options["model"])

    def generate(jobs: Jobs) -> list[int]:
        inputs = processor([noise_clip(*clip) for clip, _ in jobs], sampling_rate=_SAMPLE_RATE, return_tensors="pt")
        most = max(count for _, count in jobs)
        features = inputs.input_features.to(model.device, model.dtype)
        lengths = {"min_new_tokens": most, "max_new_tokens": most}
        rows = model.generate(features, language="en", force_unique_generate_call=True, **lengths).tolist()
        outputs = [row[-most:][:count] for row, (_, count) in zip(rows, jobs, strict=True)]
        processor.batch_decode(outputs)
        return list(map(len, outputs))

    return generate


def jax_runner_embed(options: dict[str, Any]) -> Generate:
    import jax_runner

    llm = jax_runner.LLM(options["model"], dtype=options["dtype"])
    return lambda jobs: [len(one.outputs.embedding) for one in llm.embed([text for text, _ in jobs], use_tqdm=False)]


def sentence_transformers_embed(options: dict[str, Any]) -> Generate:
    """Embeds with sentence-transformers, which sorts the texts by length and pads them in batches of 32."""
    import sentence_transformers

    model = sentence_transformers.SentenceTransformer(options["model"], model_kwargs={"dtype": options["dtype"]})
    return lambda jobs: list(map(len, model.encode([text for text, _ in jobs])))


ENGINES = {
    "jax-runner": jax_runner,
    "transformers": transformers_generate,
    "transformers-continuous": transformers_continuous,
    "llama.cpp": llama_cpp,
    "vllm": vllm,
    "jax-runner transcribe": jax_runner_transcribe,
    "transformers transcribe": transformers_transcribe,
    "jax-runner embed": jax_runner_embed,
    "sentence-transformers embed": sentence_transformers_embed,
}


def serve(name: str, options: str) -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)  # engines print
        generate = ENGINES[name](json.loads(options))
        for line in sys.stdin:
            jobs = json.loads(line)
            start = time.perf_counter()
            result = generate(jobs)
            seconds = result if isinstance(result, float) else time.perf_counter() - start
            if isinstance(result, list) and result != [count for _, count in jobs]:
                raise SystemExit(f"{name} did not generate the tokens that were asked for")
            usage = resource.getrusage(resource.RUSAGE_CHILDREN if name == "llama.cpp" else resource.RUSAGE_SELF)
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            print(json.dumps({"seconds": seconds, "peak_bytes": peak}), file=answers)


if __name__ == "__main__":
    serve(*sys.argv[1:])
