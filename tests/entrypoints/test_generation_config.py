"""With no parameters given, each field of generation_config.json that changes tokens is followed or refused."""

import json
import math

import pytest
from transformers import GenerationConfig

from jax_runner import SamplingParams
from jax_runner.models.checkpoint.generation import sampling_defaults
from tests import reference
from tests.support import tiny
from tests.support.helpers import as_prompt

CASE = reference.load("llama")[1]


def engine_with(make_llm, folder, **settings):
    tiny.write_checkpoint(folder, tiny.CONFIGS["llama"])
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return make_llm(folder)


def test_do_sample_false_is_greedy_whatever_the_temperature(make_llm, tmp_path):
    llm = engine_with(make_llm, tmp_path, do_sample=False, temperature=50.0, max_new_tokens=6, typical_p=0.5)
    assert llm.generate(as_prompt(CASE), use_tqdm=False)[0].outputs[0].token_ids == CASE["tokens"][:6]


def test_a_field_that_is_not_built_stops_only_the_calls_that_would_follow_it(make_llm, tmp_path):
    llm = engine_with(make_llm, tmp_path, num_beams=2)
    with pytest.raises(ValueError, match="pass sampling_params: it has num_beams=2, which is not supported"):
        llm.generate(as_prompt(CASE), use_tqdm=False)
    [result] = llm.generate(as_prompt(CASE), SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
    assert result.outputs[0].token_ids == CASE["tokens"][:6]


def test_an_early_checkpoint_has_its_defaults_in_its_config(make_llm, tmp_path):
    tiny.write_checkpoint(tmp_path, tiny.CONFIGS["llama"] | {"do_sample": False, "repetition_penalty": 1.2})
    assert make_llm(tmp_path).get_default_sampling_params() == SamplingParams(temperature=0, repetition_penalty=1.2)


def test_a_suppressed_token_gives_way_to_the_second_likeliest(make_llm, tmp_path):
    llm = engine_with(make_llm, tmp_path, do_sample=False, suppress_tokens=[CASE["tokens"][0], 10**6])
    params = llm.get_default_sampling_params()
    params.logprobs = 0
    [output] = llm.generate(as_prompt(CASE), params, use_tqdm=False)[0].outputs
    assert CASE["tokens"][0] not in output.token_ids
    assert output.logprobs[0][output.token_ids[0]].logprob == pytest.approx(CASE["second_logprobs"][0], abs=2e-3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"do_sample": True, "temperature": 0.5}, {"temperature": 0.5}),
        ({"min_new_tokens": 20}, {"min_tokens": 20, "max_tokens": 20}),
        ({"stop_strings": "\n"}, {"stop": ["\n"]}),
        ({"presence_penalty": 1.5, "max_length": 9, "max_new_tokens": 5}, {"presence_penalty": 1.5, "max_tokens": 5}),
        ({"bad_words_ids": [[3], [4]], "eos_token_id": 4}, {"logit_bias": {3: -math.inf}}),
        ({"sequence_bias": [[[3], 2.0], [[5], 1.0]], "suppress_tokens": [3]}, {"logit_bias": {3: -math.inf, 5: 1}}),
        ({"num_beams": 1, "typical_p": 1.0, "begin_suppress_tokens": [], "use_cache": False, "top_h": None}, {}),
    ],
)
def test_fields_that_are_followed(settings, expected, caplog):
    assert SamplingParams(**sampling_defaults(settings, vocab_size=10)) == SamplingParams(**expected)
    assert not caplog.text


@pytest.mark.parametrize(
    "settings",
    [{"bad_words_ids": [[1, 2]]}, {"sequence_bias": [[[1, 2], 1.0]]}, {"typical_p": 0.5}, {"forced_bos_token_id": 0}],
)
def test_fields_that_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        sampling_defaults(settings, vocab_size=10)


def test_every_field_that_transformers_knows_is_followed_refused_or_harmless(caplog):
    # Those of beam search alone, of assistants, of caches and compiling, of what is returned, and of ids.
    harmless = (
        "early_stopping length_penalty diversity_penalty num_beam_groups low_memory assistant lookup "
        "max_matching lookbehind speculation use_mtp cache compile batching prefill_chunk output_ return_dict "
        "renormalize remove_invalid pad_token bos_token eos_token decoder_start transformers_version"
    )
    lists = {"suppress_tokens": [2], "bad_words_ids": [[2]], "sequence_bias": [[[2], 1.0]], "do_sample": False}
    unheeded = []
    for name in GenerationConfig().to_dict():
        caplog.clear()
        try:
            if not sampling_defaults({name: lists.get(name, 2)}, vocab_size=10) and name not in caplog.text:
                unheeded.append(name)
        except ValueError as error:
            assert f"has {name}=2" in str(error)
    assert "use_cache" in unheeded
    assert [name for name in unheeded if name[0] != "_" and not any(word in name for word in harmless.split())] == []
