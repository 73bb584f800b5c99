"""Each token's own bytes, for every kind of vocabulary."""

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models

from jax_runner.engine.outputs.vocabulary import Vocabulary
from tests.engine.outputs.test_text import encode, merging_tokenizer, sentencepiece_tokenizer

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize(("build", "opening"), [(merging_tokenizer, ""), (sentencepiece_tokenizer, " ")])
def test_the_bytes_of_a_texts_tokens_add_up_to_it(build, opening):
    tokenizer = build()
    vocabulary = Vocabulary(tokenizer, 300)
    text = "a ö 🌊a日  b\n\ufffd\0\xad"
    found = [byte for token in encode(text, tokenizer) for byte in vocabulary.token_bytes(token)]
    assert bytes(found) == (opening + text).encode()


@pytest.mark.parametrize("build", [merging_tokenizer, sentencepiece_tokenizer])
def test_an_added_token_has_the_bytes_of_its_text_and_padding_has_none(build):
    tokenizer = build()
    texts = ["<café>", " <b>", "<日本>"]
    tokenizer.add_tokens([AddedToken(text, special=index == 0, normalized=False) for index, text in enumerate(texts)])
    vocabulary = Vocabulary(tokenizer, 300)
    assert [bytes(vocabulary.token_bytes(tokenizer.token_to_id(text))).decode() for text in texts] == texts
    assert vocabulary.token_bytes(299) == ()


def test_a_token_keeps_the_spaces_that_a_decoder_drops_at_the_start_of_a_text():
    pieces = ["▁", "▁▁", "▁é", "é", "▁\ufffd"]
    tokenizer = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, "é"))
    tokenizer.decoder = decoders.Metaspace()
    vocabulary = Vocabulary(tokenizer, len(pieces))
    found = [bytes(vocabulary.token_bytes(token)).decode() for token in range(len(pieces))]
    assert found == [" ", "  ", " é", "é", " \ufffd"]
