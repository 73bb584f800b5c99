"""The device side's promises, on the real programs. Those of results are in tests/entrypoints/test_exactness.py."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_runner import SamplingParams
from jax_runner.runner.forward import run_model
from jax_runner.runner.memory.work_space import total_bytes
from jax_runner.runner.model_runner import ModelRunner
from jax_runner.runner.step.buckets import Bucket
from jax_runner.runner.step.input_batch import pack_step, prepare_inputs
from jax_runner.runner.step.model_outputs import AllHiddenStates
from jax_runner.runner.step.program import jitted
from jax_runner.runner.step.sampler import prompt_logprobs
from tests import reference
from tests.support.helpers import as_prompt, assert_matches, generate, greedy, mostly_slow, pairwise

CASES = reference.load("llama")


@pytest.mark.clears_caches
def test_nothing_compiles_after_warmup(make_llm, compilations):
    jax.clear_caches()
    llm = make_llm("phi3", token_buckets=[2, 24], max_num_seqs=3, num_gpu_blocks_override=10)
    llm.warmup()
    assert len(compilations) > llm.stats().num_programs == 4
    compilations.clear()

    prompts = [as_prompt(case) for case in CASES]
    for index, settings in enumerate(
        [
            {"temperature": 0},
            {"min_p": 0.1},
            {"top_k": 3, "seed": 1},
            {"top_p": 0.5},
            {"min_tokens": 2, "n": 2},
            {"temperature": 0, "presence_penalty": 1},
        ]
    ):
        params = SamplingParams(**settings, max_tokens=25, logprobs=index, prompt_logprobs=index or None)
        for count in (1, 2, 10):
            generate(llm, prompts[-count:], params)
    llm.sleep()
    llm.wake_up()
    llm.logprobs(prompts)
    llm.hidden_states(prompts)
    generate(llm, prompts[0], greedy(bad_words=["no"]))
    assert llm.stats().num_preemptions > 0
    assert compilations == []


def test_warmup_leaves_running_requests_alone(make_llm):
    # Its bucket has far more tokens than two requests of 16 could fill.
    llm = make_llm(token_buckets=[496], max_num_seqs=2, max_model_len=16)
    llm.llm_engine.add_request("running", as_prompt(CASES[1]), greedy(max_tokens=None))
    llm.llm_engine.step()
    llm.warmup()
    while llm.llm_engine.has_unfinished_requests():
        results = llm.llm_engine.step()
    assert results[0].outputs[0].token_ids == CASES[1]["tokens"][: 16 - len(CASES[1]["prompt"])]


class Opaque:
    """A program's output that logs reads, since JAX's transfer guard never fires on a CPU."""

    def __init__(self, array, step, log):
        self._array, self._step, self._log = array, step, log

    def __array__(self, *arguments, **options):
        self._log.append(("read", self._step))
        return np.asarray(self._array)

    def block_until_ready(self):
        self._log.append(("read", self._step))
        return self

    def copy_to_host_async(self):
        self._array.copy_to_host_async()


def log_of_launches_and_reads(llm, monkeypatch):
    log, real_program, real_schedule = [], ModelRunner._program, llm.engine.core._router.schedule

    def schedule():
        log.append(("schedule", llm.engine.core._stats.num_steps))
        return real_schedule()

    def program(runner, function, *static):
        def launch(*arguments):
            unwrapped = jax.tree.map(lambda leaf: leaf._array if isinstance(leaf, Opaque) else leaf, arguments)
            log.append((function.name, llm.engine.core._stats.num_steps))
            results = real_program(runner, function, *static)(*unwrapped)
            return jax.tree.map(lambda leaf: Opaque(leaf, llm.engine.core._stats.num_steps, log), results)

        return launch

    monkeypatch.setattr(ModelRunner, "_program", program)
    monkeypatch.setattr(llm.engine.core._router, "schedule", schedule)
    outputs = generate(llm, [as_prompt(case) for case in CASES[:3]])
    assert [output.token_ids for output in outputs] == [case["tokens"] for case in CASES[:3]]
    return log


def assert_reads_are_one_step_late(log):
    decode_steps = log[log.index(("schedule", 1)) : log.index(("schedule", 20))]
    launches = ["schedule", "run_model", "sample_tokens"]
    assert decode_steps == [e for n in range(1, 20) for e in [*((name, n) for name in launches), ("read", n - 1)]]


def test_the_host_reads_only_tokens_and_only_after_launching_the_next_step(llm, monkeypatch):
    assert_reads_are_one_step_late(log_of_launches_and_reads(llm, monkeypatch))


@pytest.mark.parametrize("method", mostly_slow(["ngram", "draft_model"], quick=["draft_model"]))
def test_nor_does_it_read_lengths_when_drafts_are_on(make_llm, checkpoints, monkeypatch, method):
    drafts = {"model": checkpoints["llama"]} if method == "draft_model" else {"prompt_lookup_max": 1}
    llm = make_llm(speculative_config={"method": method, "num_speculative_tokens": 3, **drafts})
    log, last = log_of_launches_and_reads(llm, monkeypatch), llm.stats().num_steps - 1
    decode_steps = log[log.index(("schedule", 1)) : log.index(("schedule", last))]
    launches = ["schedule", "propose", "run_model", "sample_tokens"]
    assert decode_steps == [e for n in range(1, last) for e in [*((name, n) for name in launches), ("read", n - 1)]]
    assert last > 3 and llm.stats().num_draft_tokens > 0


def test_a_grammar_waits_for_the_last_token_only_once_the_model_is_running(llm, monkeypatch):
    llm.llm_engine.add_request("ruled", "a", greedy(ignore_eos=False, structured_outputs={"regex": "[a-z]{4}"}))
    log = log_of_launches_and_reads(llm, monkeypatch)
    steps = [[name for name, _ in log[log.index(("schedule", n)) : log.index(("schedule", n + 1))]] for n in (2, 10)]
    assert steps == [
        ["schedule", "run_model", "read", "sample_with_processors"],
        ["schedule", "run_model", "sample_tokens", "read"],
    ]


@pytest.mark.parametrize("read", [np.asarray, jax.block_until_ready])
def test_that_test_fails_when_a_read_is_added(llm, monkeypatch, read):
    execute = ModelRunner.execute

    def read_lengths_first(runner, *arguments):
        read(runner.device_state.buffers[1].num_computed)
        return execute(runner, *arguments)

    monkeypatch.setattr(ModelRunner, "execute", read_lengths_first)
    log = log_of_launches_and_reads(llm, monkeypatch)
    with pytest.raises(AssertionError):
        assert_reads_are_one_step_late(log)


def test_a_plain_decode_step_is_one_upload_two_programs_and_one_download(llm, monkeypatch):
    for index in range(3):
        llm.llm_engine.add_request(str(index), as_prompt(CASES[index]), greedy())
    llm.llm_engine.step()
    log, real_program = [], ModelRunner._program

    def program(runner, function, *static):
        def launch(*arguments):
            log.extend("upload" for leaf in jax.tree.leaves(arguments) if not isinstance(leaf, jax.Array))
            log.append(function.name)
            return real_program(runner, function, *static)(*arguments)

        return launch

    monkeypatch.setattr(ModelRunner, "_program", program)
    monkeypatch.setattr(jax, "device_put", lambda *arguments: log.append("upload"))
    monkeypatch.setattr(type(jnp.zeros(1)), "copy_to_host_async", lambda array: log.append("download"))
    for _ in range(17):  # each request grows into a new page on the way
        llm.llm_engine.step()
    assert log == ["upload", "run_model", "sample_tokens", "download"] * 17


@pytest.mark.gpu
def test_it_runs_under_a_users_transfer_guard(llm):
    llm.warmup()
    with jax.transfer_guard_host_to_device("disallow"):
        assert_matches(llm, CASES)


@pytest.mark.parametrize(("model", "eager"), [("llama", False), ("llama", True), ("granite-hybrid", False)])
def test_the_cache_stays_where_it_is(make_llm, model, eager):
    llm = make_llm(model, enforce_eager=eager)

    def addresses():
        cache, state = llm.engine.runner.device_state.buffers
        return [array.unsafe_buffer_pointer() for array in (*jax.tree.leaves(cache), state.token_ids)]

    before = addresses()
    generate(llm, as_prompt(CASES[4]), greedy(max_tokens=3))
    assert addresses() == before


@pytest.mark.parametrize(
    ("dtype", "has_prefill"), pairwise(["float32", "bfloat16"], [False, True], [("float32", True), ("bfloat16", False)])
)
def test_work_space_ignores_the_size_of_the_pool_and_of_the_context(make_llm, dtype, has_prefill):
    plan = make_llm(dtype=dtype).engine.runner.plan
    bucket = plan.dispatcher.dispatch([1], has_prefill).bucket
    temporaries = []
    for size in (1 << 12, 1 << 17):
        sized = dataclasses.replace(plan, limits=dataclasses.replace(plan.limits, num_blocks=size, max_model_len=size))
        arguments = sized.model_arguments(bucket)
        sizes = jitted(run_model, plan.spec, bucket).lower(*arguments).compile().memory_analysis()
        assert sizes.alias_size_in_bytes == total_bytes(arguments[1:3])
        temporaries.append(sizes.temp_size_in_bytes)
    assert temporaries[1] < 1.1 * temporaries[0]


def test_prompt_logprobs_never_hold_all_logits(make_llm):
    plan, tokens = make_llm(hf_overrides={"vocab_size": 50_000}, load_format="dummy").engine.runner.plan, 4096
    bucket = Bucket(tokens, 4, None)
    states = AllHiddenStates(jnp.zeros((tokens, 64)), jnp.zeros(tokens, jnp.int32))
    lowered = jitted(prompt_logprobs, plan.spec, tokens).lower(plan.model_arguments(bucket)[0], states)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < tokens * 50_000 * 4 / 10


@pytest.mark.parametrize("model", ["llama", "gemma3", "granite-hybrid"])
def test_garbage_in_unused_pages_and_slots_reaches_no_output(make_llm, model):
    def spoil(array):
        return jnp.full_like(array, jnp.nan if jnp.issubdtype(array.dtype, jnp.floating) else 3)

    llm = make_llm(model)
    llm.engine.runner.device_state.buffers = jax.tree.map(spoil, llm.engine.runner.device_state.buffers)
    assert_matches(llm, reference.load(model), prompt_logprobs=True)


@pytest.mark.parametrize("model", ["llama", "granite-hybrid"])
def test_a_dummy_run_writes_nothing(make_llm, model):
    llm = make_llm(model)
    generate(llm, [as_prompt(case) for case in CASES])
    before = jax.tree.map(np.array, llm.engine.runner.device_state.buffers)
    for bucket in llm.engine.runner.dispatcher.buckets:
        llm.engine.runner.dummy_run(bucket)
    jax.tree.map(np.testing.assert_array_equal, llm.engine.runner.device_state.buffers, before)


def test_rows_that_a_larger_batch_left_keep_nothing(llm, monkeypatch):
    seen, run_model = [], ModelRunner._run_model

    def spy(runner, dispatch, batches):
        state = jax.tree.map(jnp.copy, runner.device_state.buffers[1])
        seen.append(
            prepare_inputs(state, pack_step(batches[0], dispatch.bucket, runner.limits), dispatch.bucket, 16, 1)[0]
        )
        return run_model(runner, dispatch, batches)

    monkeypatch.setattr(ModelRunner, "_run_model", spy)
    generate(llm, [as_prompt(CASES[1])] * 4, greedy(max_tokens=1))
    generate(llm, as_prompt(CASES[4]), greedy(max_tokens=2))
    expected = [([7] * 4, [7] * 4, 4), ([32, 0, 0, 0], [33, 0, 0, 0], 1), ([33, 0, 0, 0],) * 2 + (1,)]
    expected.append(([34, 0, 0, 0], [33, 0, 0, 0], 0))
    found = [one.metadata for one in seen]
    assert [(m.seq_lens.tolist(), m.prompt_lens.tolist(), m.is_prefilling.sum()) for m in found] == expected
    counts = [(one.num_actual_tokens, one.num_attn_tokens, one.num_input_tokens) for one in seen]
    assert counts == [(28, 32, 32), (32, 32, 32), (1, 32, 32), (1, 4, 32)]
    assert (llm.stats().num_actual_tokens, llm.stats().num_input_tokens) == (62, 128)


def test_prompts_longer_than_one_upload(make_llm):
    """More segments than an upload holds, over a context that the reference outputs don't reach."""
    llm = make_llm(hf_overrides={"max_position_embeddings": 9000}, num_gpu_blocks_override=600)
    prompt = np.random.default_rng(0).integers(256, size=8500).tolist()
    llm.llm_engine.add_request("long", {"prompt_token_ids": prompt}, greedy())
    llm.llm_engine.step()
    [running], (_, state) = (
        llm.engine.core._router.schedulers[0].running.values(),
        llm.engine.runner.device_state.buffers,
    )
    assert state.token_ids[running.slot, :8500].tolist() == prompt
    [pages] = running.blocks.tables
    assert state.page_table[running.slot, : len(pages)].tolist() == pages


@pytest.mark.parametrize("scope", ["thread", "process"])
def test_strict_and_wide_jax_settings_change_nothing(make_llm, scope):
    with contextlib.ExitStack() as settings:
        if scope == "thread":
            settings.enter_context(jax.enable_x64(True))
            settings.enter_context(jax.numpy_rank_promotion("raise"))
        else:  # only these reach the threads that trace
            for name, value in {"jax_enable_x64": True, "jax_numpy_rank_promotion": "raise"}.items():
                settings.callback(jax.config.update, name, jax.config.values[name])
                jax.config.update(name, value)
        llm = make_llm() if scope == "thread" else make_llm(max_logprobs=7)  # so its programs are new
        assert_matches(llm, CASES[:4], prompt_logprobs=True)
        [output] = generate(llm, as_prompt(CASES[0]), greedy(temperature=1, top_k=1, top_p=0.9))
    assert output.token_ids == CASES[0]["tokens"]
