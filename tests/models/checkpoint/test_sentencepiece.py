"""Folders whose only vocabulary is a SentencePiece file. The expected ids come from SentencePiece itself."""

import base64
import io
import json
import random
import string

import pytest
import transformers

from jax_runner.models.checkpoint.checkpoint import Checkpoint

sentencepiece = pytest.importorskip("sentencepiece")
pytestmark = pytest.mark.oldest

TEXTS = ["go to é", "two  spaces, and    four", "a line\nand\ta tab ", "\ufb01ve \u00bd 東京"]
LLAMA = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
LLAMA |= {"remove_extra_whitespaces": False}
KINDS = {
    "llama": LLAMA,
    "no dummy space": LLAMA | {"add_dummy_prefix": False},
    "bpe with nfkc": {"model_type": "bpe"},
    "unigram": {"model_type": "unigram"},
}


def corpus():
    """Returns lines of made-up words, of which enough repeat to fill a vocabulary of 500."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7))) for _ in range(600)]
    words += ["go", "to", "it", "two", "spaces,", "and", "four", "a", "line", "tab"]
    return [" ".join(rng.choices(words, k=12)) for _ in range(300)]


def train(folder, name, kind, **settings):
    model = io.BytesIO()
    options = {"vocab_size": 500, "minloglevel": 2, "num_threads": 1} | KINDS[kind]
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(corpus()), model_writer=model, **options)
    (folder / name).write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def load_unless_too_old(folder):
    """Early versions of transformers can't convert every kind, and must then be refused."""
    try:
        return Checkpoint(folder).tokenizer()
    except ValueError as error:
        assert transformers.__version__.startswith("5.0.")
        assert "splits text otherwise than SentencePiece does" in str(error)
        return None


@pytest.mark.parametrize("name", ["tokenizer.model", "spiece.model", "sentencepiece.bpe.model"])
def test_a_file_like_llamas_loads_under_any_name(tmp_path, name):
    processor = train(tmp_path, name, "llama", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    tokenizer = Checkpoint(tmp_path).tokenizer()
    for text in TEXTS:
        assert tokenizer.encode(text) == processor.encode(text, add_bos=True)
        assert tokenizer.decode(processor.encode(text)) == text


@pytest.mark.parametrize("kind", list(KINDS)[1:])
def test_a_file_that_its_class_would_misread(tmp_path, kind):
    processor = train(tmp_path, "tokenizer.model", kind, tokenizer_class="LlamaTokenizer")
    if tokenizer := load_unless_too_old(tmp_path):
        assert [tokenizer.encode(text) for text in TEXTS] == processor.encode(TEXTS)


def test_xlm_robertas_ids_are_moved_by_one(tmp_path):
    processor = train(tmp_path, "sentencepiece.bpe.model", "unigram", tokenizer_class="XLMRobertaTokenizer")
    if tokenizer := load_unless_too_old(tmp_path):
        assert tokenizer.encode("go to it") == [0, *(token + 1 for token in processor.encode("go to it")), 2]


def test_the_settings_may_turn_off_the_first_space_and_add_tokens(tmp_path):
    added = {"500": {"content": "kernels", "special": False}}
    train(tmp_path, "tokenizer.model", "llama", add_prefix_space=False, added_tokens_decoder=added)
    tokenizer = Checkpoint(tmp_path).tokenizer()
    assert "".join(tokenizer.tokenize("go to")) == "go▁to"
    assert tokenizer.encode("kernels") == [500]


RANKS = b"".join(base64.b64encode(bytes([byte])) + b" %d\n" % byte for byte in range(256))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", RANKS, "tokenizer.model is in tiktoken's format"),
        ("qwen.tiktoken", RANKS, "no tokenizer but qwen.tiktoken; tiktoken's files"),
        ("tekken.json", b"{}", "tekken.json, which is in Mistral's own format"),
        ("tokenizer.model", b"\n\x0e\n\x05<u", "truncated or is not a SentencePiece model"),
        ("spiece.model", b"", "truncated or is not a SentencePiece model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_can_not_be_read_is_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Checkpoint(tmp_path).tokenizer()
