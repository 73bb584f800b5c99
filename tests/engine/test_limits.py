"""Input past a limit is refused cheaply, and the cost of input below it is linear. Work is counted, and never timed."""

import contextlib
import math
import sys
import tracemalloc
import unicodedata

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerFast

from jax_runner import SamplingParams
from jax_runner.engine.inputs.input_processor import InputProcessor
from tests.engine.outputs.test_text import BYTES, PIECES, encode, new_completion, sentencepiece_tokenizer
from tests.support import tiny

HUGE = 50_000_000
MEGABYTE = 1 << 20


def input_processor(tokenizer=None, max_model_len=256):
    return InputProcessor(
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=tokenizer or tiny.byte_tokenizer()),
        vocab_size=tiny.VOCAB_SIZE,
        eos_ids=frozenset([tiny.EOS]),
        max_model_len=max_model_len,
        max_logprobs=5,
        seed=0,
    )


@contextlib.contextmanager
def memory_under(limit):
    tracemalloc.start()
    try:
        yield
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < limit


def count_lines(function):
    """Those that it runs in the engine."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if frame.f_globals["__name__"].startswith("jax_runner.") else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def tokenized_lengths(processor, monkeypatch):
    """A list that gets the length of each text that is tokenized."""
    lengths = []
    tokenize = processor.tokenizer.encode

    def counted(text, **options):
        lengths.append(len(text))
        assert len(text) < MEGABYTE
        return tokenize(text, **options)

    monkeypatch.setattr(processor.tokenizer, "encode", counted)
    return lengths


def bytes_with(added=(), without=None, **components):
    tokenizer = tiny.byte_tokenizer()
    if without is not None:
        vocabulary = tokenizer.get_vocab()
        vocabulary["?!"] = vocabulary.pop(without)
        tokenizer.model = models.BPE(vocabulary, [])
    tokenizer.add_tokens(list(added))
    for name, component in components.items():
        setattr(tokenizer, name, component)
    return tokenizer


def fusing_unknowns():
    return Tokenizer(models.BPE({"a": 0, "?": 1}, [], unk_token="?", fuse_unk=True))


@pytest.mark.parametrize(
    ("tokenizer", "bound"),
    [
        (bytes_with(), "1,024"),  # 256 times the length of </s>
        (sentencepiece_tokenizer(), "1,536"),  # of <0x00>
        (bytes_with(normalizer=normalizers.NFC()), "4,096"),
        (bytes_with([AddedToken("<e>", lstrip=True, rstrip=True)]), "1,024"),
        (bytes_with(without="Ą"), "1,024"),
    ],
)
@pytest.mark.oldest
def test_a_huge_text_is_refused_by_its_length_alone(tokenizer, bound, monkeypatch):
    processor = input_processor(tokenizer)
    lengths = tokenized_lengths(processor, monkeypatch)
    text = " " * HUGE
    message = f"prompt 0 has 50,000,000 characters, and at most {bound} can fit within max_model_len=256"
    with memory_under(MEGABYTE), pytest.raises(ValueError, match=message):
        processor.process(text, SamplingParams())
    assert lengths == []


def test_a_huge_bad_word_is_refused_too(monkeypatch):
    processor = input_processor()
    lengths = tokenized_lengths(processor, monkeypatch)
    with pytest.raises(ValueError, match="one of bad_words has 2,000,001 characters"):
        processor.process([1], SamplingParams(bad_words=["a" * 2_000_000]))
    with pytest.raises(ValueError, match="the limit is 1024"):
        processor.process([1], SamplingParams(bad_words=[f"word {number}" for number in range(10_000)]))
    assert len(lengths) < 1000


@pytest.mark.parametrize("tokenizer", [bytes_with(["x" * 128]), fusing_unknowns()], ids=["long tokens", "no bound"])
def test_under_the_bound_tokenizing_stops_once_there_are_far_too_many_tokens(tokenizer, monkeypatch):
    processor = input_processor(tokenizer, max_model_len=40_000)
    lengths = tokenized_lengths(processor, monkeypatch)
    with pytest.raises(ValueError, match=r"5,000,000 characters and over [\d,]+ tokens.*max_model_len=40000"):
        processor.process("a" * 5_000_000, SamplingParams())
    assert lengths == [65_536] * 2


RUN = 140_000
COMPOSED = "\u1f82" * 300
SPLIT_AT_SPACES = pre_tokenizers.Sequence([pre_tokenizers.Split(" ", "removed"), pre_tokenizers.ByteLevel(False)])
FITTING = {
    "long tokens": (bytes_with(["x" * 1000]), "x" * 254_000),
    "composed": (
        bytes_with([COMPOSED], normalizer=normalizers.NFC()),
        unicodedata.normalize("NFD", COMPOSED) * 100,
    ),
    "space after": (bytes_with([AddedToken("<e>", rstrip=True)]), "<e>" + " " * RUN + "a"),
    "space before": (bytes_with([AddedToken("<e>", lstrip=True)]), "a" + "\n" * RUN + "<e>"),
    "fused": (fusing_unknowns(), "a" + "b" * RUN),
    "a missing byte": (bytes_with(without="Ą"), "a" + "\x04" * RUN),
    "replaced": (bytes_with(normalizer=normalizers.Replace("b" * 1024, "b")), "b" * 1024 * 200),
    "collapsed": (bytes_with(normalizer=normalizers.Replace(Regex(" +"), " ")), "a" + " " * RUN),
    "stripped": (bytes_with(normalizer=normalizers.Strip()), " " * RUN + "a"),
    "split": (bytes_with(pre_tokenizer=SPLIT_AT_SPACES), "a" + " " * RUN),
}


@pytest.mark.parametrize("name", FITTING)
@pytest.mark.oldest
def test_no_prompt_that_fits_is_refused(name):
    tokenizer, text = FITTING[name]
    [group] = input_processor(tokenizer).process(text, SamplingParams())
    assert group.requests[0].prompt_ids == tokenizer.encode(text).ids


@pytest.mark.parametrize(
    "make",
    [
        lambda: [1] * 2_000_000,
        lambda: {"prompt_token_ids": (1,) * 2_000_000},
        lambda: range(10**30),
        lambda: np.broadcast_to(1, HUGE),
        lambda: np.broadcast_to(1, (2, HUGE)),
        lambda: [{"prompt_token_ids": np.broadcast_to(1, HUGE)}],
    ],
)
def test_too_many_ids_are_refused_before_they_are_copied(make):
    processor = input_processor()
    prompts = make()
    with memory_under(MEGABYTE), pytest.raises(ValueError, match=r"prompt 0 has \d+ tokens, and at most 255"):
        processor.process(prompts, SamplingParams())


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("stop", lambda: ["a"] * 2_000_000, "2,000,000 entries; the limit is 1,048,576"),
        ("stop_token_ids", lambda: range(10**30), "the limit is 1,048,576"),
        ("allowed_token_ids", lambda: np.broadcast_to(1, HUGE), "the limit is 1,048,576"),
        ("structured_outputs", lambda: {"json": {"enum": ["a" * 100_000] * 10_000}}, "the limit is 1,048,576"),
        ("structured_outputs", lambda: {"regex": "a" * HUGE}, "the limit is 1,048,576"),
        ("bad_words", lambda: "a" * HUGE, "must be a list"),
        ("temperature", lambda: ["a" * 100_000] * 10_000, "must be a number"),
        ("temperature", lambda: 10**400, "must fit in a float"),
        ("top_k", lambda: b"a" * HUGE, "must be an integer"),
        ("seed", lambda: 10**5000, "seed must be between"),
        ("logprobs", lambda: 10**5000, "logprobs must be at most"),
        ("stop_token_ids", lambda: [10**5000], "stop_token_ids has the id"),
    ],
)
def test_a_huge_parameter_gets_a_short_message_at_little_cost(name, make, message):
    processor = input_processor()
    processor.process([1], SamplingParams(structured_outputs={"regex": "a"}))  # it imports llguidance
    value = make()
    with memory_under(8 * MEGABYTE), pytest.raises((ValueError, TypeError), match=message) as caught:
        processor.process([1], SamplingParams(**{name: value}))
    assert len(str(caught.value)) < 200


def test_requests_share_one_copy_of_long_lists():
    processor = input_processor()
    lists = {"stop": [f"stop {number}" for number in range(1000)], "stop_token_ids": range(tiny.VOCAB_SIZE)}
    processor.process([1], SamplingParams(**lists))
    with memory_under(300_000):  # a copy of the stop strings takes 8 kB, and a set of the ids as much
        groups = [processor.process_one("id", [1], SamplingParams(seed=seed, **lists), None) for seed in range(30)]
        groups += processor.process([1], SamplingParams(n=100, **lists))


def test_parameters_that_change_between_requests_are_followed():
    processor = input_processor()
    params = SamplingParams(logit_bias={5: 1.0})
    [first] = processor.process([1], params)
    params.logit_bias[5] = -math.inf
    params.logit_bias[6] = -1e9
    [second] = processor.process([1], params)
    assert [group.requests[0].processors.rules.bias for group in (first, second)] == [{5: 1}, {5: -math.inf, 6: -100}]
    with pytest.raises(ValueError, match="leave no token"):
        processor.process([1], SamplingParams(logit_bias={5: -math.inf}, allowed_token_ids=[5]))


class CountingTokenizer:
    """It counts the tokens that are decoded, also by a stream."""

    def __init__(self, tokenizer):
        self.inner = tokenizer
        self.num_decoded = 0

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def decode(self, ids, **options):
        self.num_decoded += len(ids)
        return self.inner.decode(ids, **options)


class CountingStream:
    """A stream decodes all that it has been given since its last piece."""

    def __init__(self, ids=(), skip_special_tokens=False):
        self._inner = DecodeStream(list(ids), skip_special_tokens)
        self._num_held = len(ids)

    def step(self, tokenizer, ids):
        self._num_held += len(ids)
        tokenizer.num_decoded += self._num_held
        piece = self._inner.step(tokenizer.inner, ids)
        if piece:
            self._num_held = 0
        return piece


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("tokenizer", "pattern"),
    [
        (BYTES, encode("€")[1:2]),
        (BYTES, encode("a東")[:1]),  # a letter and the start of a character
        (BYTES, encode("\ufffd")),
        (BYTES, [tiny.BOS]),
        (BYTES, [tiny.VOCAB_SIZE - 1]),  # unknown to the tokenizer
        (PIECES, [0x80]),
        (PIECES, [0xE6, 0x41]),
    ],
)
def test_tokens_that_give_no_text_are_decoded_a_fixed_number_of_times(tokenizer, pattern, is_streamed, monkeypatch):
    monkeypatch.setattr("jax_runner.engine.outputs.detokenizer.DecodeStream", CountingStream)
    counts = []
    for length in (200, 2000):
        counting = CountingTokenizer(tokenizer)
        completion = new_completion(counting, encode("a", tokenizer), SamplingParams(), math.inf)
        for token in pattern * length:
            completion.add(token, None, 0)
            if is_streamed:
                completion.lazy_output(0)
        completion.output()
        counts.append(counting.num_decoded)
    assert counts[1] < 12 * counts[0]


def test_a_token_costs_the_same_with_ten_thousand_stop_strings():
    tokens = encode("stop 12 stop 345 " * 20)

    def cost(num_stops):
        params = SamplingParams(stop=[f"stop {number}!" for number in range(num_stops)])
        completion = new_completion(BYTES, encode("Q:"), params, 999)
        return count_lines(lambda: [completion.add(token, None, 0) for token in tokens])

    assert cost(10_000) < 1.1 * cost(10)


def test_a_long_stop_string_that_nearly_matches_is_linear():
    def cost(length):
        completion = new_completion(BYTES, encode("Q:"), SamplingParams(stop="x" * length + "y"), math.inf)
        count = count_lines(lambda: [completion.add(token, None, 0) for token in encode("x" * 2 * length + "zx")])
        assert completion.finish_reason is None
        return count

    assert cost(1000) < 11 * cost(100)


def test_a_token_copies_none_of_a_long_text():
    completion = new_completion(BYTES, encode("Q:"), SamplingParams(), math.inf)
    text = "0123456789" * 10_000
    completion.token_ids += encode(text)
    kept = completion.lazy_output(0)
    for character, limit in zip("xyz", (math.inf, 10_000, 10_000), strict=True):  # the first may grow a list
        with memory_under(limit):
            completion.add(*encode(character), None, 0)
            latest = completion.lazy_output(0)
            delta = completion.output(0, len(text), len(text))
    assert (kept.text, latest.text, delta.text) == (text, text + "xyz", "xyz")
