"""Bias, bans, penalties and `n` through the whole engine, against a NumPy reference on `llm.model`'s logits."""

import collections

import numpy as np
import pytest
from scipy import stats

from jax_runner import SamplingParams
from jax_runner.engine.inputs.token_rules import token_rules
from tests import reference
from tests.sampling.test_sampling import distribution
from tests.support import tiny
from tests.support.helpers import as_prompt, assert_idle, generate, greedy, mostly_slow

CASES = reference.load("llama")
PROMPT, FIRST = CASES[1]["prompt"], CASES[1]["tokens"][0]
FEW = [*PROMPT[:2], FIRST, 70, 71]
EVERYTHING = {
    "logit_bias": {FIRST: -3.0, 70: 1.5, 5: 2.0},
    "presence_penalty": 0.6,
    "frequency_penalty": -0.9,
    "repetition_penalty": 1.7,
}


def adjusted(logits, prompt, output, params):
    logits, counts = logits.astype(np.float64), collections.Counter(output)
    for token in range(len(logits)):
        logits[token] += (params.logit_bias or {}).get(token, 0)
        if token in prompt or token in output:
            logits[token] *= params.repetition_penalty ** -np.sign(logits[token])
        logits[token] -= params.frequency_penalty * counts[token] + params.presence_penalty * (token in output)
        if token not in (params.allowed_token_ids or [token]):
            logits[token] = -np.inf
        if len(output) < params.min_tokens and token in (tiny.EOS, *params.stop_token_ids):
            logits[token] = -np.inf
    return logits


def next_distribution(llm, prompt, output, params):
    ids = np.pad(prompt + output, (0, 80 - len(prompt + output)))[None]
    logits = np.asarray(llm.model(ids, [len(prompt + output)]))[0, len(prompt + output) - 1]
    filters = {name: getattr(params, name) for name in ("min_p", "top_k", "top_p")}
    return distribution(adjusted(logits, prompt, output, params), params.temperature or 1, **filters)


@pytest.mark.parametrize(
    "settings",
    [
        *(pytest.param({name: value}, marks=pytest.mark.slow) for name, value in EVERYTHING.items()),
        {"min_tokens": 2, "stop_token_ids": [70]},
        {**EVERYTHING, "temperature": 1.6, "min_p": 0.1, "top_k": 4, "top_p": 0.9},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_frequencies_of_three_token_outputs(make_llm, settings):
    llm, draws = make_llm(max_num_seqs=64, token_buckets=[64, 448]), 3000
    params = SamplingParams(n=draws, seed=0, max_tokens=3, allowed_token_ids=FEW, detokenize=False, **settings)
    shares = {(): 1.0}
    for _ in range(3):
        following = {output: next_distribution(llm, PROMPT, list(output), params) for output in shares}
        shares = {(*output, token): shares[output] * following[output][token] for output in shares for token in FEW}
    [result] = llm.generate(PROMPT, params, use_tqdm=False)
    counts = collections.Counter(tuple(output.token_ids) for output in result.outputs)
    found, expected = np.array([counts[output] for output in shares]), draws * np.array(list(shares.values()))
    assert found.sum() == draws and not found[expected == 0].any()
    rare = expected < 5  # pooled, as the test's approximation needs
    found, expected = (np.append(side[~rare], side[rare].sum() + 1e-9) for side in (found, expected))
    assert stats.chisquare(found, expected).pvalue > 1e-3


@pytest.mark.parametrize("model", mostly_slow(["llama", "phi3"], quick=["phi3"]))
def test_processed_logprobs_in_a_mixed_crowd_with_preemption_and_a_recompute(make_llm, model):
    llm = make_llm(model, logprobs_mode="processed_logprobs", num_gpu_blocks_override=10)
    extras = [EVERYTHING, {}, {"repetition_penalty": 0.5, "temperature": 0}, {"top_k": 5, "temperature": 0.7}]
    extras += [{"allowed_token_ids": [tiny.EOS, 3, 4], "min_tokens": 9}, {"frequency_penalty": 2, "top_p": 0.8}]
    params = [greedy(**{"temperature": 1, "seed": 7, "max_tokens": 30, "logprobs": 3, **extra}) for extra in extras]
    prompts = [case["prompt"] for case in CASES[2:8]]
    for prompt, one, output in zip(prompts, params, generate(llm, prompts, params), strict=True):
        for index, entry in enumerate(output.logprobs):
            expected = next_distribution(llm, prompt, output.token_ids[:index], one)
            np.testing.assert_allclose(np.exp([e.logprob for e in entry.values()]), expected[list(entry)], atol=1e-4)
            assert one.temperature or output.token_ids[index] == expected.argmax()
        assert generate(llm, prompt, one)[0].token_ids == output.token_ids
    assert llm.stats().num_preemptions > 0


def test_a_slot_does_not_inherit_rules(llm):
    generate(llm, [PROMPT] * 4, greedy(allowed_token_ids=[3], max_tokens=1))
    penalised, plain = generate(llm, [PROMPT] * 2, [greedy(presence_penalty=1e-6), greedy()])
    assert penalised.token_ids == plain.token_ids == CASES[1]["tokens"]


def test_min_tokens_holds_off_every_stop_token(llm):
    params = greedy(ignore_eos=False, logit_bias={tiny.EOS: 90, 9: 60}, stop_token_ids=[9], min_tokens=4)
    [output] = generate(llm, PROMPT, params)
    assert (output.token_ids, output.finish_reason) == ([*CASES[1]["tokens"][:4], tiny.EOS], "stop")


@pytest.mark.parametrize(
    ("prompt", "bad_words", "expected"),
    [
        ("x", [], "aaaaaa"),
        ("x", ["a"], "bbbbbb"),
        ("x", ["aaa"], "aabaab"),
        ("aa", ["aaa"], "aabaab"),  # the prompt doesn't count
        ("x", ["aa", "ba", "abb"], "abcabc"),
        ("x", ["aa", "ab", "ac"], "aaaaaa"),  # nothing else is left
    ],
)
def test_bad_words(llm, prompt, bad_words, expected):
    a, b, c = llm.get_tokenizer().encode("abc", add_special_tokens=False)
    params = greedy(max_tokens=6, allowed_token_ids=[a, b, c], logit_bias={a: 80, b: 40}, bad_words=bad_words)
    assert generate(llm, prompt, params)[0].text == expected


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("model", ["llama", "gemma3", "granite-hybrid"])
def test_n_completions_share_the_prompts_pages(make_llm, model, prefix_caching):
    llm, case = make_llm(model, enable_prefix_caching=prefix_caching), reference.load(model)[-1]
    [result] = llm.generate(as_prompt(case), greedy(n=6, temperature=1, seed=5, max_tokens=4, prompt_logprobs=0))
    computed = 131 + 5 * (35 if model == "granite-hybrid" else 3)  # from the snapshot, or from the last full page
    assert llm.stats().num_actual_tokens == computed + 6 * 3
    assert [output.index for output in result.outputs] == list(range(6))
    assert len(result.prompt_logprobs) == 131
    alone = llm.generate([as_prompt(case)] * 6, [greedy(temperature=1, seed=5 + n, max_tokens=4) for n in range(6)])
    assert [output.token_ids for output in result.outputs] == [one.outputs[0].token_ids for one in alone]
    assert len({tuple(output.token_ids) for output in result.outputs}) > 1
    assert (alone[0].num_cached_tokens > 0) == prefix_caching
    assert_idle(llm)


def test_a_bad_word_is_banned_without_a_space_where_the_tokenizer_adds_one():
    spellings = {"no": [1], " no": [1], "\n": [3, 4], "\nno": [3, 4, 2]}
    assert token_rules(SamplingParams(bad_words=["no"]), frozenset(), 9, spellings.get).bias.keys() == {1, 2}


def test_bad_words_that_differ_only_in_leading_spaces_are_encoded_once():
    encoded = []
    words = [" " * count + "no" for count in range(50)]
    token_rules(SamplingParams(bad_words=words), frozenset(), 9, lambda text: encoded.append(text) or [1])
    assert encoded.count("\nno") == 1
