"""A kind of model's inputs join the engine at one place."""

import types

import pytest

from jax_runner import SamplingParams
from jax_runner.engine.inputs import prompts
from jax_runner.engine.inputs.input_processor import InputProcessor
from jax_runner.engine.inputs.model_inputs import ModelInputs, TokenTypeInputs
from jax_runner.engine.inputs.tokenization import Tokenization
from jax_runner.engine.records import Limits
from jax_runner.engine.scheduler.scheduler import Scheduler

PLACEHOLDER = 9


class ImageInputs(ModelInputs):
    def with_start(self, token_ids):
        return [PLACEHOLDER, *token_ids]

    def read_media(self, name, media):
        return types.SimpleNamespace(key=media["image"], modality="image")


def processor_of(model_inputs):
    sizes = {"vocab_size": 10, "max_model_len": 32, "max_logprobs": 0}
    return InputProcessor(tokenizer=None, eos_ids=frozenset(), seed=0, model_inputs=model_inputs, **sizes)


def test_new_media_reach_the_runner_and_the_prefix_key(monkeypatch):
    monkeypatch.setattr(prompts, "MODALITIES", ("audio", "image"))
    given = [{"prompt_token_ids": [1] * 8, "multi_modal_data": {"image": key}} for key in (b"cat", b"dog", b"cat")]
    sizes = {"max_model_len": 32, "max_num_seqs": 3, "max_num_batched_tokens": 32, "page_size": 4, "num_blocks": 32}
    limits = Limits(**sizes, max_logprobs=0, encoder_len=4, max_num_encodes=3)
    scheduler = Scheduler(limits, prefix_caching=True, long_threshold=None, token_budget=lambda *counts: 32)
    for group in processor_of(ImageInputs()).process(given, SamplingParams()):
        scheduler.add(group.requests[0])
    admissions = scheduler.schedule().batch.admissions
    assert [one.token_ids[0] for one in admissions] == [PLACEHOLDER] * 3
    assert [one.input_to_encode and one.input_to_encode.key for one in admissions] == [b"cat", b"dog", None]
    assert [one.num_computed for one in admissions] == [0, 0, 8]
    with pytest.raises(ValueError, match="prompt 0 has image, and this model has no encoder for it"):
        processor_of(ModelInputs()).process(given, SamplingParams())


def test_only_a_model_with_token_types_takes_a_second_text():
    pair = {"prompt_token_ids": [1, 2, 3], "token_type_ids": [0, 0, 1]}
    assert processor_of(TokenTypeInputs()).reader.read_all(pair, Tokenization())[0].first_text_len == 2
    with pytest.raises(ValueError, match="this model has no other type"):
        processor_of(ModelInputs()).reader.read_all(pair, Tokenization())
