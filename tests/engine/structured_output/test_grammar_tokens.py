"""Which tokens a grammar takes for text, by its masks alone."""

import sys

import numpy as np
import pytest
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from jax_runner import StructuredOutputsParams
from jax_runner.engine.structured_output.grammars import GrammarCompiler, GrammarMatcher
from tests.engine.outputs.test_text import sentencepiece_tokenizer
from tests.support import tiny

pytestmark = pytest.mark.oldest


class Grammars:
    def __init__(self, tokenizer):
        tokenizer.add_special_tokens(["<s>", "</s>", "<|tool|>"])
        tokenizer.add_tokens([AddedToken(tag, normalized=False, rstrip=True) for tag in ("<think>", "</think>")])
        tokenizer.add_tokens([AddedToken("<end>", normalized=False)])  # not special, though it ends a sequence
        self.tokenizer = tokenizer
        self.id = tokenizer.token_to_id
        eos_ids = frozenset([self.id("</s>"), self.id("<end>")])
        self._compiler = GrammarCompiler(PreTrainedTokenizerFast(tokenizer_object=tokenizer), tiny.VOCAB_SIZE, eos_ids)

    def start(self, **structure):
        return GrammarMatcher(self._compiler.compile(StructuredOutputsParams(**structure)))

    def only_text(self, **structure):
        """The tokens of a grammar that allows one text, and that text."""
        matcher = self.start(**structure)
        ids = [self.id("a")]  # so that no opening space is dropped
        while self.id("</s>") not in (options := allowed(matcher)):
            ids.append(max(options))
            assert matcher.accept(ids[-1]), matcher.error
        return ids[1:], self.tokenizer.decode(ids)[1:]


def allowed(matcher):
    [mask] = matcher.masks([])
    return set(np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist())


@pytest.fixture(scope="module", params=[tiny.byte_tokenizer, sentencepiece_tokenizer], ids=["bytes", "pieces"])
def grammars(request):
    return Grammars(request.param())


def every_kind(text):
    """Grammars that allow only this text, which has no character that needs escaping but the bar and the slash."""
    pattern = text.replace("|", r"\|").replace("/", r"\/")
    return [
        {"choice": [text]},
        {"regex": pattern},
        {"grammar": f'start: "{text}" // <think>'},
        {"grammar": f"start: /{pattern}/ # </think>"},
        {"grammar": f'root ::= "{text}"'},
    ]


@pytest.mark.parametrize("structure", every_kind("<think> a</think>b"))
def test_an_added_token_is_text(grammars, structure):
    ids, text = grammars.only_text(**structure)
    assert text == "<think> a</think>b"
    assert {grammars.id("<think>"), grammars.id("</think>")} <= set(ids)


def test_an_added_token_is_text_in_json(grammars):
    assert grammars.only_text(json={"const": ["<think>", "<s>"]})[1] == '["<think>", "<s>"]'


@pytest.mark.parametrize("structure", every_kind("a<s>b</s><|tool|><end>a"))
def test_text_that_spells_a_special_token_gets_ordinary_ones(grammars, structure):
    ids, text = grammars.only_text(**structure)
    assert text == "a<s>b</s><|tool|><end>a"
    assert grammars.id("<end>") not in ids


def test_free_text_allows_added_tokens_and_no_special_or_unknown_one(grammars):
    beyond_bytes = {token for token in allowed(grammars.start(regex=".+")) if token >= grammars.id("<s>")}
    assert beyond_bytes == {grammars.id("<think>"), grammars.id("</think>")}


@pytest.mark.parametrize("reference", ["</think>", "<[{id}]>", "<[{id}-{id}]>"])
def test_a_token_that_lark_names_ends_the_free_text_before_it(grammars, reference):
    reference = reference.format(id=grammars.id("</think>"))
    matcher = grammars.start(grammar=f'start: <think> /.*/ {reference} <|tool|> "<think>"')
    assert allowed(matcher) == {grammars.id("<think>")}
    for piece in ("<think>", "a", "</think>"):
        assert grammars.id(piece) in allowed(matcher) and matcher.accept(grammars.id(piece))
    assert allowed(matcher) == {grammars.id("<|tool|>")}


def test_one_grammar_may_name_one_tag_and_spell_another(grammars):
    ids, _ = grammars.only_text(grammar='start: <think> "</think>" <|tool|>')
    assert ids == [grammars.id(tag) for tag in ("<think>", "</think>", "<|tool|>")]


def test_llguidance_runs_no_python_in_which_it_would_swallow_an_interrupt(grammars):
    matcher = grammars.start(regex="[ab]forced text")
    matcher.accept(grammars.id("a"))
    files = set()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        matcher.masks([])
    finally:
        sys.setprofile(None)
    assert files == {__file__, GrammarMatcher.masks.__code__.co_filename}
