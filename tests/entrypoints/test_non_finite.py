"""Logits that aren't finite end their own requests with an error, and never become text."""

import jax
import numpy as np
import pytest

from jax_runner import SamplingParams
from jax_runner.engine.records import NON_FINITE
from jax_runner.sampling.sample import SamplingSettings, sample
from jax_runner.sampling.sample import greedy as likeliest
from tests import reference
from tests.runner.test_drafts import NGRAM
from tests.support import tiny
from tests.support.helpers import as_prompt, assert_idle, assert_matches, generate, greedy

CASES = reference.load("llama")
EMBEDDING = "model.embed_tokens.weight"


def spoil(llm, name, row, value=np.nan, model="llama"):
    tensor = tiny.tensors(tiny.CONFIGS[model])[name].copy()
    tensor[row, 0] = value
    llm.update_weights({name: tensor})


def unused_token(cases):
    used = {token for case in cases for token in case["prompt"] + case["tokens"]}
    return min(set(range(tiny.CONFIGS["llama"]["vocab_size"])) - used)


def assert_failed(output, token_ids=()):
    assert (output.finish_reason, output.token_ids) == ("error", list(token_ids))
    assert "logits are not finite" in output.stop_reason


@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["greedy", "random", "filtered"])
def test_every_sampler_marks_exactly_the_bad_rows(kind):
    logits = np.random.default_rng(0).normal(size=(8, 1000)).astype(np.float32)
    logits[:, 77] = 50
    logits[1, 999] = np.nan
    logits[2, 0] = np.inf
    logits[3] = -np.inf
    logits[4] = np.nan
    logits[5, 500] = -np.nan
    logits[6, 100:] = -np.inf  # a model may ban tokens itself
    ones = np.ones(8, np.float32)
    settings = SamplingSettings(ones, 0 * ones, np.full(8, 5, np.int32), ones / 2, np.ones((8, 2), np.uint32))
    if kind == "greedy":
        tokens = jax.jit(likeliest)(logits)
    else:
        tokens, _ = jax.jit(sample, static_argnums=3)(logits, settings, np.arange(8), kind == "filtered")
    assert tokens.tolist() == [77, *[NON_FINITE] * 5, 77, 77]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "logprobs": 2},
        {"n": 2, "top_p": 0.5},
        {"temperature": 0, "prompt_logprobs": 1},
        {"temperature": 0, "allowed_token_ids": [64], "repetition_penalty": 2},
        {"temperature": 0, "structured_outputs": {"choice": ["yes", "no"]}},
    ],
)
def test_one_bad_weight_of_the_head_gives_errors_even_where_its_token_is_banned(llm, settings):
    spoil(llm, "lm_head.weight", 3)
    streamed = [output for delta in llm.stream("abc", SamplingParams(**settings)) for output in delta.outputs]
    [result] = llm.generate("abc", SamplingParams(**settings), use_tqdm=False)
    assert len(streamed) == len(result.outputs) == settings.get("n", 1)
    for output in streamed + result.outputs:
        assert_failed(output)
        assert output.text == ""
    assert result.prompt_logprobs in (None, [None])
    assert_idle(llm)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama", {}),
        ("llama", {"speculative_config": NGRAM}),
        ("llama", {"async_scheduling": False}),
        pytest.param("llama", {"data_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("llama", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("mistral", {}, marks=pytest.mark.slow),
        pytest.param("granite-hybrid", {}, marks=pytest.mark.slow),
    ],
)
def test_only_the_requests_that_meet_a_bad_token_fail(make_llm, model, options):
    llm = make_llm(model, **options)
    cases = reference.load(model)
    bad = unused_token(cases)
    spoil(llm, EMBEDDING, bad, model=model)
    # Each comes first, and leaves a spoilt page where the next finds it.
    prompts = [prompt for case in cases for prompt in ([*case["prompt"][:20], bad], case["prompt"])]
    outputs = generate(llm, prompts)
    for output in outputs[::2]:
        assert_failed(output)
    assert [output.token_ids for output in outputs[1::2]] == [case["tokens"] for case in cases]
    assert_matches(llm, cases)


@pytest.mark.parametrize("options", [{}, {"speculative_config": NGRAM}])
def test_a_request_keeps_the_tokens_that_came_before(make_llm, options):
    llm = make_llm(**options)
    case = CASES[2]
    end = next(at for at in range(3, 20) if case["tokens"][at] not in case["prompt"] + case["tokens"][:at])
    spoil(llm, EMBEDDING, case["tokens"][end], np.inf)
    [output] = generate(llm, [as_prompt(case)], greedy(logprobs=0))
    assert_failed(output, case["tokens"][: end + 1])
    assert output.cumulative_logprob == pytest.approx(sum(case["logprobs"][: end + 1]), abs=1e-2)


def test_an_error_outlasts_a_rebuild(llm):
    spoil(llm, "lm_head.weight", 3)
    llm.llm_engine.add_request("spoilt", "abc", greedy())
    generate(llm, "d")
    spoil(llm, "lm_head.weight", 3, 0)
    [result] = llm.llm_engine.step()
    assert_failed(result.outputs[0])


def test_reading_a_prompt_raises(llm):
    bad = unused_token(CASES)
    spoil(llm, EMBEDDING, bad)
    with pytest.raises(RuntimeError, match=r"prompt 1 .* logits are not finite"):
        llm.logprobs([[1, 2], [1, bad, 2]])
    with pytest.raises(RuntimeError, match=r"prompt 0 .* hidden states are not finite"):
        llm.hidden_states([[1, bad, 2]])
    spoil(llm, "lm_head.weight", 3, np.inf)
    assert np.isfinite(llm.hidden_states([[1, 2]])[0]).all()  # they come before the head
    with pytest.raises(RuntimeError, match="logits are not finite"):
        llm.logprobs([CASES[4]["prompt"]])
    assert_idle(llm)


@pytest.mark.slow
def test_a_checkpoint_that_overflows_float16(make_llm):
    name = "model.layers.0.mlp.down_proj.weight"
    huge = np.sign(tiny.tensors(tiny.CONFIGS["llama"])[name]) * 6e4
    outputs = {}
    for dtype in ("float16", "float32"):
        llm = make_llm(dtype=dtype)
        llm.update_weights({name: huge})
        [outputs[dtype]] = generate(llm, [as_prompt(CASES[3])])
    assert_failed(outputs["float16"])
    assert outputs["float32"].finish_reason == "length"


@pytest.mark.slow
def test_a_draft_model_that_is_not_finite_only_loses_its_drafts(make_llm):
    draft = make_llm()
    spoil(draft, "lm_head.weight", 3)
    assert_matches(make_llm(speculative_config={"model": draft.model, "num_speculative_tokens": 3}), CASES)
