"""Times jax-runner and its peers on the same work, in turns, each in a process of its own.

    .venv/bin/python benchmarks/beside_peers.py --torch-python ENV/bin/python \\
        --llama-cpp BUILD/bin/llama-batched-bench --gguf MODEL.gguf --vllm-python ENV/bin/python

Give the peers that you have. Loading and a first round of each case are not counted.

Build llama.cpp natively, on the machine that runs it. conda-forge's build has only SSE3, so it would be an unfairly
slow peer.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engines import Jobs

from jax_runner.cli.output import table
from jax_runner.diagnostics.bench.workloads import WORKLOADS, Workload
from jax_runner.models.checkpoint.checkpoint import Checkpoint

CASES = {
    **{f"batch-{size}": dataclasses.replace(WORKLOADS["fixed"], num_requests=size) for size in (1, 8, 32)},
    "mixed": WORKLOADS["mixed"],
}


class Worker:
    def __init__(self, python: str, name: str, options: argparse.Namespace) -> None:
        command = [python, "-P", str(Path(__file__).with_name("engines.py")), name, json.dumps(vars(options))]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(self, jobs: Jobs) -> dict[str, float] | None:
        """Returns the engine's figures for these jobs, or None once it has failed."""
        assert self.process.stdin and self.process.stdout
        try:
            print(json.dumps(jobs), file=self.process.stdin, flush=True)
        except BrokenPipeError:
            return None
        return json.loads(self.process.stdout.readline() or "null")


def race(case: str, entrants: dict[str, Worker], jobs_of_round: Callable[[int], Jobs], rounds: int) -> None:
    """Prints a row for each engine."""
    figures: dict[str, list[Any]] = {name: [] for name in entrants}
    for round_index in range(1 + rounds):
        jobs = jobs_of_round(round_index)
        for name, worker in entrants.items():
            figures[name].append(worker.run(jobs))
    figures = {name: runs[1:] for name, runs in figures.items()}
    rows = []
    for name, runs in figures.items():
        if None in runs or None in figures["jax-runner"]:
            rows.append([name, "failed", "", ""])
            continue
        seconds = [run["seconds"] for run in runs]
        # Within each round, since a machine's speed drifts.
        ratios = [theirs / ours["seconds"] for theirs, ours in zip(seconds, figures["jax-runner"], strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([name, f"{statistics.median(seconds):.2f}", spread, f"{runs[-1]['peak_bytes'] / 1e9:.2f}"])
    print(table([[case, "median s", "jax-runner's speed", "peak host GB so far"], *rows]) + "\n", flush=True)


def text_jobs(workload: Workload, vocab_size: int, round_index: int) -> Jobs:
    return [(job.prompt, job.output_len) for job in workload.jobs(vocab_size, 0, round_index)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch-python", help="a Python with torch, transformers, accelerate and psutil")
    parser.add_argument("--vllm-python", help="a Python with vLLM")
    parser.add_argument("--llama-cpp", help="a llama-batched-bench that was built for this machine")
    parser.add_argument("--gguf", help="the same weights in the same type, for llama.cpp")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--case", action="append", choices=CASES, help="may be repeated (all)")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if bool(options.llama_cpp) != bool(options.gguf):
        parser.error("--llama-cpp and --gguf go together")

    pythons = {
        "jax-runner": sys.executable,
        "llama.cpp": options.llama_cpp and sys.executable,
        "transformers": options.torch_python,
        "transformers-continuous": options.torch_python,
        "vllm": options.vllm_python,
    }
    vocab_size = Checkpoint(options.model).config()["vocab_size"]
    workers = {}
    try:
        for name, python in pythons.items():
            if python:
                workers[name] = Worker(python, name, options)
                workers[name].run([([1], 2)])  # one loads at a time
        for case in options.case or CASES:
            workload = CASES[case]
            entrants = {name: one for name, one in workers.items() if name != "llama.cpp" or not workload.is_mixed}
            race(case, entrants, functools.partial(text_jobs, workload, vocab_size), options.rounds)
    finally:
        for worker in workers.values():
            worker.process.communicate()


if __name__ == "__main__":
    main()
