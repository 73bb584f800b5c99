"""Whisper against transformers, and the pages of its encoder."""

import sys

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

from jax_runner import LLM, BeamSearchParams, SamplingParams
from jax_runner.engine.inputs.audio import AudioInputs
from jax_runner.models.checkpoint.generation import sampling_defaults
from jax_runner.runner.model_runner import ModelRunner
from tests import reference
from tests.support import tiny_encoders
from tests.support.helpers import TOLERANCE, assert_idle, generate, greedy, mostly_slow, prompt_scores, require_backend
from tests.support.hub import require_checkpoint
from tests.support.tiny_encoders import SAMPLE_RATE, clip

CASES = reference.load_encoder_case("whisper")["cases"]
ENCODER_PAGES = 4
NGRAMS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}


def with_audio(prompt, samples, sample_rate=SAMPLE_RATE):
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    return {key: prompt, "multi_modal_data": {"audio": (samples, sample_rate)}}


PROMPTS = [with_audio(prompt, clip(*arguments)) for prompt, *arguments in tiny_encoders.whisper_cases()]


@pytest.fixture(scope="module")
def make_whisper(make_llm, encoders):
    return lambda **options: make_llm(encoders["whisper"], **options)


@pytest.fixture
def encodes(monkeypatch):
    """The pages of each clip that the encoder has read, by launch."""
    launches, encode = [], ModelRunner._encode

    def note(runner, by_replica, bucket):
        launches.append([list(one.encoder_pages) for own in by_replica for one in own])
        encode(runner, by_replica, bucket)

    monkeypatch.setattr(ModelRunner, "_encode", note)
    return launches


def assert_transcribes(llm, prompts=PROMPTS, cases=CASES, **settings):
    params = [greedy(max_tokens=len(case["tokens"]), logprobs=0, **settings) for case in cases]
    results = llm.generate(prompts, params, use_tqdm=False)
    for case, result in zip(cases, results, strict=True):
        [output] = result.outputs
        assert (result.prompt_token_ids, output.token_ids) == (case["prompt"], case["tokens"])
        found = [step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)]
        np.testing.assert_allclose(found, case["logprobs"], rtol=0, atol=TOLERANCE)
        if result.prompt_logprobs:
            np.testing.assert_allclose(prompt_scores(result), case["prompt_logprobs"], rtol=0, atol=TOLERANCE)
    assert_idle(llm)
    return results


def test_the_references_depend_on_the_audio():
    assert CASES[1]["prompt"] == CASES[2]["prompt"]
    assert CASES[1]["tokens"] != CASES[2]["tokens"]


def test_it_matches_alone_and_in_a_batch(make_whisper):
    llm = make_whisper(enable_prefix_caching=False)
    assert_transcribes(llm, prompt_logprobs=0)
    for prompt, case in zip(PROMPTS, CASES, strict=True):
        assert_transcribes(llm, [prompt], [case])
    np.testing.assert_allclose(llm.logprobs(PROMPTS[1])[0], CASES[1]["prompt_logprobs"], rtol=0, atol=TOLERANCE)


OPTIONS = {
    "clips in one launch": {"token_buckets": [256]},
    "tensor parallel": {"tensor_parallel_size": 2},
    "data parallel": {"data_parallel_size": 2},
    "drafts": {"speculative_config": NGRAMS},
    "large pages": {"block_size": 64},
    "no async": {"async_scheduling": False},
    "eager": {"enforce_eager": True},
}


@pytest.mark.parametrize("name", mostly_slow(OPTIONS, quick=["clips in one launch"]))
def test_it_matches_with(make_whisper, encodes, name):
    assert_transcribes(make_whisper(**OPTIONS[name]))
    if name == "clips in one launch":
        assert list(map(len, encodes)) == [4, 1]


@pytest.mark.parametrize("caching", [True, False])
def test_it_matches_under_preemption(make_whisper, encodes, caching):
    llm = make_whisper(num_gpu_blocks_override=2 * ENCODER_PAGES + 4, enable_prefix_caching=caching)
    assert_transcribes(llm)
    num_preemptions = llm.stats().num_preemptions
    assert num_preemptions > 0
    if caching:  # some clips' pages outlive their preemption
        assert len(encodes) < len(CASES) + num_preemptions
    else:
        assert len(encodes) == len(CASES) + num_preemptions


def test_two_clips_with_one_text_share_no_pages_and_one_clip_shares_all(make_whisper, encodes):
    llm = make_whisper()
    results = [assert_transcribes(llm, [PROMPTS[index]], [CASES[index]])[0] for index in (1, 2, 1)]
    assert [result.num_cached_tokens for result in results] == [0, 0, 16]
    [first], [second] = encodes
    assert len({*first, *second}) == 2 * ENCODER_PAGES
    assert_transcribes(llm, [PROMPTS[1] | {"cache_salt": "other"}], [CASES[1]])
    assert len(encodes) == 3


def test_samples_share_one_encoding(make_whisper, encodes):
    llm = make_whisper(enable_prefix_caching=False, num_gpu_blocks_override=ENCODER_PAGES + 4)
    params = SamplingParams(n=4, top_k=1, max_tokens=10, ignore_eos=True)
    [result] = llm.generate(PROMPTS[0], params, use_tqdm=False)
    assert [output.token_ids for output in result.outputs] == [CASES[0]["tokens"][:10]] * 4
    assert (len(encodes), llm.stats().num_preemptions) == (1, 0)


def test_beams_keep_their_clips(make_whisper, encodes):
    results = make_whisper().beam_search(PROMPTS[1:3], BeamSearchParams(beam_width=1, max_tokens=8, ignore_eos=True))
    wanted = [case["prompt"] + case["tokens"][:8] for case in CASES[1:3]]
    assert [result.sequences[0].tokens for result in results] == wanted
    assert wanted[0] != wanted[1] and len(encodes) == 2


def test_the_encoders_pages_count_in_the_budget(make_whisper):
    assert make_whisper(num_gpu_blocks_override=ENCODER_PAGES + 2).model_config.max_model_len == 32
    with pytest.raises(ValueError, match="can never fit the KV cache"):
        make_whisper(num_gpu_blocks_override=ENCODER_PAGES)


def test_pages_are_rebuilt_after_sleep(make_whisper, encodes):
    llm = make_whisper()
    llm.llm_engine.add_request("0", PROMPTS[0], greedy(max_tokens=tiny_encoders.NEW_TOKENS))
    for _ in range(5):
        llm.llm_engine.step()
    llm.sleep()
    llm.wake_up()
    while llm.llm_engine.has_unfinished_requests():
        outputs = llm.llm_engine.step()
    assert (outputs[0].outputs[0].token_ids, len(encodes)) == (CASES[0]["tokens"], 2)


def test_the_forms_of_a_prompt(make_whisper):
    samples = clip(0)
    noise = clip(9) / 4
    prompts = [
        with_audio("", samples),
        with_audio("<s>", samples.tolist(), float(SAMPLE_RATE)),
        with_audio("<s>", np.stack([samples + noise, samples - noise])),
        with_audio("<s>", np.stack([samples + noise, samples - noise], axis=1).astype(np.float64)),
        {"encoder_prompt": with_audio("", samples), "decoder_prompt": "<s>"},
        {"prompt": "<s>", "multi_modal_data": {"audio": [(samples, SAMPLE_RATE)]}},
    ]
    assert_transcribes(make_whisper(), prompts, [CASES[0]] * len(prompts))


def test_a_cut_prompt_keeps_its_start(make_whisper):
    prompt = with_audio(CASES[1]["prompt"], clip(0))
    cut = {"truncate_prompt_tokens": 3}
    [result] = make_whisper().generate(prompt, greedy(max_tokens=1, **cut), use_tqdm=False)
    assert result.prompt_token_ids == [tiny_encoders.WHISPER_START, 58, 59]


@pytest.mark.parametrize("end", [2, [2, 3]])
def test_the_defaults_let_the_model_name_its_task_and_never_end_at_once(end):
    settings = {"suppress_tokens": [7, 8, 9], "task_to_id": {"translate": 8, "transcribe": 9}}
    settings |= {"eos_token_id": end, "begin_suppress_tokens": [2]}
    defaults = sampling_defaults(settings, vocab_size=10, transcribes=True)
    assert (defaults["logit_bias"].keys(), defaults["min_tokens"]) == ({7, 8}, 1)


@pytest.mark.parametrize("num_samples", [1, 159, 7_001, 14_879, 14_881, 15_999, 16_000])
def test_features_are_those_of_the_whole_window(num_samples):
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    samples = np.random.RandomState(0).uniform(-1, 1, num_samples).astype(np.float32)
    frames = AudioInputs(extractor, None).read("it", (samples, SAMPLE_RATE)).frames
    [expected] = extractor(samples, sampling_rate=SAMPLE_RATE)["input_features"]
    np.testing.assert_allclose(np.pad(frames, [(0, 100 - len(frames)), (0, 0)], "edge"), expected.T, rtol=0, atol=1e-6)


def test_another_sample_rate_is_converted_or_refused(monkeypatch):
    reader = AudioInputs(transformers.WhisperFeatureExtractor(chunk_length=1), None)
    audio = clip(0, sample_rate=44_100), 44_100
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"rate 44100.*pip install soxr"):
        patch.setitem(sys.modules, "soxr", None)
        reader.read("it", audio)
    pytest.importorskip("soxr")
    expected = reader.read("it", (clip(0), SAMPLE_RATE)).frames
    np.testing.assert_allclose(reader.read("it", audio).frames, expected, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("<s>", "prompt 0 has no audio"),
        (with_audio("", np.zeros(SAMPLE_RATE + 160)), "lasts 1.010 seconds, and the model hears at most 1; split it"),
        (with_audio("", np.zeros(SAMPLE_RATE + 1)), "lasts 1.001 seconds"),
        (with_audio("", np.zeros(100, np.int16)), "int16 samples"),
        (with_audio("", clip(0) * 32768), "scaled to -1 to 1"),
        (with_audio("", [0.0, np.nan]), "must be finite"),
        (with_audio("", np.zeros(0)), "at least one sample"),
        (with_audio("", np.zeros((80, 100))), "at most 8 channels"),
        (with_audio("", np.zeros(100), 0), "sample rate of prompt 0"),
        (with_audio("", "speech.wav"), "an array of samples, not 'speech.wav'"),
        ({"prompt": "", "multi_modal_data": {"audio": np.zeros(100)}}, "one clip with its rate"),
        ({"prompt": "", "multi_modal_data": {"audio": [(np.zeros(9), SAMPLE_RATE)] * 2}}, "one clip with its rate"),
        ({"prompt": "", "multi_modal_data": {"image": None}}, "only 'audio'"),
        ({"encoder_prompt": with_audio("text", np.zeros(9))}, "all its text in decoder_prompt"),
    ],
)
def test_bad_audio_is_refused(make_whisper, prompt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        generate(make_whisper(), [prompt])


def test_what_does_not_apply_is_refused(make_whisper, make_llm, checkpoints, encoders):
    with pytest.raises(ValueError, match="has audio, and this model has no encoder"):
        generate(make_llm(), PROMPTS[:1])
    with pytest.raises(ValueError, match="enable_lora=True is not supported"):
        make_whisper(enable_lora=True)
    with pytest.raises(ValueError, match="a draft model is not supported"):
        make_whisper(speculative_config={"model": checkpoints["llama"], "num_speculative_tokens": 1})
    with pytest.raises(ValueError, match="the draft model must be a language model"):
        make_llm(speculative_config={"model": encoders["whisper"], "num_speculative_tokens": 1})


def test_a_save_is_the_same_model(make_whisper, make_llm, tmp_path):
    make_whisper().save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == tiny_encoders.tensors("whisper").keys()
    assert isinstance(transformers.WhisperProcessor.from_pretrained(tmp_path).tokenizer, transformers.WhisperTokenizer)
    assert_transcribes(make_llm(tmp_path), PROMPTS[:1], CASES[:1])


@pytest.mark.slow
def test_after_warmup_nothing_compiles(make_whisper, compilations):
    llm = make_whisper(token_buckets=[128])
    llm.warmup(use_tqdm=False)
    compilations.clear()
    assert_transcribes(llm)
    assert compilations == []


# The bounds are for the mean error of a token's log-probability, which another clip takes above 0.5.
NARROWER = {
    "portable": ({"attention_backend": "portable", "dtype": "float16"}, 0.02),
    "hopper": ({"attention_backend": "hopper", "dtype": "float16"}, 0.02),
    "fp8 cache": ({"kv_cache_dtype": "fp8"}, 0.2),
    "fp8 weights": ({"quantization": "fp8"}, 0.2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NARROWER)
def test_narrower_types_and_pallas_kernels_stay_close(make_whisper, device, name):
    options, bound = NARROWER[name]
    require_backend(options.get("attention_backend", "xla"), device)
    params = [SamplingParams(trace_decode_token_ids=case["tokens"][:3], logprobs=0) for case in CASES[1:3]]
    results = make_whisper(**options).generate(PROMPTS[1:3], params, use_tqdm=False)
    for case, result in zip(CASES[1:3], results, strict=True):
        assert abs(result.outputs[0].cumulative_logprob - sum(case["logprobs"][:3])) / 3 < bound


@pytest.mark.slow
def test_whisper_tiny_matches_transformers_alone_together_and_preempted():
    cases = reference.load_encoder_case(reference.WHISPER)["cases"]
    prompts = [with_audio(reference.TRANSCRIBE, samples) for samples in reference.speech_clips()]
    options = {"dtype": "float32", "max_num_seqs": 4, "token_buckets": [16], "enable_prefix_caching": False}
    llm = LLM(require_checkpoint(reference.WHISPER), **options)
    assert_transcribes(llm, prompts, cases)
    for prompt, case in zip(prompts, cases, strict=True):
        assert_transcribes(llm, [prompt], [case])
    # With the checkpoint's own settings, it is transformers' `generate`.
    assert [result.outputs[0].text for result in llm.generate(prompts)] == [case["text"] for case in cases]
    assert "window" in cases[1]["text"]

    llm = LLM(reference.WHISPER, num_gpu_blocks_override=2 * 94 + 2, **options)
    assert_transcribes(llm, prompts[::-1] * 2, cases[::-1] * 2)
    assert llm.stats().num_preemptions > 0
