"""The parts of vLLM's API that `LLM` has for the sake of vLLM's scripts."""

import argparse
import json
import re
import shutil
import time

import jax
import numpy as np
import pytest
from flax import nnx
from transformers import AutoTokenizer

from jax_runner import (
    LLM,
    BeamSearchParams,
    EngineArgs,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from jax_runner.engine.structured_output.grammars import TraceMatcher
from tests import reference
from tests.support import tiny
from tests.support.helpers import TOLERANCE, as_prompt, assert_idle, generate, greedy

CASES = reference.load("llama")


@pytest.fixture(scope="module")
def llm(make_llm):
    return make_llm(max_model_len=200)


def prompt_ids(llm, prompt, params=None, **kwargs):
    [result] = llm.generate([prompt], params or greedy(max_tokens=1), use_tqdm=False, tokenization_kwargs=kwargs)
    return result.prompt_token_ids


def test_flags_become_an_engine_that_describes_its_model(checkpoints):
    flags = "--dtype float32 -tp 1 --max-model-len 50 --num-gpu-blocks-override 8 --trust-remote-code --own 1"
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.add_argument("--own")
    arguments = EngineArgs.from_cli_args(parser.parse_args(["--model", str(checkpoints["llama"]), *flags.split()]))
    assert arguments.trust_remote_code is True
    config = LLM.from_engine_args(arguments).llm_engine.model_config
    assert (config.model, config.dtype, config.max_model_len) == (str(checkpoints["llama"]), "float32", 50)
    assert config.get_vocab_size() == config.hf_config.vocab_size == tiny.VOCAB_SIZE


def test_the_tokenizer_has_its_own_revision_and_both_go_to_download_dir(make_llm, checkpoints, tmp_path, monkeypatch):
    downloads = []

    def download(name, *, revision, cache_dir, **others):
        downloads.append((name, revision, cache_dir))
        folder = shutil.copytree(checkpoints["llama"], cache_dir / revision)
        settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": revision}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    llm = make_llm("open/model", revision="v1", tokenizer_revision="v2", download_dir=str(tmp_path))
    assert downloads == [("open/model", "v1", tmp_path), ("open/model", "v2", tmp_path)]
    assert llm.get_tokenizer().chat_template == "v2"


def test_sampling_options_are_accepted_only_where_they_change_nothing():
    assert SamplingParams(best_of=1, skip_clone=True, logits_processors=None) == SamplingParams()
    with pytest.raises(ValueError, match="best_of=2 is not supported; leave it out, or at 1"):
        SamplingParams(best_of=2)
    with pytest.raises(TypeError, match="thinking_token_budget"):
        SamplingParams(thinking_token_budget=5)
    with pytest.raises(ValueError, match="structural_tag"):
        StructuredOutputsParams(structural_tag="{}")


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_prompt_is_truncated(llm, side):
    ids = list(range(250))
    kept = prompt_ids(llm, TokensPrompt(prompt_token_ids=ids), truncate_prompt_tokens=5, truncation_side=side)
    assert kept == (ids[-5:] if side == "left" else ids[:5])


def test_a_truncated_text_keeps_its_special_tokens_as_in_transformers(llm, checkpoints):
    tokenizer = AutoTokenizer.from_pretrained(checkpoints["llama"], truncation_side="left")
    text = "one two three " * 500
    expected = tokenizer.encode(text, truncation=True, max_length=6)
    assert prompt_ids(llm, TextPrompt(prompt=text), truncate_prompt_tokens=6) == expected
    assert prompt_ids(llm, text, truncation=True, max_length=6) == expected
    assert prompt_ids(llm, text, greedy(max_tokens=1, truncate_prompt_tokens=6)) == expected
    assert prompt_ids(llm, text, truncate_prompt_tokens=-1) == tokenizer.encode(text, truncation=True, max_length=199)
    assert prompt_ids(llm, "ab", add_special_tokens=False) == tokenizer.encode("ab", add_special_tokens=False)
    chat = [{"role": "user", "content": text}]
    [result] = llm.chat(chat, greedy(max_tokens=1), use_tqdm=False, tokenization_kwargs={"truncate_prompt_tokens": 10})
    assert tokenizer.decode(result.prompt_token_ids) == "assistant:"


@pytest.mark.parametrize(
    "kwargs", [{"truncate_prompt_tokens": 0}, {"truncation_side": "middle"}, {"padding": True}, {"max_length": 3}]
)
def test_bad_tokenization_is_named(llm, kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        prompt_ids(llm, "a", **kwargs)


def test_only_requests_with_one_salt_share_pages(llm):
    def num_cached(**salt):
        return llm.generate({"prompt_token_ids": [9] * 20, **salt}, greedy(max_tokens=1))[0].num_cached_tokens

    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}, {"cache_salt": "a"}]
    assert [num_cached(**salt) for salt in salts] == [0, 0, 0, 16]


def test_timings_are_in_order(llm):
    wall_start, start = time.time(), time.monotonic()
    [result] = llm.generate([1, 2], greedy(max_tokens=3, n=2, temperature=1), use_tqdm=False)
    times = result.metrics
    assert start <= times.queued_ts <= times.scheduled_ts <= times.first_token_ts < times.last_token_ts
    assert times.last_token_ts <= time.monotonic()
    assert wall_start <= times.arrival_time < times.arrival_time + times.first_token_latency <= time.time()
    assert times.num_generation_tokens == 6


def test_each_request_has_its_own_output_kind_and_survives_a_reset(llm):
    engine = llm.llm_engine
    pieces = {kind.name: [] for kind in RequestOutputKind}
    for kind in RequestOutputKind:
        engine.add_request(kind.name, as_prompt(CASES[1]), greedy(max_tokens=3, output_kind=kind))
    while engine.has_unfinished_requests():
        for result in engine.step():
            pieces[result.request_id].append(result.outputs[0].token_ids)
            if pieces["DELTA"] == [CASES[1]["tokens"][:1]]:
                assert engine.reset_prefix_cache(reset_running_requests=True)
    a, b, c = CASES[1]["tokens"][:3]
    assert pieces == {"CUMULATIVE": [[a], [a, b], [a, b, c]], "DELTA": [[a], [b], [c]], "FINAL_ONLY": [[a, b, c]]}


def test_a_trace_is_replayed_with_the_models_own_logprobs(llm):
    case = CASES[2]
    params = [SamplingParams(trace_decode_token_ids=trace, logprobs=0) for trace in (case["prompt"][4:], [tiny.EOS, 5])]
    replayed, past_the_end = generate(llm, [case["prompt"][:4], [1]], params)
    assert (replayed.token_ids, past_the_end.token_ids) == (case["prompt"][4:], [tiny.EOS, 5])
    found = [step[token].logprob for step, token in zip(replayed.logprobs, replayed.token_ids, strict=True)]
    np.testing.assert_allclose(found, case["prompt_logprobs"][3:], rtol=0, atol=TOLERANCE)


def test_a_trace_masks_drafts_only_as_far_as_they_follow_it():
    matcher = TraceMatcher([3, 33, 5, 6], vocab_size=40)
    allowed = [np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little") for mask in matcher.masks([3, 9, 5])]
    assert [np.flatnonzero(bits).tolist() for bits in allowed] == [[3], [33]]
    matcher.replay([3, 33, 5])
    assert len(matcher.masks([6, 7])) == 1


def test_json_object_and_its_white_space(llm):
    [quote, brace, tab] = llm.get_tokenizer().encode('"}\t', add_special_tokens=False)
    structures = [{"json_object": True}, {"json_object": True, "whitespace_pattern": "\t"}]
    bias = {quote: 30, brace: 50, tab: 90}
    params = [SamplingParams(temperature=0, structured_outputs=one, logit_bias=bias) for one in structures]
    plain, spaced = generate(llm, ["a", "a"], params)
    assert plain.text == "{}"
    assert re.match(r"\t?\{\t", spaced.text)


def plain_beam_search(next_logprobs, prompt, params, eos_ids):
    beams, ended = [(0.0, prompt)], []
    for _ in range(params.max_tokens):
        candidates = []
        for score, tokens in beams:
            logprobs = next_logprobs(tokens)
            for token in np.argsort(-logprobs)[: 2 * params.beam_width].tolist():
                (ended if token in eos_ids else candidates).append((score + logprobs[token], [*tokens, token]))
        beams = sorted(candidates, reverse=True)[: params.beam_width]
    by_score = sorted(ended + beams, key=lambda beam: -beam[0] / (len(beam[1]) - len(prompt)) ** params.length_penalty)
    return by_score[: params.beam_width]


def test_beam_search_equals_a_plain_search_over_uncached_passes(make_llm):
    prompts = [CASES[1]["prompt"], CASES[2]["prompt"]]
    eos_ids = [tiny.EOS, CASES[1]["tokens"][1]]  # so that some beams end early
    llm = make_llm(hf_overrides={"eos_token_id": eos_ids})
    graph, state = nnx.split(llm.model)
    forward = jax.jit(lambda state, ids: jax.nn.log_softmax(nnx.merge(graph, state)(ids)))

    def next_logprobs(tokens):
        return np.asarray(forward(state, np.pad(tokens, (0, 24 - len(tokens)))[None]))[0, len(tokens) - 1]

    reasons = set()
    for settings in ({"length_penalty": 0.5}, {"length_penalty": 2}, {"ignore_eos": True}):
        params = BeamSearchParams(beam_width=3, max_tokens=5, **settings)
        outputs = llm.beam_search(prompts, params, concurrency_limit=1 if params.ignore_eos else None)
        for prompt, output in zip(prompts, outputs, strict=True):
            expected = plain_beam_search(next_logprobs, prompt, params, [] if params.ignore_eos else eos_ids)
            assert [beam.tokens for beam in output.sequences] == [tokens for _, tokens in expected]
            found = [beam.cum_logprob for beam in output.sequences]
            np.testing.assert_allclose(found, [score for score, _ in expected], rtol=0, atol=TOLERANCE)
            reasons |= {beam.finish_reason for beam in output.sequences}
    assert reasons == {"stop", "length"}
    assert_idle(llm)


def test_beams_stay_within_the_engines_limits(llm):
    [output] = llm.beam_search([[5] * 198], BeamSearchParams(2, 10, ignore_eos=True))
    assert [len(beam.tokens) for beam in output.sequences] == [200, 200]
    with pytest.raises(ValueError, match="beam_width=11 needs an LLM with max_logprobs=22"):
        llm.beam_search(["a"], BeamSearchParams(11, 2))
