"""Compiles for an H100 without one. Each test runs this file in a process of its own, since a failure can abort it."""

import dataclasses
import functools
import importlib.metadata
import json
import sys
import tempfile
from pathlib import Path

import jax
import pytest

from tests.absent_gpu import compile_for_h100
from tests.helpers import run_python

SMOLLM2_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}

pytestmark = pytest.mark.skipif(
    not any("cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")),
    reason="needs JAX's CUDA plugin: install the cuda12 or cuda13 extra",
)


def in_own_process(function):
    done = run_python(__file__, function.__name__, JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
    return json.loads(done.stdout.splitlines()[-1])


def count_kernels(compiled):
    return compiled.as_text().count('custom_call_target="mosaic_gpu')


def compile_kernels():
    from jax_runner.attention import paged_attention
    from tests.attention.cases import CASES

    report = {}
    for name, case in CASES.items():
        attend = jax.jit(functools.partial(paged_attention, rope=case.rope, backend="mosaic"), donate_argnums=1)
        inputs = case.inputs()
        report[name] = count_kernels(compile_for_h100(attend, *inputs)), inputs[2].mixed
    return report


def test_the_kernels_compile_for_every_case():
    for kernels, mixed in in_own_process(compile_kernels).values():
        assert kernels == (3 if mixed else 2)


def compile_smollm2():
    from jax_runner.engine.records import Sampler
    from jax_runner.models.registry import resolve_model
    from jax_runner.runner import programs
    from jax_runner.runner.memory import total_bytes
    from jax_runner.runner.options import RunnerOptions
    from jax_runner.runner.plan import draft_plan

    _, config = resolve_model(SMOLLM2_CONFIG, "auto", on_gpu=True)
    plan = draft_plan(config, RunnerOptions(), "mosaic", "gpu")
    plan = dataclasses.replace(plan, limits=dataclasses.replace(plan.limits, num_pages=100_000))

    def describe(program, *arguments):
        with tempfile.TemporaryDirectory() as folder:
            compiled = compile_for_h100(program, *arguments, xla_dump_to=folder)
            [thunks] = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
            sizes = compiled.memory_analysis()
            return compiled.out_info, {
                "aliased": sizes.alias_size_in_bytes,
                "temporary": sizes.temp_size_in_bytes,
                "kernels": count_kernels(compiled),
                "branches": thunks.read_text().count("kConditional"),
                "open_loops": sum(
                    " while(" in line and "known_trip_count" not in line for line in compiled.as_text().splitlines()
                ),
            }

    report = {}
    for query_lens, has_prefill in (([1] * 32, False), ([512], True)):
        bucket = plan.dispatcher.dispatch(query_lens, has_prefill).bucket
        weights, cache, state, upload = plan.model_arguments(bucket)
        model = programs.jitted(programs.run_model, plan.spec, bucket)
        (_, _, last, states), report[bucket.kind] = describe(model, weights, cache, state, upload)
    sampler = programs.jitted(programs.sample_tokens, plan.spec, 32, Sampler.FILTERED)
    (_, tokens, logits), report["sample"] = describe(sampler, weights, state, last)
    _, report["score"] = describe(programs.jitted(programs.score_tokens, plan.spec, 32), logits, tokens)
    _, report["prompts"] = describe(programs.jitted(programs.score_prompts, plan.spec, bucket), weights, states)
    return {"programs": report, "cache": total_bytes(cache), "state": total_bytes(state)}


def test_smollm2s_programs_compile_with_the_cache_in_place_and_no_read_back():
    report = in_own_process(compile_smollm2)
    programs = report["programs"]
    assert report["cache"] == 100_000 * 16 * 30 * 2 * 3 * 64 * 2
    for kind in ("decode", "mixed"):
        assert programs[kind]["aliased"] == report["cache"] + report["state"]
        assert programs[kind]["temporary"] < 16 << 20
    assert programs["decode"]["kernels"] == 2 * 30
    assert programs["mixed"]["kernels"] in (3, 3 * 30)  # scanned or unrolled
    for program in programs.values():
        assert program["branches"] == program["open_loops"] == 0


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
