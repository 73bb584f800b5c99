"""Measures a server's throughput for concurrent streams, beside `LLM.generate` on the same requests, in turns.

    .venv/bin/python benchmarks/serving.py [--streams 32] [--input-len 128] [--output-len 64] [--rounds 5]

The server is a process of its own on loopback. Its clients are threads of this one, so they share the machine with it.
"""

import argparse
import contextlib
import functools
import itertools
import json
import subprocess
import sys
import urllib.request
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from engine_costs import MODEL, greedy, in_turns, prompts

from jax_runner import LLM
from jax_runner.cli.output import table

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_KEY = "benchmark"


@contextlib.contextmanager
def serving(model: str, options: Mapping[str, Any]) -> Iterator[str]:
    """Starts a server, and yields its URL."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "jax_runner", "serve", model, "--port=0", f"--api-key={_KEY}", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = []
            for line in process.stderr:
                if line.startswith("Serving "):
                    break
                log.append(line)
            else:
                raise RuntimeError(f"the server didn't start: {''.join(log)}")
            yield line.split()[-1]
        finally:
            process.terminate()


def read_stream(url: str, output_len: int, prompt: Mapping[str, Any]) -> None:
    body = {"prompt": prompt["prompt_token_ids"], "max_tokens": output_len, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    headers = {"content-type": "application/json", "authorization": f"Bearer {_KEY}"}
    with _DIRECT.open(urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)) as response:
        *_, last = (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))
    if last.get("usage", {}).get("completion_tokens") != output_len:
        raise RuntimeError(f"a stream ended with {last}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    options = {
        "dtype": given.dtype,
        "max_num_seqs": given.streams,
        "max_model_len": given.input_len + given.output_len,
        "gpu_memory_utilization": 0.4,  # there are two engines
    }
    # Each engine gets the same prompts in a round, and new ones in the next, so that none is cached.
    for_llm, for_server = itertools.tee(prompts(given.streams, given.input_len, seed) for seed in itertools.count())

    with (
        serving(given.model, options) as url,
        LLM(given.model, use_tqdm_on_load=False, **options) as llm,
        ThreadPoolExecutor(given.streams) as clients,
    ):
        llm.warmup(use_tqdm=False)
        read = functools.partial(read_stream, url, given.output_len)
        calls = {
            "offline": lambda: llm.generate(next(for_llm), greedy(given.output_len), use_tqdm=False),
            "served": lambda: list(clients.map(read, next(for_server))),
        }
        seconds = in_turns(calls, given.rounds)
    num_tokens = given.streams * given.output_len
    rows = [[name, f"{num_tokens / one:.1f}", f"{seconds['offline'] / one:.0%}"] for name, one in seconds.items()]
    print(table([["", "output tokens/s", "of offline"], *rows]))


if __name__ == "__main__":
    main()
