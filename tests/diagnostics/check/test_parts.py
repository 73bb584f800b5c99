"""What the parts of `jax-runner check` measure."""

import itertools
import mmap
import os
from importlib import metadata

import jax
import numpy as np
import pytest

from jax_runner import LLM
from jax_runner.diagnostics.check import attention as check_kernels
from jax_runner.diagnostics.check import card as check_card
from jax_runner.diagnostics.check import defaults as check_defaults
from jax_runner.diagnostics.check import dummy_engine, measuring
from jax_runner.diagnostics.check import engine as check_engine
from jax_runner.diagnostics.check import experts as check_experts
from jax_runner.diagnostics.check import quantized as check_quantized
from jax_runner.diagnostics.check import recurrent as check_recurrent
from jax_runner.diagnostics.check import samplers as check_samplers
from jax_runner.diagnostics.check import training as check_training
from jax_runner.diagnostics.check.batches import even_batches, padded_metadata, uneven_batches
from jax_runner.diagnostics.check.figures import TARGETS
from jax_runner.diagnostics.check.graph_log import graph_figures, native_log
from jax_runner.diagnostics.check.worker import run_tasks
from jax_runner.diagnostics.inspect.absent_gpu import compile_for
from jax_runner.diagnostics.inspect.cards import CARDS, COMPILING_ONLY
from jax_runner.diagnostics.shapes import QUANTIZATIONS, SHAPES
from jax_runner.engine.records import SamplerKind
from jax_runner.runner.model_runner import ModelRunner
from jax_runner.utils.isolation import isolated
from tests.diagnostics.check.checking import results_of
from tests.support.compiling import needs_plugin

H100 = "9.0"
BATCHES = {str(batch): batch for batch in even_batches(H100) + uneven_batches(H100)}


@pytest.fixture
def tiny_sizes(monkeypatch):
    """On a GPU too."""
    for module in (dummy_engine, check_samplers):
        monkeypatch.setattr(module, "capability", lambda: None)


@pytest.mark.parametrize(
    ("name", "num_reqs", "num_tokens", "num_prefills", "num_decodes"),
    [
        ("prefill of 1 x 512", 256, 512, 1, 0),
        ("prefill of 1 x 512 beside decode of 32 x 1024", 256, 768, 1, 32),
        ("decode of 34 x 4096", 64, 64, 0, 34),
        ("decode of 34 x 400 to 7792", 64, 64, 0, 34),
    ],
)
def test_a_gpus_batches_are_padded_as_the_engine_pads_them(name, num_reqs, num_tokens, num_prefills, num_decodes):
    batch = BATCHES[name]
    found = jax.device_get(padded_metadata(batch, H100))
    assert (found.num_reqs, found.num_tokens, found.mixed) == (num_reqs, num_tokens, num_prefills > 0)
    assert found.is_prefilling.sum() == num_prefills
    assert np.count_nonzero(found.seq_lens) == num_prefills + num_decodes
    pages = [row[: length // found.page_size] for row, length in zip(found.page_table, found.seq_lens, strict=False)]
    assert sorted(np.concatenate(pages)) == list(range(batch.num_pages(found.page_size)))


def test_every_target_is_that_of_a_case_that_a_gpu_times(monkeypatch):
    monkeypatch.setattr(check_recurrent, "capability", lambda: H100)
    size = dummy_engine.sizes_for(H100)
    model = check_card.models_for(80)[0]
    cases = [batch.case for batch in BATCHES.values()]
    cases += [f"experts, {case}" for case in check_experts.expert_workload(H100).cases]
    cases += [task.run.args[-1] for task in check_recurrent.time_scans()]
    cases += [check_defaults.step_case(model, "decode", batch, size.long_context) for batch in size.target_batches]
    cases += [check_defaults.step_case(model, "prefill", 1, size.long_prompt)]
    cases += [task.name for form in QUANTIZATIONS for task in check_quantized.time_step(model, form)]
    assert TARGETS.keys() <= set(cases)


def compiled_timings(job):
    """Yields the name of each task of a job, and whether it gave a timer once it had compiled for an H100."""

    def compile_program(program, draw):
        return compile_for("h100", program, *jax.eval_shape(draw))

    for module in (measuring, check_card, check_kernels, check_experts, check_quantized, check_recurrent):
        module.capability = lambda: H100
        module.compile_program = compile_program
    check_kernels.select_backend = lambda config, name: check_kernels.configure(config, "mosaic", H100)
    for name, prepare in TIMED_KERNELS[job]():
        yield name, callable(prepare())


TIMED_KERNELS = {
    "card": check_card.measure,
    "mosaic": lambda: check_kernels.time_backend("mosaic"),
    "triton": lambda: check_kernels.time_backend("triton"),
    "experts": check_experts.time_experts,
    "recurrent": check_recurrent.time_scans,
    "quantized": lambda: check_quantized.time_forms(64),
    "tiles": lambda: check_kernels.try_tiles("prefill"),
}


@needs_plugin
@pytest.mark.oldest
@pytest.mark.slow
@pytest.mark.parametrize("job", TIMED_KERNELS)
def test_the_timed_programs_compile_for_an_h100_at_their_full_sizes(job):
    has_timer = dict(isolated(f"{__name__}:compiled_timings", job, variables=COMPILING_ONLY))
    assert len(has_timer) > 1 and all(has_timer.values())


@pytest.mark.slow
def test_the_default_engines_steps_at_a_gpus_sizes_are_whole(monkeypatch, tmp_path):
    """Each of them reports an error if a timed step had fewer tokens than its name says."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dummy_engine, "capability", lambda: H100)
    monkeypatch.setattr(LLM, "warmup", lambda *arguments, **options: None)
    shape = {"max_position_embeddings": 16384, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    monkeypatch.setitem(SHAPES, "tiny", SHAPES["tiny"] | shape)
    options = {"max_num_seqs": 256, "token_buckets": [8, 256, 8192], "num_gpu_blocks_override": 22000}
    monkeypatch.setattr(check_defaults, "_TINY_OPTIONS", options)
    results = results_of(check_defaults.start_cold("tiny"))
    assert [name for name, result in results.items() if "ms" not in result] == ["tiny, sleep and wake"]


@pytest.mark.parametrize(
    ("fault", "error"), [(None, None), pytest.param("update_weights", "by only 0", marks=pytest.mark.slow)]
)
def test_the_engine_must_follow_a_training_step(make_llm, monkeypatch, tiny_sizes, fault, error):
    llm = make_llm()
    if fault:
        monkeypatch.setattr(llm, fault, lambda weights: None)
    found = check_training.training_round(llm).get("error")
    assert found == error or error in found


def test_a_sleep_that_frees_nothing_is_reported(llm, monkeypatch, tiny_sizes):
    assert check_defaults._sleep_and_wake(llm)["freed_gib"] > 0
    monkeypatch.setattr(llm, "sleep", lambda: None)
    assert check_defaults._sleep_and_wake(llm) == {"error": "sleep freed no memory"}


def test_a_start_is_not_called_warm_without_a_cold_one(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    [result] = run_tasks(check_defaults.start_warm("tiny"))
    assert "no cold start" in result["skipped"]


@pytest.mark.slow
def test_the_steps_at_a_gpus_sizes_are_those_that_they_are_named_for(monkeypatch):
    monkeypatch.setattr(dummy_engine, "capability", lambda: H100)
    monkeypatch.setitem(SHAPES, "Llama-3.1-8B", SHAPES["tiny"] | {"max_position_embeddings": 1024})
    with dummy_engine.batching_engine("Llama-3.1-8B") as engine:
        for num_decodes, prompt_len, num_steps in [(1, 0, 128), (32, 0, 128), (0, 512, 16), (32, 480, 16)]:
            with (
                dummy_engine.steady_steps(dummy_engine.engine_loop(engine), num_decodes, 128, prompt_len) as step,
                engine.core.logging_steps() as records,
            ):
                dummy_engine.seconds_per_step(step, num_steps)
            counts = [(record.num_decode_rows, record.num_actual_tokens) for record in records]
            assert counts == [(num_decodes, num_decodes + prompt_len)] * num_steps


@pytest.fixture
def sampled(monkeypatch, tiny_sizes):
    """Makes up the times, and lists the arguments of the calls that were to be timed."""

    def call_once(sample, last, *arguments):
        _, scores = jax.block_until_ready(sample(last, *arguments))
        calls.append(arguments)
        return 1e-3 if scores is None else 3e-3

    calls = []
    monkeypatch.setattr(check_samplers, "seconds_per_call", call_once)
    return calls


def test_logprobs_are_timed_by_what_they_add(sampled):
    greedy, logprobs = run_tasks(itertools.islice(check_samplers.time_samplers("tiny", False), 2))
    assert greedy == {"name": "greedy, 2 rows", "ms": 1}
    assert logprobs == {"name": "logprobs, 2 rows", "ms": 2, "ms_with_greedy": 3}


@pytest.mark.slow
def test_every_sampler_is_timed_on_requests_that_need_it(sampled, monkeypatch):
    execute = ModelRunner.execute
    scheduled = []

    def recording(runner, batches, masks):
        scheduled.append((batches[0].sampler, batches[0].has_processors))
        return execute(runner, batches, masks)

    monkeypatch.setattr(ModelRunner, "execute", recording)
    results_of(*(check_samplers.time_samplers("tiny", has_processors) for has_processors in (False, True)))
    timed = {(sampler, has_processors) for _, sampler, has_processors, *_ in sampled}
    assert timed == set(scheduled) == set(itertools.product(SamplerKind, (False, True)))


@pytest.mark.slow
def test_collectives_are_timed_both_ways_on_as_many_devices_as_the_heads_allow(monkeypatch, tiny_sizes):
    if jax.local_device_count() < 2:
        pytest.skip("needs two devices")
    time_decode = check_engine.decode_timer
    timed = []

    def recording(engine, batch):
        spec = engine.runner.plan.spec
        timed.append((spec.mesh.size, spec.captures_collectives))
        return time_decode(engine, batch)

    monkeypatch.setattr(check_engine, "decode_timer", recording)
    outside, inside = run_tasks(check_engine.try_collectives("tiny"))
    assert timed == [(2, False), (2, True)]
    assert outside["is_default"] and not inside["is_default"]
    assert "logprob_gap" in outside.keys() & inside.keys()


# As the source of both JAX versions writes them.
PREFIX = "I0102 03:04:05.678901 77 command_buffer_thunk.cc:345] "
LAUNCH = f"{PREFIX}[0] Execute command buffer; num_executions=7\n"
UPDATE = (
    f"{PREFIX}[0] Create/Update command buffer by recoding command buffer cmd sequence after 1 executions since last "
    "update; num_commands=320; updated_allocs=2; is_first_record=0; needs_update=1\n"
    f"{PREFIX}[0] Updated command buffer in 1500 μs; num_commands=320\n"
)
INITIALIZATION = (
    f"{PREFIX}Initialize command buffer on device #0 by recoding command buffer cmd sequence; num_commands=9\n"
    f"{PREFIX}Initialized command buffer on device #0 in 500 μs; num_commands=9\n"
)
NO_GRAPH = f"{PREFIX}Execute command buffer thunk as a regular thunk sequence because we detected active profiling\n"


@pytest.mark.parametrize(
    ("log", "figures"),
    [
        (LAUNCH * 4, [2, 0, 0]),
        (UPDATE + LAUNCH + INITIALIZATION + LAUNCH + UPDATE + LAUNCH * 2, [2, 1.5, 1.75]),
        ("", [None] * 3),
        (NO_GRAPH, [None] * 3),
    ],
    ids=["no update", "updates", "silence", "graphs are off"],
)
def test_launches_updates_and_their_time_in_two_steps(log, figures):
    with native_log() as lines:
        os.write(2, log.encode())
    assert list(graph_figures("\n".join(lines), num_steps=2).values()) == figures


@needs_plugin
@pytest.mark.oldest
def test_the_installed_plugin_has_the_words_that_are_looked_for():
    plugin = next(one for one in metadata.entry_points(group="jax_plugins") if "cuda" in one.name)
    [library] = [file.locate() for file in plugin.dist.files if file.name == "xla_cuda_plugin.so"]
    literals = ["Execute command buffer", "; num_executions=", "Updated", "Recorded", " command buffer in "]
    literals += ["Initialized command buffer on device #", " μs; num_commands=", "command_buffer_thunk.cc"]
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as binary:
        assert [text for text in literals if binary.find(f"{text}\0".encode()) < 0] == []


@pytest.mark.parametrize(("card", "first_model"), [("t4", "Llama-3.2-1B"), ("a6000", "Llama-3.1-8B")])
def test_a_card_that_is_too_small_for_the_8b_model_takes_the_other(card, first_model):
    assert check_card.models_for(CARDS[card].memory_bytes / 2**30)[0] == first_model
