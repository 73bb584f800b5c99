"""`working_bytes` compiles a few programs. These tests compile the others, and see that it has room for them."""

import collections
import json
import types

import pytest

from jax_runner.diagnostics.inspect.absent_gpu import compile_for
from jax_runner.diagnostics.inspect.cards import COMPILING_ONLY
from jax_runner.runner.forward import run_model
from jax_runner.runner.memory.work_space import total_bytes, working_bytes
from jax_runner.runner.programs import all_programs, jitted_with_shapes
from jax_runner.runner.step.program import ProgramKey
from jax_runner.utils.isolation import isolated
from tests.support.compiling import h100_plan
from tests.support.gpus import needs_plugin
from tests.support.shapes import SHAPES

GIB = 1 << 30
# Its head is larger than all its other arrays, as a real model's is than those of a small step.
LARGE_HEAD = SHAPES["tiny"] | {"hidden_size": 1024, "head_dim": 64, "vocab_size": 65536}


def needs_of_every_program(plan, compile_all):
    """The most that a device holds: any program's temporaries, and two steps of the largest results of each kind."""
    temp_bytes = []
    result_bytes = collections.defaultdict(int)

    taps = tuple(range(len(plan.config.layers)))
    most_tapped = plan.dispatcher.most_tapped_tokens(len(taps))
    tappable = [one for one in plan.dispatcher.buckets if one.kind == "mixed" and one.num_input_tokens <= most_tapped]
    keys = all_programs(plan) + [ProgramKey(run_model, (bucket, taps)) for bucket in tappable]
    for key, compiled in zip(keys, compile_all(keys), strict=True):
        kind = "sample" if key.program.name.startswith("sample") else key.program.name
        sizes = compiled.memory_analysis()
        temp_bytes.append(sizes.temp_size_in_bytes)
        result_bytes[kind] = max(result_bytes[kind], sizes.output_size_in_bytes - sizes.alias_size_in_bytes)
    return total_bytes(plan.processor_tables) + max(temp_bytes) + 2 * sum(result_bytes.values())


def both_counts_for_an_h100(raw_config, options):
    plan = h100_plan(raw_config, **options)

    def compile_all(keys):
        return [compile_for("h100", *jitted_with_shapes(plan, key)) for key in keys]

    yield needs_of_every_program(plan, compile_all), working_bytes(plan, compile_all)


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
    """Compiles nothing. `temp_bytes_of` takes a program's name."""

    def compiled(key):
        temp_bytes = temp_bytes_of(str(key))
        sizes = types.SimpleNamespace(temp_size_in_bytes=temp_bytes, output_size_in_bytes=0, alias_size_in_bytes=0)
        return types.SimpleNamespace(memory_analysis=lambda: sizes)

    return working_bytes(plan, lambda keys: map(compiled, keys))


@pytest.mark.parametrize("large", ["sample_tokens(1,", "run_model(decode:1)", "prompt_logprobs(1)"])
def test_a_program_of_one_row_may_need_the_most(make_llm, large):
    plan = make_llm(token_buckets=[1, 32]).engine.runner.plan
    assert GIB < count_with(plan, lambda name: GIB if name.startswith(large) else 0) < 1.1 * GIB


def test_two_steps_of_every_layers_states_have_room(make_llm):
    plan = make_llm(
        hf_overrides={"num_hidden_layers": 16}, load_format="dummy", token_buckets=[64, 256]
    ).engine.runner.plan
    assert plan.dispatcher.most_tapped_tokens(16) == 64
    assert count_with(plan, lambda *program: 0) > 2 * 16 * 64 * plan.config.hidden_size * 4


def test_steps_that_return_many_layers_states_stay_within_that_room(make_llm):
    llm = make_llm(hf_overrides={"num_hidden_layers": 8}, load_format="dummy", token_buckets=[16, 32])
    [states] = llm.hidden_states([list(range(32))], layers=range(8))
    assert states.shape[:2] == (8, 32)
    assert llm.stats().num_steps == 2
