"""Sampling against a sorting NumPy reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jax_runner import SamplingParams
from jax_runner.sampling.filters import apply_min_p, apply_top_k, apply_top_k_and_top_p, apply_top_p
from jax_runner.sampling.logprobs import gpu_rows_at_once, logprobs_from_hidden, logprobs_from_hidden_on_gpu
from jax_runner.sampling.sample import SamplingSettings, sample
from jax_runner.sampling.sample import greedy as greedy_tokens
from tests import reference
from tests.support.helpers import as_prompt, generate, greedy

CASES = reference.load("llama")


def distribution(logits, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    probabilities = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    probabilities[probabilities < min_p] = 0
    order = np.argsort(-probabilities)
    if top_k:
        probabilities[order[top_k:]] = 0
    ranked = probabilities[order] / probabilities.sum()
    if top_p < 1:
        probabilities[order[np.cumsum(ranked) - ranked >= top_p]] = 0
    return probabilities / probabilities.sum()


@pytest.mark.parametrize(
    ("apply", "name", "values"),
    [
        (apply_top_k, "top_k", [0, 1, 2, 50, 999]),
        (apply_top_p, "top_p", [1.0, 1e-45, 0.1, 0.5, 0.95]),
        (apply_min_p, "min_p", [0.0, 0.001, 0.2, 1.0]),
    ],
)
@pytest.mark.parametrize("offset", [-40, 0, 40])
def test_filters_keep_exactly_the_right_tokens(apply, name, values, offset):
    logits = np.random.default_rng(0).normal(offset, 2, (len(values), 1000)).astype(np.float32)
    expected = [distribution(row, **{name: value}) > 0 for row, value in zip(logits, values, strict=True)]
    np.testing.assert_array_equal(apply(jnp.asarray(logits), jnp.asarray(values)), np.where(expected, logits, -np.inf))


def test_each_row_is_filtered_by_its_own_settings():
    top_k, top_p = [0, 3, 40, 40, 0, 1], [0.5, 1.0, 0.9, 0.2, 1.0, 0.7]
    logits = np.random.default_rng(0).normal(0, 2, (6, 1000)).astype(np.float32)
    expected = [distribution(row, top_k=k, top_p=p) > 0 for row, k, p in zip(logits, top_k, top_p, strict=True)]
    found = apply_top_k_and_top_p(*map(jnp.asarray, (logits, top_k, top_p)))
    np.testing.assert_array_equal(np.isfinite(found), expected)


@pytest.mark.parametrize("vocab", [1, 255, 256, 1001])
def test_greedy_takes_the_first_of_the_likeliest(vocab):
    logits = np.random.default_rng(0).integers(-90, -10, (50, vocab)).astype(np.float32)
    np.testing.assert_array_equal(greedy_tokens(jnp.asarray(logits)), logits.argmax(axis=1))


def test_top_k_with_ties_and_with_too_few_tokens_left():
    logits = jnp.array([[1.0, 1.0, 0.0, 2.0], [-jnp.inf, 3.0, -jnp.inf, -jnp.inf]])
    assert jnp.isfinite(apply_top_k(logits, jnp.array([2, 3]))).tolist() == [[1, 1, 0, 1], [0, 1, 0, 0]]


@pytest.mark.parametrize(
    "chosen",
    [
        {},
        {"temperature": 0.6},
        {"min_p": 0.1},
        {"top_k": 5},
        {"top_p": 0.7},
        {"temperature": 2.0, "min_p": 0.2, "top_k": 12, "top_p": 0.8},
    ],
    ids=str,
)
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_frequencies(chosen, varying):
    draws, logits = 20_000, np.random.default_rng(1).normal(size=37).astype(np.float32)
    values = {"temperature": 1.0, "min_p": 0.0, "top_k": 0, "top_p": 1.0} | chosen
    count = jnp.arange(draws)
    seeds = jnp.stack([count * (varying == "seed"), count * 0], axis=1).astype(jnp.uint32)
    settings = SamplingSettings(**{name: jnp.full(draws, value) for name, value in values.items()}, seed=seeds)
    tokens, _ = jax.jit(sample, static_argnums=3)(
        np.tile(logits, (draws, 1)), settings, count * (varying != "seed"), True
    )
    found, expected = np.bincount(tokens, minlength=37), draws * distribution(logits, **chosen)
    assert not found[expected == 0].any()
    assert stats.chisquare(found[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize(
    "score",
    [logprobs_from_hidden, *(functools.partial(logprobs_from_hidden_on_gpu, at_once=rows) for rows in (64, 16))],
    ids=["cpu", "unrolled", "looped"],
)
def test_scores_of_a_row_count_that_is_no_multiple_of_the_chunk(score):
    rng = np.random.default_rng(2)
    logits, tokens = rng.normal(size=(150, 40)).astype(np.float32), rng.integers(40, size=150)
    scores = score(jnp.asarray(logits), jnp.asarray(tokens), lambda hidden: hidden, top=3)
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    order = np.argsort(-logits)
    np.testing.assert_allclose(scores.logprobs, logprobs[np.arange(150), tokens], atol=1e-5)
    np.testing.assert_array_equal(scores.ranks, 1 + np.argmax(order == tokens[:, None], axis=1))
    np.testing.assert_array_equal(scores.top_ids, order[:, :3])
    np.testing.assert_allclose(scores.top_logprobs, np.take_along_axis(logprobs, order[:, :3], 1), atol=1e-5)


@pytest.mark.parametrize(("vocab", "num_weights"), [(49152, 135_000_000), (128256, 1_240_000_000), (128256, 70e9)])
def test_a_prompts_logits_on_a_gpu_are_small_beside_the_weights(vocab, num_weights):
    rows = gpu_rows_at_once(vocab, [jax.ShapeDtypeStruct((1000, int(num_weights) // 1000), "bfloat16")])
    assert 0 < 4 * rows * vocab <= min(0.1 * 2 * num_weights, 1.35 * 2**30)


def test_scaled_logits_keep_their_likeliest_token_beside_a_sampled_request(make_llm):
    """XLA fuses the scale's product with the subtraction of the maximum, which then leaves a rounding error."""
    llm = make_llm("granite-hybrid", hf_overrides={"logits_scaling": 10.0}, load_format="dummy")
    [alone] = generate(llm, [[5, 6, 7]], greedy(max_tokens=8))
    others = [greedy(max_tokens=8), greedy(max_tokens=8, temperature=1, min_p=1)]
    assert [output.token_ids for output in generate(llm, [[5, 6, 7]] * 2, others)] == [alone.token_ids] * 2


def test_a_seeded_request_repeats_alone_in_a_crowd_and_after_preemption(make_llm):
    prompts = [as_prompt(case) for case in CASES[:8]]
    extras = [{}, {"top_p": 0.9}, {"temperature": 0}, {"top_k": 20, "min_p": 0.01}] * 2
    params = [greedy(**{"temperature": 1, "seed": 2**40 + i, "max_tokens": 40, **e}) for i, e in enumerate(extras)]
    roomy, tight = make_llm(), make_llm(num_gpu_blocks_override=10)
    alone = [generate(roomy, prompt, one)[0].token_ids for prompt, one in zip(prompts, params, strict=True)]
    assert [output.token_ids for output in generate(tight, prompts, params)] == alone
    assert tight.stats().num_preemptions > 0
    assert [tokens[:20] == case["tokens"] for tokens, case in zip(alone, CASES, strict=False)] == [0, 0, 1, 0] * 2


def test_unseeded_requests_differ_and_follow_the_engines_seed(make_llm):
    def run(seed):
        return [tuple(output.token_ids) for output in generate(make_llm(seed=seed), ["a"] * 2, greedy(temperature=1))]

    assert run(1) == run(1)
    assert len({*run(1), *run(2)}) == 4


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 2e-5}], ids=str)
def test_each_setting_reaches_the_device(llm, narrowing):
    [output] = generate(llm, as_prompt(CASES[1]), greedy(**{"temperature": 1, **narrowing}))
    assert output.token_ids == CASES[1]["tokens"]


def test_top_k_can_be_off_in_three_ways(llm):
    params = [SamplingParams(seed=3, top_k=top_k) for top_k in (0, -1, 301, 2**40, 2)]
    *off, on = (output.token_ids for output in generate(llm, ["a"] * 5, params))
    assert off == [off[0]] * 4
    assert on != off[0]


def test_logprobs_are_raw_and_always_hold_the_chosen_token(llm):
    [output] = generate(llm, as_prompt(CASES[1]), greedy(temperature=5, seed=0, logprobs=1))
    chosen = [entry[token] for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert max(one.rank for one in chosen) > 1
    assert [len(entry) for entry in output.logprobs] == [1 + (one.rank > 1) for one in chosen]
    assert output.cumulative_logprob == pytest.approx(sum(one.logprob for one in chosen))
    best = output.logprobs[0][CASES[1]["tokens"][0]]
    assert (best.rank, best.logprob) == (1, pytest.approx(CASES[1]["logprobs"][0], abs=2e-3))
