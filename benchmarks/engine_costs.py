"""Measures the costs around the model: host time, filters, and growth with the pool and with the queue.

    .venv/bin/python benchmarks/engine_costs.py [host filters sizes lengths outputs queue]

Where two things are compared, they take turns, and the figures are medians.
"""

import argparse
import functools
import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_runner import LLM, SamplingParams
from jax_runner.runner.device.startup import open_device
from jax_runner.runner.step.input_batch import pack_step
from jax_runner.sampling.filters import apply_top_k_and_top_p

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LONGEST = 1 << 17


def engine(**options: Any) -> LLM:
    return LLM(MODEL, use_tqdm_on_load=False, enable_prefix_caching=True, **options)


def small_engine(**options: Any) -> LLM:
    """Builds an engine with the real tokenizer, and little to compute."""
    sizes = {"hidden_size": 72, "intermediate_size": 64, "head_dim": 8, "num_hidden_layers": 2}
    return engine(load_format="dummy", hf_overrides=sizes | {"max_position_embeddings": _LONGEST}, **options)


def prompts(count: int, length: int, seed: int) -> list[dict[str, Any]]:
    ids = np.random.default_rng(seed).integers(500, 20_000, (count, length))
    return [{"prompt_token_ids": row} for row in ids.tolist()]


def greedy(max_tokens: int, stop: str | None = None) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, stop=stop)


def in_turns(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Returns each call's median seconds. The calls take turns, and a first round, which compiles, isn't counted."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def step_and_wait(llm: LLM) -> None:
    llm.llm_engine.step()
    jax.block_until_ready(llm.engine.runner.device_state.buffers)  # or it would run on during the next engine's turn


def host() -> None:
    """Times the host from the first decode step to the returned text, on the thread's clock, which skips its waits.

    On a CPU, the model's steps empty the caches that the host works from. So it is timed again with launches that
    hand back recorded tokens, as if the device were elsewhere. That leaves JAX's dispatch out.
    """
    for requests, stop in ((256, None), (1024, None), (256, "never written")):
        real, replayed = host_ms_per_step(requests, stop, steps=128)
        print(f"host time a decode step, {requests} requests, {stop=}: {real:.2f} ms; replayed {replayed:.2f} ms")


def host_ms_per_step(requests: int, stop: str | None, steps: int) -> list[float]:
    options = {"max_num_seqs": requests, "token_buckets": [requests, 4 * requests], "max_model_len": 256}
    with small_engine(**options, num_gpu_blocks_override=requests * 10) as llm:
        runner = llm.engine.runner
        execute = runner.execute
        starts = []
        recorded = []
        figures = []

        def launch(batches: Any, masks: None) -> Any:
            starts.append(time.thread_time())
            recorded.append(execute(batches))
            return recorded[-1]

        def replay(batches: Any, masks: None) -> Any:
            starts.append(time.thread_time())
            pack_step(batches[0], runner.dispatcher.dispatch_together(batches).bucket, runner.limits)
            return recorded[len(starts) % (1 + steps)]

        for way in (launch, replay):
            runner.execute = way
            rounds = []
            for seed in range(4):
                llm.generate(prompts(requests, 4, seed), greedy(1 + steps, stop), use_tqdm=False)
                rounds.append((time.thread_time() - starts[-steps]) / steps * 1e3)
            figures.append(statistics.median(rounds[1:]))
    return figures


def filters() -> None:
    def by_sorting(logits: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
        ranked = jnp.where(jnp.arange(logits.shape[1]) < top_k[:, None], -jnp.sort(-logits), -jnp.inf)
        probs = jax.nn.softmax(ranked)
        cutoff = jnp.where(jnp.cumsum(probs, axis=1) - probs < top_p[:, None], ranked, jnp.inf).min(axis=1)
        return jnp.where(logits < cutoff[:, None], -jnp.inf, logits)

    logits = 3 * jax.random.normal(jax.random.key(0), (32, 150_000))
    arguments = logits - logits.max(axis=1, keepdims=True), jnp.full(32, 50), jnp.full(32, 0.9)
    ours = jax.jit(apply_top_k_and_top_p)
    theirs = jax.jit(by_sorting)
    if not jnp.array_equal(ours(*arguments), theirs(*arguments)):
        raise SystemExit("the two filters disagree")
    calls = {
        "ours": lambda: ours(*arguments).block_until_ready(),
        "sort": lambda: theirs(*arguments).block_until_ready(),
    }
    ours_s, sort_s = in_turns(calls, 9).values()
    print(f"top-k and top-p, 32 x 150k: {ours_s * 1e3:.1f} ms, sorting {sort_s * 1e3:.1f} ms, {sort_s / ours_s:.1f}x")


def sizes() -> None:
    engines = {
        "base": engine(num_gpu_blocks_override=512, max_model_len=800),
        "pool": engine(num_gpu_blocks_override=5120, max_model_len=800),
        "max_model_len": engine(num_gpu_blocks_override=512, max_model_len=8000),
    }
    for llm in engines.values():
        for index, prompt in enumerate(prompts(16, 128, 0)):
            llm.llm_engine.add_request(str(index), prompt, greedy(200))
        for _ in range(8):
            llm.llm_engine.step()

    times = in_turns({name: functools.partial(step_and_wait, llm) for name, llm in engines.items()}, 100)
    for name in ("pool", "max_model_len"):
        print(f"a step with {name} ten times larger: {times[name] / times['base']:.3f} of {times['base'] * 1e3:.1f} ms")


def lengths() -> None:
    """Times steps of 32 short requests, with the features that read a request's history."""
    ngrams = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
    for name, options, penalty in (("penalties", {}, 1.1), ("n-gram drafts", ngrams, 1.0)):
        params = SamplingParams(temperature=0, max_tokens=1000, ignore_eos=True, repetition_penalty=penalty)
        calls = {}
        for length in (2048, _LONGEST):
            llm = small_engine(max_model_len=length, num_gpu_blocks_override=_LONGEST // 16, max_num_seqs=32, **options)
            for index, prompt in enumerate(prompts(32, 16, 0)):
                llm.llm_engine.add_request(str(index), prompt, params)
            calls[str(length)] = functools.partial(step_and_wait, llm)
        short, long = in_turns(calls, 50).values()
        print(f"a step with {name} and max_model_len={_LONGEST}: {long / short:.2f} of {short * 1e3:.1f} ms with 2048")


def outputs() -> None:
    """Measures the host's time in `llm_engine.step`, for 256 requests whose prompts share their pages."""
    figures = []
    for length in (32, 4096):
        with small_engine(max_num_seqs=256, max_model_len=8192, num_gpu_blocks_override=4096) as llm:
            for index, prompt in enumerate(prompts(1, length, 0) * 256):
                llm.llm_engine.add_request(str(index), prompt, greedy(200))
            while len(llm.llm_engine.step()) < 256:
                pass
            times = []
            for _ in range(30):
                start = time.thread_time()
                llm.llm_engine.step()
                times.append(time.thread_time() - start)
            figures.append(statistics.median(times))
    short, long = figures
    print(f"host time in llm_engine.step with prompts of 4096: {long / short:.2f} of {short * 1e3:.1f} ms with 32")


def queue() -> None:
    with small_engine(max_model_len=64, token_buckets=[128, 512], max_num_seqs=128) as llm:
        seeds = iter(range(99))

        def run(count: int) -> Any:
            return llm.generate(prompts(count, 16, next(seeds)), greedy(4), use_tqdm=False)

        def run_own_loop(count: int) -> None:
            for index, prompt in enumerate(prompts(count, 16, next(seeds))):
                llm.llm_engine.add_request(str(index), prompt, greedy(4))
            while llm.llm_engine.has_unfinished_requests():
                llm.llm_engine.step()

        for name, way in (("generate", run), ("llm_engine", run_own_loop)):
            few, many = in_turns({str(count): functools.partial(way, count) for count in (1_000, 10_000)}, 3).values()
            print(f"time a request in {name} with 10,000 queued: {many / 10 / few:.3f} of {few:.2f} ms with 1,000")
        tracemalloc.start()
        for count in (1_000, 10_000):
            tracemalloc.reset_peak()
            outputs = run(count)
            held, peak = tracemalloc.get_traced_memory()
            del outputs
            gc.collect()
            left = tracemalloc.get_traced_memory()[0]
            print(f"{count} requests: peak {peak / 1e6:.1f} MB, {held / 1e6:.1f} with outputs, {left / 1e6:.1f} after")
        tracemalloc.stop()


def main() -> None:
    parts = {part.__name__: part for part in (host, filters, sizes, lengths, outputs, queue)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"of {', '.join(parts)} (all)")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    print("on", open_device(0.5).device_kind)
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
