"""What the parts of `jax-runner check` measure."""

import itertools
import mmap
import os
import time
from importlib import metadata

import jax
import numpy as np
import pytest

from jax_runner.diagnostics import check_engine, check_samplers, dummy_engine
from jax_runner.diagnostics.cards import CARDS
from jax_runner.diagnostics.check_batches import even_batches, padded_metadata, uneven_batches
from jax_runner.diagnostics.graph_log import graph_figures, native_log
from jax_runner.diagnostics.shapes import SHAPES
from jax_runner.engine.records import SamplerKind
from jax_runner.runner.device.allocator import GpuMemory
from jax_runner.runner.model_runner import ModelRunner
from tests.compiling import needs_plugin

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


@pytest.mark.parametrize(("seconds", "outcome"), [(600, "error"), (0.5, "skipped")])
def test_a_gpu_runs_the_8b_model_first_and_the_other_if_there_is_time(monkeypatch, seconds, outcome):
    def too_large(model):
        time.sleep(0.3)
        raise MemoryError(model)

    monkeypatch.setattr(dummy_engine, "capability", lambda: H100)
    monkeypatch.setattr(check_engine, "batching_engine", too_large)
    first, second = check_engine.time_models({}, seconds)
    assert first == {"name": "Llama-3.1-8B", "error": "MemoryError: Llama-3.1-8B"}
    assert second["name"] == "Llama-3.2-1B" and outcome in second


@pytest.mark.slow
def test_the_steps_at_a_gpus_sizes_are_those_that_they_are_named_for(monkeypatch):
    monkeypatch.setattr(dummy_engine, "capability", lambda: H100)
    monkeypatch.setitem(SHAPES, "Llama-3.1-8B", SHAPES["tiny"] | {"max_position_embeddings": 1024})
    with dummy_engine.batching_engine("Llama-3.1-8B") as engine:
        for num_decodes, prompt_len, num_steps in [(1, 0, 128), (32, 0, 128), (0, 512, 16), (32, 480, 16)]:
            with (
                dummy_engine.steady_steps(engine, num_decodes, prompt_len) as step,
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
    greedy, logprobs = itertools.islice(check_samplers.time_samplers({}), 2)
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
    assert not any("error" in result for result in check_samplers.time_samplers({}))
    timed = {(sampler, has_processors) for _, sampler, has_processors, *_ in sampled}
    assert timed == set(scheduled) == set(itertools.product(SamplerKind, (False, True)))


@pytest.mark.slow
def test_collectives_are_timed_both_ways_on_as_many_devices_as_the_heads_allow(monkeypatch, tiny_sizes):
    if jax.local_device_count() < 2:
        pytest.skip("needs two devices")
    time_decode = check_engine.decode_seconds
    timed = []

    def recording(engine, batch):
        spec = engine.runner.plan.spec
        timed.append((spec.mesh.size, spec.captures_collectives))
        return time_decode(engine, batch)

    monkeypatch.setattr(check_engine, "decode_seconds", recording)
    outside, inside = check_engine.try_collectives({})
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
def test_a_card_that_is_too_small_for_the_8b_model_takes_the_other(monkeypatch, card, first_model):
    size = CARDS[card].memory_bytes
    monkeypatch.setattr(dummy_engine, "capability", lambda: H100)
    monkeypatch.setattr(dummy_engine, "gpu_memory", lambda device: GpuMemory(size, size, size))
    assert dummy_engine.sizes().models[0] == first_model
