"""A caller's use of the tokenizer doesn't reach the engine's prompts, but lasting changes to it do."""

import pytest
from tokenizers import processors

from jax_runner import SamplingParams
from jax_runner.engine.inputs import private_tokenizer
from jax_runner.engine.inputs.tokenization import Tokenization
from jax_runner.engine.pooling.pairs import PairReader
from tests.engine.test_limits import input_processor
from tests.support import tiny

pytestmark = pytest.mark.oldest

TEXT = "High tide</s> is at noon"
CALLS = [
    {"truncation": True, "max_length": 3},
    {"padding": "max_length", "max_length": 64},
    {"split_special_tokens": True},
]


def prompt_ids(processor, text=TEXT):
    [group] = processor.process(text, SamplingParams())
    return group.requests[0].prompt_ids


@pytest.mark.parametrize("options", CALLS)
def test_a_call_in_the_middle_of_encoding_changes_no_prompt(monkeypatch, options):
    processor = input_processor()
    callers = processor.tokenizer
    callers.pad_token = "</s>"
    set_options = type(callers).set_truncation_and_padding

    def set_options_and_switch_threads(self, **own):
        set_options(self, **own)
        with monkeypatch.context() as other_thread:
            other_thread.setattr(type(callers), "set_truncation_and_padding", set_options)
            callers("a", **options)

    monkeypatch.setattr(type(callers), "set_truncation_and_padding", set_options_and_switch_threads)
    assert prompt_ids(processor) == tiny.byte_tokenizer().encode(TEXT).ids


@pytest.mark.parametrize("options", CALLS)
def test_what_a_call_leaves_behind_changes_no_pair_and_stays_the_callers(options):
    backend = tiny.byte_tokenizer()
    special = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A </s> $B </s>", special)
    expected = backend.encode(TEXT, "b").ids
    processor = input_processor(backend)
    callers = processor.tokenizer
    callers.pad_token = "</s>"
    own_ids = callers(TEXT, **options).input_ids
    assert PairReader(processor.reader).read(0, TEXT, "b", Tokenization()).token_ids == expected
    assert callers.backend_tokenizer.encode(TEXT).ids == own_ids


@pytest.mark.parametrize("few_added_tokens", [0, 512])
def test_lasting_changes_are_followed(monkeypatch, few_added_tokens):
    monkeypatch.setattr(private_tokenizer, "_FEW_ADDED_TOKENS", few_added_tokens)
    processor = input_processor()
    callers = processor.tokenizer
    callers.bos_token = "<s>"
    assert prompt_ids(processor, "noon") == callers.encode("noon")
    first_copy = processor.reader.tokenizer
    assert processor.reader.tokenizer is first_copy
    callers.add_tokens(["noon"])
    assert prompt_ids(processor, "noon") == [tiny.BOS, 258]
    callers.add_bos_token = False
    assert prompt_ids(processor, "noon") == [258]
