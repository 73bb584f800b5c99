"""The experts that each token was sent to, against transformers' own routers."""

import copy
import dataclasses
import json
import pickle

import numpy as np
import pytest

from jax_runner import SamplingParams
from jax_runner.cli import main
from jax_runner.runner.distributed.placement import Placement
from tests import reference
from tests.cli.test_cli import SMALL
from tests.engine.fake_device import FakeEngine
from tests.runner.test_drafts import NGRAM
from tests.support.helpers import as_prompt, generate, greedy, mostly_slow
from tests.support.tiny_experts import BUSY_EXPERT, IDLE_EXPERT

EXPECTED = {line["model"]: line["experts"] for line in reference.load("routed-experts")}
ROUTED = greedy(routed_experts=True)


def case_of(model):
    return reference.load(model)[-2]


def assert_routed(model, routed_experts):
    """transformers doesn't order a token's experts in every family."""
    assert routed_experts.dtype == np.uint8
    assert np.sort(routed_experts).tolist() == EXPECTED[model]


@pytest.mark.parametrize("model", mostly_slow(EXPECTED, ["gpt-oss", "glm4-moe"]))
def test_the_choices_are_transformers(make_llm, model):
    llm, prompt = make_llm(model), as_prompt(case_of(model))
    generate(llm, prompt)
    plain, routed = llm.generate([prompt, prompt], [greedy(), ROUTED], use_tqdm=False)
    assert plain.outputs[0].routed_experts is None
    assert routed.num_cached_tokens == 0
    assert_routed(model, routed.outputs[0].routed_experts)
    if model != "qwen3.5-moe":  # its router has no bias
        choices = routed.outputs[0].routed_experts[:, 1 if model == "glm4-moe" else 0 :]
        assert (choices == BUSY_EXPERT).any(axis=-1).all()
        assert IDLE_EXPERT not in choices


def test_an_engine_may_report_them_for_every_request(make_llm):
    [output] = generate(make_llm("gpt-oss", enable_return_routed_experts=True), as_prompt(case_of("gpt-oss")))
    assert_routed("gpt-oss", output.routed_experts)
    with pytest.raises(ValueError, match="enable_return_routed_experts=True needs a model with experts"):
        make_llm("llama", enable_return_routed_experts=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("glm4-moe", {"num_gpu_blocks_override": 10}),
        ("glm4-moe", {"num_gpu_blocks_override": 10, "enable_prefix_caching": False, "async_scheduling": False}),
        ("gpt-oss", {"speculative_config": NGRAM}),
        ("gpt-oss", {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=["preempted", "preempted without a cache", "drafts", "mesh"],
)
def test_other_schedules(make_llm, model, options):
    llm, cases = make_llm(model, **options), reference.load(model)
    outputs = generate(llm, [as_prompt(cases[1]), *[as_prompt(case_of(model))] * 3], [greedy(), *[ROUTED] * 3])
    for output in outputs[1:]:
        assert_routed(model, output.routed_experts)
    assert (llm.stats().num_preemptions > 0) == ("num_gpu_blocks_override" in options)
    assert (llm.stats().num_draft_tokens > 0) == ("speculative_config" in options)


def test_deltas_join_to_the_whole(make_llm):
    llm = make_llm("gpt-oss")
    deltas = [delta.outputs[0] for delta in llm.stream(as_prompt(case_of("gpt-oss")), ROUTED)]
    assert [len(delta.routed_experts) for delta in deltas] == [70] + [1] * 19
    assert_routed("gpt-oss", np.concatenate([delta.routed_experts for delta in deltas]))


def test_steps_share_their_choices_and_keep_them():
    fake = FakeEngine(pages=64, drafts=2)
    fake.add("only", [1, 2, 3], 100, routed_experts=True)
    outputs = []
    while fake.engine.has_unfinished_requests():
        outputs += [result.outputs[0] for result in fake.engine.step()]
    for output in outputs:
        assert output.routed_experts.tolist() == fake.first_routing([1, 2, 3], output)
    assert len({id(output.routed_experts.base) for output in outputs}) < 12
    assert [output.routed_experts.flags.writeable for output in outputs[-2:]] == [False, True]


def test_outputs_compare_by_their_choices():
    fake = FakeEngine()
    fake.add("only", [1, 2, 3], 4, routed_experts=True)
    fake.drain()
    result = fake.finished["only"]
    [output] = result.outputs
    assert result == copy.deepcopy(result) == pickle.loads(pickle.dumps(result))
    assert output != dataclasses.replace(output, routed_experts=None)
    assert output != dataclasses.replace(output, routed_experts=output.routed_experts + 1)
    assert output != dataclasses.replace(output, text="other")


def test_only_steps_that_ask_download_them_and_nothing_compiles(make_llm, monkeypatch, compilations):
    llm, prompt = make_llm("gpt-oss"), as_prompt(case_of("gpt-oss"))
    downloads = []
    monkeypatch.setattr(Placement, "download", lambda _, array: downloads.append(array.ndim) or array)
    generate(llm, prompt)
    assert set(downloads) == {1}
    compilations.clear()
    generate(llm, prompt, ROUTED)
    assert set(downloads) == {1, 3}
    assert compilations == []


def test_it_is_refused_without_experts(llm):
    with pytest.raises(ValueError, match="routed_experts=True needs a model with experts"):
        generate(llm, "text", ROUTED)
    with pytest.raises(TypeError, match="routed_experts"):
        SamplingParams(routed_experts="yes")


@pytest.mark.slow
def test_a_job_writes_them_as_lists(checkpoints, tmp_path):
    settings = {"temperature": 0, "max_tokens": 20, "ignore_eos": True, "routed_experts": True}
    source, results = tmp_path / "prompts.jsonl", tmp_path / "results.jsonl"
    source.write_text(json.dumps(as_prompt(case_of("gpt-oss")) | settings) + "\n")
    assert (
        main(
            [
                "generate",
                "--model",
                str(checkpoints["gpt-oss"]),
                *SMALL,
                "--input",
                str(source),
                "--output",
                str(results),
            ]
        )
        == 0
    )
    [output] = json.loads(results.read_text())["outputs"]
    assert np.sort(output["routed_experts"]).tolist() == EXPECTED["gpt-oss"]
