"""Prefix caching for recurrent state in the whole engine."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_runner.diagnostics.inspect.absent_gpu import compile_for
from jax_runner.diagnostics.inspect.cards import COMPILING_ONLY
from jax_runner.runner.memory.work_space import total_bytes
from jax_runner.runner.step.program import jitted
from jax_runner.runner.step.state_snapshots import load_snapshot, pack_copy, save_snapshot
from jax_runner.utils.isolation import isolated
from tests import reference
from tests.entrypoints.test_non_finite import EMBEDDING, assert_failed, spoil, unused_token
from tests.runner.test_invariants import log_of_launches_and_reads
from tests.support.compiling import h100_plan
from tests.support.gpus import needs_plugin
from tests.support.helpers import TOLERANCE, as_prompt, assert_matches, generate, greedy, mostly_slow
from tests.support.shapes import SHAPES

MODELS = ["mamba2", "granite-hybrid", "qwen3.5", "qwen3.5-moe", "qwen3-next"]
SNAPSHOT = 96  # of the last reference prompt, which has 131 tokens


def hits(llm, cases, **options):
    return [result.num_cached_tokens for result in assert_matches(llm, cases, **options)]


@pytest.mark.parametrize("model", mostly_slow(MODELS, ["qwen3.5"]))
def test_hits_give_transformers_tokens(make_llm, model):
    llm, cases = make_llm(model), reference.load(model)
    device_state = llm.engine.runner.device_state
    device_state.snapshots = jax.tree.map(lambda pool: jnp.full_like(pool, jnp.nan), device_state.snapshots)
    assert hits(llm, [cases[-1], cases[2], cases[-1], cases[-1]]) == [0, 0, SNAPSHOT, SNAPSHOT]
    assert hits(llm, cases[-2:]) == [0, SNAPSHOT]
    assert llm.reset_prefix_cache()
    assert hits(llm, cases[-1:]) == [0]


@pytest.mark.parametrize("model", mostly_slow(MODELS, ["granite-hybrid"]))
def test_a_second_turn_starts_within_the_first_turns_output(make_llm, model):
    llm, prompt = make_llm(model), reference.load(model)[-2]["prompt"]
    [first] = generate(llm, [prompt], greedy(max_tokens=70))
    chat = prompt + first.token_ids + [1, 2, 3]
    [warm] = llm.generate([chat], greedy(logprobs=0), use_tqdm=False)
    llm.reset_prefix_cache()
    [cold] = llm.generate([chat], greedy(logprobs=0), use_tqdm=False)
    assert (warm.num_cached_tokens, cold.num_cached_tokens) == (128, 0)
    assert warm.outputs[0].token_ids == cold.outputs[0].token_ids
    assert warm.outputs[0].cumulative_logprob == pytest.approx(cold.outputs[0].cumulative_logprob, abs=TOLERANCE)


@pytest.mark.slow
def test_a_chunk_that_stops_for_a_snapshot_may_come_before_rows_that_sample(make_llm):
    pytest.importorskip("llguidance")
    llm, cases = make_llm("granite-hybrid", token_buckets=[256]), reference.load("granite-hybrid")
    assert_matches(llm, [cases[-1], cases[1]], prompt_logprobs=True)
    llm.reset_prefix_cache()
    params = greedy(ignore_eos=False, structured_outputs={"regex": "[ab]{4}"}, presence_penalty=1)
    prompts = [as_prompt(cases[-1]), as_prompt(cases[1])]
    together = generate(llm, prompts, params)
    assert together == [generate(llm, prompt, params)[0] for prompt in prompts]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mamba2", "qwen3.5"])
def test_on_a_mesh(make_llm, model):
    llm, cases = make_llm(model, tensor_parallel_size=2, data_parallel_size=2), reference.load(model)
    assert hits(llm, cases[-2:]) == [0, 0]
    # One replica copies while the other, which has nothing to copy, is decoding in its first slot.
    assert hits(llm, [cases[-1], cases[-1], cases[1], cases[-1]]).count(SNAPSHOT) >= 2


@pytest.mark.slow
def test_sleep_and_new_weights_drop_the_snapshots_and_a_bad_token_spoils_no_other(make_llm):
    model = "granite-hybrid"
    llm, cases = make_llm(model), reference.load(model)[-1:]
    assert_matches(llm, cases)
    llm.sleep()
    assert llm.engine.runner.device_state.snapshots == {}
    llm.wake_up()
    assert hits(llm, cases) == [0]
    bad = unused_token(cases)
    spoil(llm, EMBEDDING, bad, model=model)
    assert hits(llm, cases) == [0]
    spoilt, sound = generate(llm, [[*cases[0]["prompt"][:100], bad], cases[0]["prompt"]])
    assert_failed(spoilt)
    assert sound.token_ids == cases[0]["tokens"]


@pytest.mark.slow
@pytest.mark.clears_caches
def test_nothing_compiles_after_warmup(make_llm, compilations):
    jax.clear_caches()
    llm, cases = make_llm("mamba2", max_num_seqs=1), reference.load("mamba2")[-1:]
    llm.warmup()
    compilations.clear()
    assert hits(llm, cases * 2) == [0, SNAPSHOT]
    assert compilations == []


def test_the_host_waits_for_no_copy(make_llm, monkeypatch):
    cases = reference.load("granite-hybrid")[-1:] * 3
    monkeypatch.setattr("tests.runner.test_invariants.CASES", cases)
    log = log_of_launches_and_reads(make_llm("granite-hybrid"), monkeypatch)
    names = [name for name, _ in log]
    assert (names.count("save_snapshot"), names.count("load_snapshot")) == (1, 2)
    last_step = max(step for name, step in log if name == "run_model")
    for index, (name, step) in enumerate(log):
        assert name != "read" or ("run_model", min(step + 1, last_step)) in log[:index]


def copy_sizes(plan, compile_program):
    """For each program: its temporaries, and the bytes of its target that aren't updated in place."""
    plan = dataclasses.replace(plan, limits=dataclasses.replace(plan.limits, num_snapshots=64))
    states = plan.cache.states
    for program, target in ((save_snapshot, plan.snapshots), (load_snapshot, states)):
        sizes = compile_program(jitted(program, plan.spec), states, plan.snapshots, pack_copy(None)).memory_analysis()
        yield (
            sizes.temp_size_in_bytes / (total_bytes(plan.snapshots) / 64),
            total_bytes(target) - sizes.alias_size_in_bytes,
        )


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "bfloat16"], ["bfloat16"]))
def test_no_pool_is_copied(make_llm, dtype):
    plan = make_llm("qwen3.5", dtype=dtype, max_num_seqs=32).engine.runner.plan
    for temp_slots, copied_bytes in copy_sizes(plan, lambda program, *arrays: program.lower(*arrays).compile()):
        assert temp_slots < 1.5
        assert copied_bytes == 0


def copy_sizes_for_an_h100(name):
    yield from copy_sizes(h100_plan(SHAPES[name]), lambda *arguments: compile_for("h100", *arguments))


@needs_plugin
@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5-9B", "Granite-4.0-H-Micro"])
def test_a_copy_needs_no_work_space_on_an_h100(name):
    sizes = list(isolated(f"{__name__}:copy_sizes_for_an_h100", name, variables=COMPILING_ONLY))
    np.testing.assert_allclose(sizes, np.zeros((2, 2)), atol=1e-3)


def test_where_memory_limits_the_slots_some_become_snapshots(make_llm):
    slot_bytes = total_bytes(make_llm("mamba2").engine.runner.plan.cache.states) // 4
    limits = make_llm("mamba2", max_num_seqs=None, kv_cache_memory_bytes=8 * slot_bytes).engine.runner.limits
    assert (limits.max_num_seqs, limits.num_snapshots) == (6, 2)
