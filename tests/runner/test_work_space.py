"""`working_bytes` compiles a few programs. These tests compile the others, and see that it has room for them."""

import collections
import functools
import itertools
import json
import types

import pytest

from jax_runner.diagnostics.absent_gpu import compile_for
from jax_runner.diagnostics.cards import COMPILING_ONLY
from jax_runner.diagnostics.shapes import SHAPES
from jax_runner.engine.records import SamplerKind
from jax_runner.isolation import isolated
from jax_runner.runner.memory.work_space import mask_shape, total_bytes, working_bytes
from jax_runner.runner.step.forward import run_model
from jax_runner.runner.step.program import jitted
from jax_runner.runner.step.sampler import prompt_logprobs, sample_tokens, sample_with_processors, token_logprobs
from tests.compiling import h100_plan, needs_plugin

GIB = 1 << 30
# Its head is larger than all its other arrays, as a real model's is than those of a small step.
LARGE_HEAD = SHAPES["tiny"] | {"hidden_size": 1024, "head_dim": 64, "vocab_size": 65536}


def needs_of_every_program(plan, compile_program):
    """The most that a device holds: any program's temporaries, and two steps of the largest results of each kind."""
    temp_bytes = []
    result_bytes = collections.defaultdict(int)

    def measure(kind, function, static, *arguments):
        compiled = compile_program(jitted(function, plan.spec, *static), *arguments)
        sizes = compiled.memory_analysis()
        temp_bytes.append(sizes.temp_size_in_bytes)
        result_bytes[kind] = max(result_bytes[kind], sizes.output_size_in_bytes - sizes.alias_size_in_bytes)
        return compiled.out_info

    taps = tuple(range(len(plan.config.layers)))
    for bucket in plan.dispatcher.buckets:
        weights, *arguments = plan.model_arguments(bucket)
        _, state, _, last, states = measure("model", run_model, (bucket,), weights, *arguments)
        if bucket.kind == "mixed":
            measure("prompts", prompt_logprobs, (bucket,), weights, states)
            if bucket.num_input_tokens <= plan.dispatcher.most_tapped_tokens(len(taps)):
                measure("model", run_model, (bucket, taps), weights, *arguments)
        for call in plan.proposer.dummy_calls(bucket) if plan.proposer else ():
            measure(call.program.name, call.program, call.static, *plan.proposer_arguments(call))
    for rows, sampler in itertools.product(plan.dispatcher.sampler_rows, SamplerKind):
        adjusting = plan.processor_tables, mask_shape(plan, rows)
        measure("sample", sample_with_processors, (rows, sampler), weights, state, last, *adjusting)
        _, tokens, logits = measure("sample", sample_tokens, (rows, sampler), weights, state, last)
        measure("score", token_logprobs, (rows,), logits, tokens)
    return total_bytes(plan.processor_tables) + max(temp_bytes) + 2 * sum(result_bytes.values())


def both_counts_for_an_h100(raw_config, options):
    plan = h100_plan(raw_config, **options)
    compile_program = functools.partial(compile_for, "h100")
    yield needs_of_every_program(plan, compile_program), working_bytes(plan, compile_program)


@needs_plugin
@pytest.mark.oldest
@pytest.mark.slow
@pytest.mark.parametrize("case", ["one token", "a draft model"])
def test_every_program_fits_on_an_h100(tmp_path, case):
    options = {"max_num_seqs": 2, "token_buckets": [1, 16]}
    if case == "a draft model":
        (tmp_path / "config.json").write_text(json.dumps(LARGE_HEAD))
        drafts = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
        options = {"max_num_seqs": 2, "token_buckets": [4, 16], "speculative_config": drafts}
    function = f"{__name__}:both_counts_for_an_h100"
    [(needed, counted)] = isolated(function, LARGE_HEAD, options, variables=COMPILING_ONLY)
    assert needed <= counted


def count_with(plan, temp_bytes_of):
    """Compiles nothing. `temp_bytes_of` takes a program's name and the shapes of its results."""

    def compile_program(program, *arguments):
        results = program.eval_shape(*arguments)
        temp_bytes = temp_bytes_of(program.__name__, results)
        sizes = types.SimpleNamespace(temp_size_in_bytes=temp_bytes, output_size_in_bytes=0, alias_size_in_bytes=0)
        return types.SimpleNamespace(out_info=results, memory_analysis=lambda: sizes)

    return working_bytes(plan, compile_program)


@pytest.mark.parametrize(
    "is_large",
    [
        pytest.param(lambda name, results: name == "sample_tokens" and len(results[1]) == 1, id="sampler"),
        pytest.param(lambda name, results: name == "run_model" and results[-1] is None, id="model"),
        pytest.param(lambda name, results: name == "prompt_logprobs" and len(results.ranks) == 1, id="prompts"),
    ],
)
def test_a_program_of_one_row_may_need_the_most(make_llm, is_large):
    plan = make_llm(token_buckets=[1, 32])._runner.plan
    assert GIB < count_with(plan, lambda *program: GIB if is_large(*program) else 0) < 1.1 * GIB


def test_two_steps_of_every_layers_states_have_room(make_llm):
    plan = make_llm(hf_overrides={"num_hidden_layers": 16}, load_format="dummy", token_buckets=[64, 256])._runner.plan
    assert plan.dispatcher.most_tapped_tokens(16) == 64
    assert count_with(plan, lambda *program: 0) > 2 * 16 * 64 * plan.config.hidden_size * 4


def test_steps_that_return_many_layers_states_stay_within_that_room(make_llm):
    llm = make_llm(hf_overrides={"num_hidden_layers": 8}, load_format="dummy", token_buckets=[16, 32])
    [states] = llm.hidden_states([list(range(32))], layers=range(8))
    assert states.shape[:2] == (8, 32)
    assert llm.stats().num_steps == 2
