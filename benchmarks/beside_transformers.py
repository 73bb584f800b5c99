"""Times jax-runner and transformers' `generate` on the same prompts, in turns, each in a process of its own.

    .venv/bin/python benchmarks/beside_transformers.py --peer-python /path/to/torch-environment/bin/python

Both are greedy, ignore EOS and return text. Each round has new prompts, so nothing comes from a prefix cache. The
first round, which compiles, is not counted.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

Generate = Callable[[list[list[int]]], list[list[int]]]


def start_jax_runner(options: argparse.Namespace) -> Generate:
    from jax_runner import LLM, SamplingParams

    llm = LLM(options.model, dtype=options.dtype, use_tqdm_on_load=False)
    params = SamplingParams(temperature=0, max_tokens=options.new_tokens, ignore_eos=True)

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [result.outputs[0].token_ids for result in results]

    return generate


def start_transformers(options: argparse.Namespace) -> Generate:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(device)
    model.generation_config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        ids = torch.tensor(prompts, device=device)
        settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": options.new_tokens, "do_sample": False}
        outputs = model.generate(ids, **settings)[:, ids.shape[1] :].tolist()
        tokenizer.batch_decode(outputs)
        return outputs

    return generate


ENGINES = {"transformers": start_transformers, "jax-runner": start_jax_runner}


def serve(options: argparse.Namespace) -> None:
    """Answers each line of prompts with a line of figures."""
    generate = ENGINES[options.serve](options)
    for line in sys.stdin:
        prompts = json.loads(line)
        start = time.perf_counter()
        outputs = generate(prompts)
        seconds = time.perf_counter() - start
        if [len(output) for output in outputs] != [options.new_tokens] * len(prompts):
            raise SystemExit(f"{options.serve} did not generate {options.new_tokens} tokens for every prompt")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps({"seconds": seconds, "peak_bytes": peak}), flush=True)


def compare(options: argparse.Namespace) -> None:
    workers = {
        name: subprocess.Popen(
            [python, *sys.argv, "--serve", name], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        for name, python in zip(ENGINES, (options.peer_python, sys.executable), strict=True)
    }
    rng = random.Random(0)
    figures: dict[str, list[dict[str, float]]] = {name: [] for name in workers}
    for _ in range(1 + options.rounds):
        prompts = [rng.choices(range(100, 20_000), k=options.prompt_len) for _ in range(options.batch)]
        for name, worker in workers.items():
            assert worker.stdin and worker.stdout
            print(json.dumps(prompts), file=worker.stdin, flush=True)
            figures[name].append(json.loads(worker.stdout.readline() or sys.exit(f"{name} failed")))
    for worker in workers.values():
        worker.communicate()

    medians = {}
    for name, rounds in figures.items():
        seconds = [one["seconds"] for one in rounds[1:]]
        medians[name] = statistics.median(seconds)
        print(
            f"{name:13} median {medians[name]:.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), "
            f"peak resident memory {rounds[-1]['peak_bytes'] / 1e9:.2f} GB"
        )
    print(f"jax-runner runs at {medians['transformers'] / medians['jax-runner']:.2f} times transformers' speed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", required=True, help="a Python that has torch and transformers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--prompt-len", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", choices=ENGINES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    (serve if options.serve else compare)(options)


if __name__ == "__main__":
    main()
