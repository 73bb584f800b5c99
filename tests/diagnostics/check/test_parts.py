"""What the parts of `jax-runner check` measure."""

import inspect
import itertools
import mmap
import os
import pkgutil
import types
from importlib import metadata

import jax
import numpy as np
import pytest

from jax_runner import LLM
from jax_runner.diagnostics.check.figures import TARGETS
from jax_runner.diagnostics.check.parts import (
    ALL_PARTS,
    attention,
    card,
    comparisons,
    defaults,
    dummy_engine,
    engine,
    experts,
    jobs_of,
    measuring,
    quantized,
    recurrent,
    samplers,
    training,
)
from jax_runner.diagnostics.check.parts.batches import even_batches, padded_metadata, uneven_batches
from jax_runner.diagnostics.check.parts.graphs import graph_figures, native_log
from jax_runner.diagnostics.check.worker import run_tasks
from jax_runner.diagnostics.inspect.absent_gpu import compile_for
from jax_runner.diagnostics.inspect.cards import CARDS, COMPILING_ONLY
from jax_runner.diagnostics.shapes import QUANTIZATIONS, SHAPES
from jax_runner.engine.records import SamplerKind
from jax_runner.runner.model_runner import ModelRunner
from jax_runner.utils.isolation import isolated
from tests.diagnostics.check import checking
from tests.diagnostics.check.checking import results_of
from tests.support.gpus import needs_plugin

H100 = "9.0"
BATCHES = {str(batch): batch for batch in even_batches(H100) + uneven_batches(H100)}


@pytest.fixture
def tiny_sizes(monkeypatch):
    """On a GPU too."""
    for module in (dummy_engine, samplers):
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
    monkeypatch.setattr(recurrent, "capability", lambda: H100)
    size = dummy_engine.sizes_for(H100)
    model = card.models_for(80)[0]
    cases = [batch.case for batch in BATCHES.values()]
    cases += [f"experts, {case}" for case in experts.expert_workload(H100).cases]
    cases += [task.run.args[-1] for task in recurrent.time_scans()]
    cases += [defaults.step_case(model, "decode", batch, size.long_context) for batch in size.target_batches]
    cases += [defaults.step_case(model, "prefill", 1, size.long_prompt)]
    cases += [task.name for form in QUANTIZATIONS for task in quantized.time_step(model, form)]
    assert TARGETS.keys() <= set(cases)


def test_a_timer_gives_one_layers_figures_and_passes_a_donated_array_on(monkeypatch):
    monkeypatch.setattr(measuring, "seconds_per_call", lambda call: [call(), call()] and 0.008)
    program = jax.jit(lambda step, total: (total + step, total + step), donate_argnums=1)

    def draw():
        return 1.0, jax.numpy.array([0.0, np.nan])

    timer = measuring.kernel_timer(program, draw, 4, num_bytes=6e6, flops=1e10, sampled_rows=1, donated=1, case="sum")
    figures = {"ms": 2, "gb_per_s": 3, "tflop_per_s": 5, "sample": [3] * measuring.SAMPLE_SIZE, "case": "sum"}
    assert timer() == figures


def test_a_comparison_runs_each_case_on_the_backends_that_support_it():
    comparison = comparisons.KernelComparison(
        types.SimpleNamespace(unsupported_reason=lambda size, backend, _: backend != "xla" and size != 8 and "is odd"),
        shape_of=lambda size: size,
        find_error=lambda backend, size, offset: None if backend == "xla" else f"{size} is wrong at {offset}",
    )
    tasks = comparison.tasks(["portable", "xla"], {"even": 8, "odd": 7}, "{case} on {backend} at {offset}", offset=5)
    assert list(run_tasks(tasks)) == [
        {"name": "even on portable at 5", "error": "8 is wrong at 5"},
        {"name": "even on xla at 5", "error": None},
        {"name": "odd on xla at 5", "error": None},
    ]


@pytest.mark.parametrize("job", jobs_of(ALL_PARTS, checking.H100), ids=lambda job: job.function.rpartition(".")[2])
def test_a_job_names_a_function_that_takes_its_arguments(job):
    inspect.signature(pkgutil.resolve_name(job.function)).bind(*job.arguments)


def compiled_timings(job):
    """Yields the name of each task of a job, and whether it gave a timer once it had compiled for an H100."""

    def compile_program(program, draw):
        return compile_for("h100", program, *jax.eval_shape(draw))

    measuring.compute_capability = lambda device: H100
    measuring.compile_program = attention.compile_program = compile_program
    attention.select_backend = lambda config, name: attention.configure(config, "hopper", H100)
    for name, prepare in TIMED_KERNELS[job]():
        yield name, callable(prepare())


TIMED_KERNELS = {
    "card": card.measure,
    "hopper": lambda: attention.time_backend("hopper"),
    "portable": lambda: attention.time_backend("portable"),
    "experts": experts.time_experts,
    "recurrent": recurrent.time_scans,
    "quantized": lambda: quantized.time_forms(64),
    "tiles": lambda: attention.try_tiles("prefill"),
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
    monkeypatch.setattr(defaults, "_TINY_OPTIONS", options)
    results = results_of(defaults.start_cold("tiny"))
    assert [name for name, result in results.items() if "ms" not in result] == ["tiny, sleep and wake"]


@pytest.mark.parametrize(
    ("fault", "error"), [(None, None), pytest.param("update_weights", "by only 0", marks=pytest.mark.slow)]
)
def test_the_engine_must_follow_a_training_step(make_llm, monkeypatch, tiny_sizes, fault, error):
    llm = make_llm()
    if fault:
        monkeypatch.setattr(llm, fault, lambda weights: None)
    found = training.training_round(llm).get("error")
    assert found == error or error in found


def test_a_sleep_that_frees_nothing_is_reported(llm, monkeypatch, tiny_sizes):
    assert defaults._sleep_and_wake(llm)["freed_gib"] > 0
    monkeypatch.setattr(llm, "sleep", lambda: None)
    assert defaults._sleep_and_wake(llm) == {"error": "sleep freed no memory"}


def test_a_start_is_not_called_warm_without_a_cold_one(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    [result] = run_tasks(defaults.start_warm("tiny"))
    assert "no cold start" in result["skipped"]


@pytest.mark.slow
def test_the_steps_at_a_gpus_sizes_are_those_that_they_are_named_for(monkeypatch):
    monkeypatch.setattr(dummy_engine, "capability", lambda: H100)
    monkeypatch.setitem(SHAPES, "Llama-3.1-8B", SHAPES["tiny"] | {"max_position_embeddings": 1024})
    with dummy_engine.batching_engine("Llama-3.1-8B") as built:
        loop = dummy_engine.engine_loop(built)
        for num_decodes, prompt_len, num_steps in [(1, 0, 128), (32, 0, 128), (0, 512, 16), (32, 480, 16)]:
            _, records = dummy_engine.time_steps(loop, num_decodes, 128, prompt_len, built.core.logging_steps)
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
    monkeypatch.setattr(samplers, "seconds_per_call", call_once)
    return calls


def test_logprobs_are_timed_by_what_they_add(sampled):
    greedy, logprobs = run_tasks(itertools.islice(samplers.time_samplers("tiny", False), 2))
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
    results_of(*(samplers.time_samplers("tiny", has_processors) for has_processors in (False, True)))
    timed = {(sampler, has_processors) for _, sampler, has_processors, *_ in sampled}
    assert timed == set(scheduled) == set(itertools.product(SamplerKind, (False, True)))


@pytest.mark.slow
def test_collectives_are_timed_both_ways_on_as_many_devices_as_the_heads_allow(monkeypatch, tiny_sizes):
    if jax.local_device_count() < 2:
        pytest.skip("needs two devices")
    time_decode = engine.decode_timer
    timed = []

    def recording(built, batch):
        spec = built.runner.plan.spec
        timed.append((spec.mesh.size, spec.captures_collectives))
        return time_decode(built, batch)

    monkeypatch.setattr(engine, "decode_timer", recording)
    outside, inside = run_tasks(engine.try_collectives("tiny"))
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


@pytest.mark.parametrize(("gpu", "first_model"), [("t4", "Llama-3.2-1B"), ("a6000", "Llama-3.1-8B")])
def test_a_card_that_is_too_small_for_the_8b_model_takes_the_other(gpu, first_model):
    assert card.models_for(CARDS[gpu].memory_bytes / 2**30)[0] == first_model
