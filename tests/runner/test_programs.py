"""The list of an engine's programs, and how its steps choose among those that are ready."""

import dataclasses
import threading
import types

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jax_runner import SamplingParams
from jax_runner.compilation import threads
from jax_runner.compilation.threads import compiler_threads
from jax_runner.config.engine import EngineConfig
from jax_runner.diagnostics.bench.measure import measure
from jax_runner.diagnostics.bench.workloads import WORKLOADS
from jax_runner.diagnostics.inspect import inspection
from jax_runner.engine import client
from jax_runner.engine.records import SamplerKind, ScheduledBatch
from jax_runner.engine.request import requests_of
from jax_runner.entrypoints import assembly, sources
from jax_runner.models import Model
from jax_runner.models.loading.weights import abstract_model
from jax_runner.models.registry import resolve_model
from jax_runner.runner import compiled_programs
from jax_runner.runner.compiled_programs import CompiledPrograms
from jax_runner.runner.memory.work_space import working_bytes
from jax_runner.runner.model_runner import ModelRunner
from jax_runner.runner.plan import unsized_plan
from jax_runner.runner.programs import (
    all_programs,
    covering_programs,
    first_programs,
    jitted_with_shapes,
    output_programs,
)
from jax_runner.runner.step.buckets import Bucket
from jax_runner.runner.step.program import shapes_of
from tests import reference
from tests.server.serving import PATIENCE_SECONDS, live_server, until
from tests.support.helpers import as_prompt, generate, greedy, mostly_slow
from tests.support.shapes import SHAPES

CASES = reference.load("llama")
DRAFTS = {"num_speculative_tokens": 2}


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("model", ["Llama-3.1-8B", "Qwen3.5-35B-A3B", "Whisper-large-v3"])
def test_a_default_engine_has_at_most_45_programs(model, platform):
    family, config = resolve_model(SHAPES[model], "auto", platform == "gpu")
    plan = unsized_plan(abstract_model(config, family), EngineConfig(), lambda layer: layer, platform)
    limits = dataclasses.replace(plan.limits, num_snapshots=int(plan.limits.is_recurrent))
    plan = dataclasses.replace(plan, limits=limits)
    names = list(map(str, all_programs(plan)))
    assert len(set(names)) == len(names) <= 45
    assert all_programs(plan)[: len(covering_programs(plan))] == covering_programs(plan)
    assert len(covering_programs(plan)) <= 9


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("tiny", {"enable_lora": True, "token_buckets": [1, 16]}),
        ("tiny", {"speculative_config": {"method": "ngram", **DRAFTS}}),
        ("MiniLM-L6", {}),
        ("Whisper-large-v3", {}),
    ],
)
def test_sizing_and_inspect_take_their_programs_from_the_list(model, options):
    family, config = resolve_model(SHAPES[model], "auto", on_gpu=True)
    model_shapes = abstract_model(config, family)
    plan = unsized_plan(model_shapes, EngineConfig(**options), lambda layer: layer, "gpu", family=family)
    listed = all_programs(plan)
    sized = []

    def compile_all(keys):
        sized.extend(keys)
        sizes = types.SimpleNamespace(temp_size_in_bytes=0, output_size_in_bytes=0, alias_size_in_bytes=0)
        return [types.SimpleNamespace(memory_analysis=lambda: sizes)] * len(keys)

    working_bytes(plan, compile_all)
    inspected = inspection._choose_bucket_programs(plan, None) + output_programs(plan)
    assert sized and set(sized + first_programs(plan) + inspected) <= set(listed)
    # `inspect` leaves out only the small programs of admission, and reports on a proposer along with its bucket.
    left_out = {key.program.name for key in set(listed) - set(inspected)}
    assert left_out <= {"admit_requests", "admit_token_counts", "admit_rules", "load_adapter", "keep_rows", "propose"}


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("method", [None, "ngram", "draft_model"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_model_len": 100},
        {"max_model_len": 100, "max_num_seqs": 5, "token_buckets": [3, 16]},
        {"max_model_len": 100, "max_num_seqs": 64, "token_buckets": [96]},  # more slots than a step has room for
    ],
)
def test_any_batch_chooses_among_listed_programs(options, method, platform):
    family, config = resolve_model(SHAPES["tiny"], "auto", platform == "gpu")
    shapes = abstract_model(config, family)
    draft_shapes = shapes if method == "draft_model" else None
    if method is not None:
        options = options | {
            "speculative_config": DRAFTS | ({"model": "draft"} if draft_shapes else {"method": method})
        }
    plan = unsized_plan(shapes, EngineConfig(**options), lambda layer: layer, platform, draft_shapes=draft_shapes)
    limits = plan.limits
    chosen = set()

    def choose(candidates, programs_of, waits):
        chosen.update(key for candidate in candidates for key in programs_of(candidate))

    runner = ModelRunner(plan, types.SimpleNamespace(lora_tables=None), None, types.SimpleNamespace(choose=choose))
    for rows in range(1, min(limits.max_num_seqs, limits.max_num_batched_tokens // limits.decode_query_len) + 1):
        for num_decode_rows in (rows, rows - 1):
            batch = ScheduledBatch(
                slots=range(rows),
                query_lens=[limits.decode_query_len] * rows,
                num_decode_rows=num_decode_rows,
                num_sampled_rows=rows,
                max_history_tokens=num_decode_rows * limits.max_model_len,
                sampler=SamplerKind.GREEDY,
                wants_logprobs=True,
                wants_prompt_logprobs=True,
            )
            bucket = plan.dispatcher.dispatch_together([batch]).bucket
            runner._choose_bucket(bucket, [batch], waits=False)
            runner._choose_sampler([batch], has_masks=False, waits=False)
            if plan.proposer is not None:
                chosen.update(call.key for calls in plan.proposer.calls([batch], bucket) for call in calls)
    assert {key.program.name for key in chosen} >= {"run_model", "prompt_logprobs", "sample_with_processors"}
    assert chosen <= set(all_programs(plan))


def test_a_step_gets_only_listed_programs_with_the_shapes_that_inspect_reports_on(llm):
    runner = llm.engine.runner
    for key in first_programs(runner.plan):
        _, *shapes = jitted_with_shapes(runner.plan, key)
        compiled_for, _ = runner.programs.get(key).args_info
        assert shapes_of(compiled_for) == shapes_of(tuple(shapes))
    with pytest.raises(RuntimeError, match=r"run_model\(mixed:7\) is not one of this engine's programs"):
        runner.dummy_run(Bucket(7, 1, None))


@pytest.fixture
def engine_of(make_llm, checkpoints, encoders):
    kinds = {
        "plain": ("llama", {}),
        "adapters": ("llama", {"enable_lora": True}),
        "recurrent": ("granite-hybrid", {}),
        "n-grams": ("llama", {"speculative_config": {"method": "ngram", **DRAFTS}}),
        "a draft model": ("llama", {"speculative_config": {"model": checkpoints["llama"], **DRAFTS}}),
        "replicas": ("llama", {"data_parallel_size": 2}),
        "default sizes": ("llama", {"token_buckets": None, "max_num_batched_tokens": 128}),
        "whisper": (encoders["whisper"], {}),
        "pooling": (encoders[next(iter(encoders))], {}),
    }
    return lambda kind, **options: make_llm(kinds[kind][0], **options | kinds[kind][1])


KINDS = ["plain", "adapters", "recurrent", "n-grams", "a draft model", "whisper", "pooling"]


@pytest.mark.parametrize("kind", mostly_slow(KINDS, quick=["adapters", "n-grams", "pooling"]))
def test_warmup_runs_exactly_the_listed_programs(engine_of, monkeypatch, kind):
    launched = set()
    real = ModelRunner._program
    monkeypatch.setattr(
        ModelRunner, "_program", lambda self, one, *static: launched.add((one, static)) or real(self, one, *static)
    )
    llm = engine_of(kind)
    llm.warmup(use_tqdm=False)
    assert launched == set(all_programs(llm.engine.runner.plan)) == set(llm.engine.runner.programs.ready)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_programs_compile_while_the_weights_load(make_llm, monkeypatch, platform):
    """The weights don't load until the programs are ready."""
    real_start, real_load = assembly._compile_ahead, sources.load_weights
    awaited = []

    def start(programs, plan):
        keys = first_programs(plan) if platform == "cpu" else all_programs(plan)
        awaited.append(lambda: set(keys) == set(programs.ready))
        monkeypatch.setattr(assembly, "all_programs", lambda _: keys)
        real_start(programs, dataclasses.replace(plan, spec=dataclasses.replace(plan.spec, platform=platform)))

    monkeypatch.setattr(assembly, "_LEAST_BYTES_TO_OVERLAP", 0)
    monkeypatch.setattr(assembly, "first_programs", first_programs if platform == "cpu" else None)
    monkeypatch.setattr(assembly, "_compile_ahead", start)
    monkeypatch.setattr(sources, "load_weights", lambda *arguments: until(awaited[0]) and real_load(*arguments))
    assert generate(make_llm(), as_prompt(CASES[0]))[0].token_ids == CASES[0]["tokens"]


class Wider(Model):
    """Its final states are wider than its config says, and in another type."""

    def __init__(self, config, checks_values):
        self.config = config
        self.checks_values = checks_values
        self.table = nnx.Param(jnp.eye(config.vocab_size, dtype="float16"))

    def forward(self, token_ids, context):
        if self.checks_values:  # no tracer gets past this
            assert int(token_ids.max()) < self.config.vocab_size
        return self.table[(token_ids + 1) % self.config.vocab_size]

    def logits(self, hidden):
        return hidden.astype("float32")


@pytest.mark.parametrize("eager", [False, True])
def test_a_users_model_decides_the_shape_of_its_states_and_is_never_traced_if_eager(llm, make_llm, device, eager):
    if eager and device.platform == "gpu":
        pytest.skip("sizing a GPU's memory traces the model")
    own = make_llm(Wider(llm.model.config, checks_values=eager), enforce_eager=eager)
    own.warmup(use_tqdm=False)
    assert generate(own, {"prompt_token_ids": [3, 4]}, greedy(max_tokens=3))[0].token_ids == [5, 6, 7]


@pytest.fixture
def hold_back(monkeypatch, request):
    """Keeps all but an engine's covering programs from becoming ready, until the event that it returns is set."""
    release = threading.Event()
    shared = compiled_programs._shared_compilation

    def hold_back(llm):
        request.addfinalizer(llm.close)
        covering = covering_programs(llm.engine.runner.plan)

        def held(key, *others):
            real = shared(key, *others)
            if key in covering:
                return real
            return compiled_programs.Compilation(
                lambda: lambda: release.wait(PATIENCE_SECONDS) and compiler_threads.wait(real)
            )

        monkeypatch.setattr(compiled_programs, "_shared_compilation", held)
        llm.engine.runner.programs = CompiledPrograms(llm.engine.runner.plan, llm.engine.runner.placement)
        return release

    yield hold_back
    release.set()
    compiler_threads.stop()


@pytest.mark.parametrize(
    "kind", mostly_slow([*KINDS[:5], "replicas", "default sizes"], quick=["default sizes", "a draft model"])
)
def test_the_covering_programs_take_any_batch_and_give_the_same_tokens(engine_of, hold_back, kind):
    if kind == "replicas" and jax.device_count() < 2:
        pytest.skip("needs 2 devices")
    llm = engine_of(kind, token_buckets=[16, 32])
    hold_back(llm)
    llm.engine.runner.prepare_to_serve(progress=False)
    cases = reference.load("granite-hybrid" if kind == "recurrent" else "llama")
    for chosen in cases[:1], cases:
        groups = llm.engine.input_processor.process(list(map(as_prompt, chosen)), greedy(logprobs=1, prompt_logprobs=1))
        for request in requests_of(groups):
            request.is_served = True
        results = client.generate(llm.engine.core, groups, None)
        assert [result.outputs[0].token_ids for result in results] == [case["tokens"] for case in chosen]
    assert set(llm.engine.runner.programs.ready) == set(covering_programs(llm.engine.runner.plan))


def test_a_program_that_cannot_be_compiled_behind_a_server_is_logged_once(make_llm, monkeypatch, caplog):
    shared = compiled_programs._shared_compilation

    def failing_to_decode(key, *others):
        return compiled_programs.Compilation(lambda: 1 / 0) if "decode" in str(key) else shared(key, *others)

    monkeypatch.setattr(compiled_programs, "_shared_compilation", failing_to_decode)
    with make_llm() as llm:
        llm.engine.runner.prepare_to_serve(progress=False)
        for _ in range(5):
            groups = llm.engine.input_processor.process(as_prompt(CASES[0]), greedy())
            groups[0].requests[0].is_served = True
            assert client.generate(llm.engine.core, groups, None)[0].outputs[0].token_ids == CASES[0]["tokens"]
            compiler_threads.stop()
    assert caplog.text.count("run_model(decode:32) can't be compiled") == 1
    assert "ZeroDivisionError" in caplog.text


def test_sleep_ends_the_compiling_in_the_background(make_llm, hold_back, monkeypatch, device):
    if device.platform == "gpu":
        pytest.skip("there it waits for the programs that this test holds back")
    monkeypatch.setattr(threads, "num_cores", lambda: 1)
    llm = make_llm()
    release = hold_back(llm)
    llm.engine.runner.prepare_to_serve(progress=False)
    llm.sleep()
    release.set()
    until(lambda: not compiler_threads._threads)
    assert len(llm.engine.runner.programs.ready) <= len(covering_programs(llm.engine.runner.plan)) + 1


def test_the_default_sizes_pad_the_mixed_workload_by_under_three_percent(make_llm, device):
    if device.platform != "cpu":
        pytest.skip("is about the CPU's sizes")
    defaults = dict.fromkeys(["token_buckets", "max_num_seqs", "num_gpu_blocks_override"])
    overrides = {"num_hidden_layers": 1, "max_position_embeddings": 1024}
    with make_llm(load_format="dummy", hf_overrides=overrides, **defaults) as llm:
        figures = measure(llm.engine, WORKLOADS["mixed"].jobs(256, seed=0), {"temperature": 0})
    assert 0 < figures["padding_share"] < 0.03


def test_a_server_answers_meanwhile_and_an_offline_call_waits_for_its_own_bucket(make_llm, hold_back):
    prompt = CASES[1]["prompt"]
    [expected] = generate(make_llm(), {"prompt_token_ids": prompt}, SamplingParams(seed=1, max_tokens=4))
    llm = make_llm(token_buckets=[16, 32])
    release = hold_back(llm)
    with live_server(llm, warmup=True) as (_, endpoint), llm.log_steps() as steps:

        def sizes_of_a_request():
            steps.clear()
            _, answer = endpoint.call(
                "/v1/completions", {"prompt": prompt, "model": "tiny", "seed": 1, "max_tokens": 4}
            )
            assert answer["choices"][0]["text"] == expected.text
            return {(step.kind, step.num_input_tokens) for step in steps}

        assert {size for _, size in sizes_of_a_request()} == {32}
        steps.clear()
        threading.Timer(0.5, release.set).start()
        generate(llm, {"prompt_token_ids": prompt}, greedy(max_tokens=2))
        assert release.is_set()
        assert {step.num_input_tokens for step in steps} == {16}

        until(lambda: set(llm.engine.runner.programs.ready) == set(all_programs(llm.engine.runner.plan)))
        assert sizes_of_a_request() == {("mixed", 16), ("decode", 16)}
