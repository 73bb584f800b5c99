"""Measures how long an engine takes to start.

    .venv/bin/python benchmarks/start_up.py [first-token serve h100] [--checkout OTHER]

`first-token` and `serve` run on this machine, in fresh processes that take turns. `--checkout` times another version of
the source beside this one. `h100` compiles for an absent card, and counts processor time.
"""

import argparse
import http.client
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jax_runner.diagnostics.inspect.cards import COMPILING_ONLY
from jax_runner.utils.isolation import isolated

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROOT = Path(__file__).parent.parent
_IMPORTS = "import jax, flax.nnx; from transformers import AutoTokenizer; print()"
_STREAMED_TOKENS = 64


def start_python(checkout: Path, cache: str, *arguments: str) -> subprocess.Popen[str]:
    from huggingface_hub.constants import HF_HOME

    variables = os.environ | {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-P", "-u", *arguments]
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def seconds_to_output(checkout: Path, cache: str, *arguments: str) -> float:
    start = time.perf_counter()
    with start_python(checkout, cache, *arguments) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        _, log = process.communicate()
    if process.returncode:
        raise SystemExit(log)
    return seconds


def first_token(checkouts: list[Path], rounds: int) -> None:
    command = "-m", "jax_runner", "generate", "--model", MODEL, "--max-tokens", "1", "Hello there"
    for checkout in checkouts:
        with tempfile.TemporaryDirectory() as cache:
            cold = seconds_to_output(checkout, cache, *command)
            turns = command, ("-c", _IMPORTS)
            runs = [[seconds_to_output(checkout, cache, *one) for one in turns] for _ in range(rounds)]
        warm, imports = map(statistics.median, zip(*runs, strict=True))
        ratios = [ours / theirs for ours, theirs in runs]
        print(
            f"{checkout} first token: {cold:.2f} s cold, {warm:.2f} s warm; the imports alone take {imports:.2f} s, "
            f"so warm is {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def serve(checkouts: list[Path], rounds: int) -> None:
    for checkout in checkouts:
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                start = time.perf_counter()
                with start_python(checkout, cache, "-m", "jax_runner", "serve", MODEL, "--port", "0") as process:
                    try:
                        url = next(line for line in process.stderr or () if "Serving " in line).split()[-1]
                        print(checkout, f"serve, {state}: ready in {time.perf_counter() - start:.1f} s")
                        stream_until_settled(url)
                    finally:
                        process.terminate()


def stream_until_settled(url: str) -> None:
    """Prints how one client's tokens come, from the first request until the server has stopped compiling."""
    start = time.perf_counter()
    gaps: list[float] = []
    busy = True
    while busy:
        before = _request(url, "/metrics").read()
        body = {"model": MODEL, "prompt": "Once", "max_tokens": _STREAMED_TOKENS, "ignore_eos": True, "stream": True}
        times = [time.perf_counter()]
        times += [time.perf_counter() for line in _request(url, "/v1/completions", body) if line.startswith(b"data: {")]
        latest = [later - earlier for earlier, later in itertools.pairwise(times)]
        gaps += latest
        time.sleep(0 if time.perf_counter() - start < 5 else 5)
        busy = time.perf_counter() - start < 5 or _programs(before) != _programs(_request(url, "/metrics").read())
    print(
        f"  between tokens: {1e3 * statistics.median(gaps):.0f} ms (median) and {1e3 * max(gaps):.0f} ms (most) "
        f"meanwhile, and {1e3 * statistics.median(latest):.0f} ms at the end",
        flush=True,
    )


def _request(url: str, path: str, body: Any = None) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)
    text = body and json.dumps(body)
    connection.request("POST" if body else "GET", path, text, {"content-type": "application/json"})
    return connection.getresponse()


def _programs(metrics: bytes) -> bytes:
    return next(line for line in metrics.splitlines() if line.startswith(b"jax_runner:programs"))


def h100(checkouts: list[Path], rounds: int) -> None:
    for model in ("Llama-3.1-8B", "Qwen3-30B-A3B"):
        results = list(isolated("start_up:compile_for_h100", model, variables=COMPILING_ONLY))
        ready = {stage: sum(one["seconds"] for one in results if one["stage"] == stage) for stage in _STAGES}
        print(f"{model}: " + ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in ready.items()))
        for kind in ("mixed", "decode"):
            slowest = max((one for one in results if f"({kind}:" in one["name"]), key=lambda one: one["seconds"])
            print(f"  the slowest {kind} program is {slowest['name']}, at {slowest['seconds']:.1f} s")
        print(f"  it can serve after {sum(ready.values()) - ready['the rest']:.1f} s", flush=True)


_STAGES = ("attention's trial", "sizing", "covering", "the rest")


def compile_for_h100(model: str) -> Iterator[dict[str, Any]]:
    """Compiles all that a cold start does, in its order, but for the other kernels' trials and the weights' loaders."""
    import dataclasses
    import functools

    import jax

    from jax_runner.attention.paged.samples import LAYER, plan_and_attend
    from jax_runner.attention.paged.suite import trial_samples, with_few_sms
    from jax_runner.config.engine import EngineConfig
    from jax_runner.diagnostics.inspect.absent_gpu import compile_for
    from jax_runner.diagnostics.inspect.cards import CARDS
    from jax_runner.diagnostics.inspect.inspection import plan_for
    from jax_runner.diagnostics.shapes import SHAPES
    from jax_runner.models.loading.weights import abstract_model
    from jax_runner.models.registry import resolve_model
    from jax_runner.runner.memory.sizing import bytes_on_empty_card, fit_to_bytes
    from jax_runner.runner.memory.work_space import working_bytes
    from jax_runner.runner.programs import all_programs, arguments_of, covering_programs, jitted_with_shapes

    results = []
    compiled = {}

    def timed(stage: str, name: str, work: Callable[[], Any]) -> Any:
        start = sum(os.times()[:4])  # with ptxas, which is a child process
        result = work()
        results.append({"stage": stage, "name": name, "seconds": sum(os.times()[:4]) - start})
        return result

    def compile_once(stage: str, plan: Any, key: Any) -> Any:
        identity = key, tuple(jax.tree.leaves(arguments_of(plan, key)))
        if identity not in compiled:
            compiled[identity] = timed(stage, str(key), lambda: compile_for("h100", *jitted_with_shapes(plan, key)))
        return compiled[identity]

    family, config = resolve_model(SHAPES[model], "auto", on_gpu=True)
    options = EngineConfig()
    unsized = plan_for("h100", abstract_model(config, family), options, family)
    for attention in map(with_few_sms, unsized.spec.groups.attentions):
        for tried in (attention, dataclasses.replace(attention, backend="xla")):
            function = jax.jit(functools.partial(plan_and_attend, tried, LAYER, True, False))
            inputs = trial_samples(attention, 1)[0].inputs()
            timed(_STAGES[0], tried.backend, functools.partial(compile_for, "h100", function, *inputs, None))
    work_space = working_bytes(unsized, lambda keys: [compile_once("sizing", unsized, key) for key in keys])
    available = bytes_on_empty_card(options, CARDS["h100"].memory_bytes)
    plan = fit_to_bytes(dataclasses.replace(unsized, working_bytes=work_space), options, available)
    for key in all_programs(plan):
        compile_once("covering" if key in covering_programs(plan) else "the rest", plan, key)
    yield from results


def main() -> None:
    parts = {"first-token": first_token, "serve": serve, "h100": h100}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"of {', '.join(parts)} (all)")
    parser.add_argument("--checkout", type=Path, action="append", default=[], help="another version's folder")
    parser.add_argument("--rounds", type=int, default=9, help="of first-token")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    for name in options.parts or parts:
        parts[name]([_ROOT, *options.checkout], options.rounds)


if __name__ == "__main__":
    main()
