"""`/v1/audio/transcriptions`, through OpenAI's client."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transformers import AutoTokenizer

from jax_runner import LLM, SamplingParams
from tests import reference
from tests.server.serving import HEADERS, PATIENCE_SECONDS, live_server
from tests.support.helpers import assert_idle, generate
from tests.support.hub import require_checkpoint
from tests.support.recordings import encoded
from tests.support.tiny_encoders import SAMPLE_RATE, clip

LANGUAGES = ["<|en|>", "<|de|>", "<|haw|>"]
START = "<|startoftranscript|>"
TASK = "<|transcribe|><|notimestamps|>"


@pytest.fixture(scope="module")
def whisper(make_llm, encoders, tmp_path_factory):
    """The tiny one, which hears a second, with Whisper's tokens."""
    folder = shutil.copytree(encoders["whisper"], tmp_path_factory.mktemp("served") / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([START, "<|startofprev|>", "<|transcribe|>", "<|notimestamps|>", *LANGUAGES], True)
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["decoder_start_token_id"] = tokenizer.convert_tokens_to_ids(START)
    (folder / "config.json").write_text(json.dumps(config))
    with make_llm(folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def transcriber(whisper):
    with live_server(whisper, max_audio_seconds=5) as (_, endpoint):
        yield endpoint
    assert_idle(whisper)


def transcribe(endpoint, data, **fields):
    return endpoint.client.audio.transcriptions.create(model="tiny", file=("../a.wav", data), **fields)


def with_audio(text, samples):
    return {"prompt": text, "multi_modal_data": {"audio": (samples, SAMPLE_RATE)}}


def offline(llm, text, clips):
    results = llm.generate([with_audio(text, one) for one in clips], use_tqdm=False)
    return "".join(result.outputs[0].text for result in results).strip()


def test_a_transcript_is_the_llms(transcriber, whisper):
    plain = transcribe(transcriber, encoded(clip(0)), language="de")
    assert plain.text == offline(whisper, f"{START}<|de|>{TASK}", [clip(0)])
    assert (plain.usage.seconds, plain.language) == (1, "de")
    prompted = transcribe(transcriber, encoded(clip(0)), language="de", prompt="Tides", response_format="text")
    assert prompted == offline(whisper, f"<|startofprev|> Tides{START}<|de|>{TASK}", [clip(0)]) != plain.text
    assert transcribe(transcriber, encoded(clip(0)), extra_body={"max_completion_tokens": 1}).finish_reason == "length"


def test_a_long_recording_is_heard_whole_in_the_language_of_its_start(transcriber, whisper):
    from jax_runner.server.protocol.transcriptions import split_at_pauses

    samples = clip(1, 2.5)
    clips = split_at_pauses(samples, SAMPLE_RATE, 1)
    ids = whisper.get_tokenizer().convert_tokens_to_ids(LANGUAGES)
    choose = SamplingParams(temperature=0, max_tokens=1, allowed_token_ids=ids)
    language = LANGUAGES[ids.index(generate(whisper, with_audio(START, clips[0]), choose)[0].token_ids[0])]
    found = transcribe(transcriber, encoded(samples))
    assert (len(clips), f"<|{found.language}|>", found.usage.seconds) == (3, language, 3)
    assert found.text == offline(whisper, START + language + TASK, clips)


def test_a_recording_is_cut_in_its_pauses_and_loses_no_sample():
    from jax_runner.server.protocol.transcriptions import split_at_pauses

    samples = np.random.default_rng(0).uniform(-1, 1, 80_000)
    pauses = [27_130, 56_400]
    for start in pauses:
        samples[start : start + 250] *= 0.01
    clips = split_at_pauses(samples, 1000, 30)
    np.testing.assert_array_equal(np.concatenate(clips), samples)
    cuts = np.cumsum([len(one) for one in clips[:-1]])
    assert all(start < cut < start + 250 for start, cut in zip(pauses, cuts, strict=True))
    assert [len(split_at_pauses(samples[:length], 1000, 30)) for length in (30_000, 30_001)] == [1, 2]


def test_a_browsers_recordings_are_heard_to_their_end(transcriber):
    parts = [encoded(clip(seed, 1.2, 48_000), 48_000, "webm", is_live=True) for seed in (2, 3)]
    assert transcribe(transcriber, b"".join(parts), language="de").usage.seconds == 3


@pytest.mark.parametrize(
    ("make_file", "fields", "words"),
    [
        (lambda: b"", {}, "can't be decoded"),
        (lambda: encoded(np.full(99, np.nan)), {}, "finite"),
        (lambda: encoded(np.zeros(6 * SAMPLE_RATE), form="flac"), {}, "more than 5 seconds"),
        (None, {"response_format": "srt"}, "'srt'"),
        (None, {"timestamp_granularities": ["word", "segment"]}, "timestamp_granularities"),
        (None, {"stream": True}, "stream"),
        (None, {"language": "xx"}, "'de', 'en', 'haw'"),
        (None, {"temperature": "hot"}, "temperature"),
        (None, {"prompt": "a<|de|>"}, "plain text"),
        (None, {"prompt": "a" * 31}, "tokens in prompt"),
    ],
)
def test_bad_uploads_get_400(transcriber, make_file, fields, words):
    import openai

    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(transcriber, encoded(clip(0)) if make_file is None else make_file(), **fields)
    assert words in caught.value.body["message"]


def test_only_an_upload_is_taken(transcriber):
    path = "/v1/audio/transcriptions"
    as_form = HEADERS | {"content-type": "multipart/form-data; boundary=b"}
    named = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nclip.wav\r\n--b--\r\n'
    assert "file must be an upload" in transcriber.call(path, named, as_form)[1]["error"]["message"]
    assert transcriber.call(path, b"no form", as_form)[0] == 400
    assert transcriber.call(path, named, HEADERS | {"content-type": "multipart/form-data"})[0] == 400
    assert transcriber.call(path, {"file": "clip.wav"})[0] == 415
    assert f"only {path}" in transcriber.call("/v1/completions", {"prompt": "a"})[1]["error"]["message"]


@pytest.mark.slow
def test_whisper_tiny_transcribes_as_transformers_does():
    texts = [case["text"].strip() for case in reference.load_encoder_case(reference.WHISPER)["cases"]]
    weather, window, _ = reference.speech_clips()
    # The second sentence lies across the end of the first 30 seconds.
    long = np.concatenate([weather, np.zeros(29 * SAMPLE_RATE - len(weather), np.float32), window])
    llm = LLM(require_checkpoint(reference.WHISPER), dtype="float32", max_num_seqs=4, token_buckets=[16])
    with llm, live_server(llm) as (_, endpoint):
        found = transcribe(endpoint, encoded(window))
        assert (found.text, found.language, found.finish_reason) == (texts[1], "en", "stop")
        # The references are of other clips than its own two, so only the words are compared.
        assert re.findall(r"\w+", transcribe(endpoint, encoded(long)).text) == re.findall(r"\w+", " ".join(texts[:2]))


def test_more_cores_decode_more_uploads_at_once(whisper, monkeypatch):
    from jax_runner.engine.inputs import workers
    from jax_runner.server.protocol import transcriptions

    all_have_begun = threading.Barrier(3, timeout=PATIENCE_SECONDS)

    def decode_together(*arguments):
        all_have_begun.wait()
        return clip(2), SAMPLE_RATE

    monkeypatch.setitem(workers._THREADS, "recording", 3)  # as with six cores
    monkeypatch.setattr(transcriptions, "read_recording", decode_together)
    with live_server(whisper) as (_, endpoint), ThreadPoolExecutor(3) as clients:
        replies = clients.map(lambda data: transcribe(endpoint, data, language="en"), [b"a"] * 3)
        assert [reply.usage.seconds for reply in replies] == [1] * 3
