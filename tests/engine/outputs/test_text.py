import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from jax_runner import SamplingParams
from jax_runner.engine.outputs.completion import Completion
from jax_runner.engine.outputs.detokenizer import Detokenizer
from jax_runner.engine.outputs.prompt_outputs import PromptLogprobs
from jax_runner.engine.outputs.stops import StopConditions
from jax_runner.engine.outputs.text import CompletionText
from jax_runner.engine.outputs.vocabulary import Vocabulary
from jax_runner.engine.records import LogprobsArrays, SampledBatch
from jax_runner.engine.request import Request, RequestGroup
from tests.engine.scheduler.test_scheduler import interrupt_at_line
from tests.support import tiny


def merging_tokenizer():
    """Byte-level, with tokens that hold a whole character and part of the next: " \\xf0" and "a\\xe6"."""
    tokenizer = tiny.byte_tokenizer()
    merges = [("Ġ", "ð"), ("a", "æ"), ("a", "b"), ("ab", "c")]
    vocabulary = tokenizer.get_vocab() | {left + right: 258 + index for index, (left, right) in enumerate(merges)}
    tokenizer.model = models.BPE(vocabulary, merges)
    return tokenizer


def sentencepiece_tokenizer():
    """Like Llama 2's and Phi-3's: a mark for spaces, and a token per byte for unknown characters."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


BYTES, PIECES = merging_tokenizer(), sentencepiece_tokenizer()


def encode(text, tokenizer=BYTES):
    return tokenizer.encode(text, add_special_tokens=False).ids


def detokenizer(tokenizer, prompt_ids):
    return Detokenizer(Vocabulary(tokenizer, tiny.VOCAB_SIZE), prompt_ids, skip_special_tokens=True)


def new_completion(tokenizer, prompt_ids, params, max_tokens, eos_ids=()):
    vocabulary = Vocabulary(tokenizer, tiny.VOCAB_SIZE)
    stops = StopConditions(params, frozenset(eos_ids), vocabulary)
    return Completion(prompt_ids, params, max_tokens, stops, vocabulary)


def whole_characters(tokenizer, ids):
    """The text of the ids, from their bytes and without the tokenizer's decoder."""
    if tokenizer is PIECES:
        data = b"".join(bytes([i]) if i < 256 else PIECES.id_to_token(i).replace("▁", " ").encode() for i in ids)[1:]
    else:
        visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
        hidden = [byte for byte in range(256) if byte not in visible]
        data = bytes(ord(c) if ord(c) < 256 else hidden[ord(c) - 256] for i in ids for c in BYTES.id_to_token(i))
    return data.decode(errors="ignore")


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
@given(text=st.text("ab é東😀", min_size=1, max_size=14))
def test_only_new_whole_characters_come_wherever_the_prompt_ends(tokenizer, text):
    ids = encode(text, tokenizer)
    for cut in range(1, len(ids)):
        expected = text.removeprefix(whole_characters(tokenizer, ids[:cut]))
        stream = detokenizer(tokenizer, ids[:cut])
        assert "".join(stream.add([token]) for token in ids[cut:]) == expected


@pytest.mark.oldest
@given(st.lists(st.sampled_from([0x80, 0xE6, 0x9D, 0xB1, 0x41, 256, 258, 259]), max_size=12))
def test_invalid_bytes_never_raise_or_swallow_later_text(noise):
    stream = detokenizer(PIECES, encode("a", PIECES))
    assert "".join(stream.add([token]) for token in [*noise, *encode("ab", PIECES)]).endswith(" ab")


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
@settings(max_examples=300)
@given(st.text("ab é東😀", min_size=2, max_size=14), st.data())
def test_text_does_not_depend_on_how_often_it_is_read(tokenizer, text, data):
    ids = encode(text, tokenizer)
    start, end, read_at = (data.draw(st.integers(1, len(ids))) for _ in range(3))
    outputs = []
    for reads in (range(99), [read_at], []):
        completion = new_completion(tokenizer, ids[:start], SamplingParams(), max(end - start, 1))
        for count, token in enumerate(ids[start:end]):
            completion.add(token, None, 0)
            if count in reads:
                completion.output()
        outputs.append(completion.output())
    assert outputs[0] == outputs[1] == outputs[2]


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
@settings(max_examples=300)
@given(
    st.text("ab 東😀", min_size=1, max_size=12),
    st.lists(st.text("ab東😀", min_size=1, max_size=3), max_size=2),
    st.booleans(),
)
def test_deltas_add_up_and_never_show_part_of_a_stop_string(tokenizer, text, stops, include):
    prompt, ids = encode("Q:", tokenizer), encode("Q:" + text, tokenizer)
    params, tokens = SamplingParams(stop=stops, include_stop_str_in_output=include), ids[len(prompt) :]
    completion = new_completion(tokenizer, prompt, params, len(tokens))
    group, deltas = RequestGroup(None, [Request("id", prompt, params, None, completion)]), []
    while completion.finish_reason is None:
        completion.add(tokens[len(deltas)], None, 0)
        deltas += group.delta().outputs
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    expected = text[: min(ends)[not include]] if ends else text
    assert "".join(delta.text for delta in deltas) == completion.output().text == expected
    assert [delta.token_ids for delta in deltas] == [[token] for token in completion.token_ids]
    assert not group.delta().outputs


def complete(tokens, max_tokens=99, **params):
    completion = new_completion(BYTES, encode("Q:"), SamplingParams(**params), max_tokens, [tiny.EOS])
    for token in tokens:
        if completion.finish_reason is None:
            completion.add(token, None, 0)
    return completion.output()


@pytest.mark.parametrize(
    ("text", "params", "expected"),
    [
        ("x</s>y", {}, ("x", 2, "stop", None)),
        ("x</s>y", {"ignore_eos": True}, ("xy", 3, None, None)),
        ("x</s>y", {"ignore_eos": True, "skip_special_tokens": False}, ("x</s>y", 3, None, None)),
        ("x</s>y", {"ignore_eos": True, "stop_token_ids": [tiny.EOS]}, ("x", 2, "stop", tiny.EOS)),
        ("xyz", {"stop_token_ids": encode("y")}, ("x", 2, "stop", encode("y")[0])),
        ("xyz", {"max_tokens": 2}, ("xy", 2, "length", None)),
        ("x</s>", {"max_tokens": 2}, ("x", 2, "stop", None)),
        ("x 😀", {"max_tokens": 3}, ("x ", 3, "length", None)),
        ("x😀yz", {"stop": "😀y"}, ("x", 6, "stop", "😀y")),
        ("x😀yz", {"stop": "😀y", "include_stop_str_in_output": True}, ("x😀y", 6, "stop", "😀y")),
        ("xyz", {"stop": "yz", "max_tokens": 3}, ("x", 3, "stop", "yz")),
        ("xabcd", {"stop": ["xabc", "b"]}, ("xa", 2, "stop", "b")),  # one token completes both; b is first
        ("xyxyz", {"stop": "y", "min_tokens": 2}, ("xyx", 4, "stop", "y")),
        ("xyz", {"stop": ":x"}, ("xy", 3, None, None)),  # the prompt's text doesn't count, and z may start a stop
        ("x<s>y", {"stop": "<s>"}, ("x", 2, "stop", "<s>")),
        ("x<s>y", {"stop": "<s>", "include_stop_str_in_output": True}, ("x", 2, "stop", "<s>")),
        ("x</s>y", {"stop": "</s>", "ignore_eos": True}, ("x", 2, "stop", "</s>")),
        ("wx<s>yz", {"stop": "x<s>y"}, ("w", 4, "stop", "x<s>y")),
        ("wx<s>yz", {"stop": "x<s>y", "include_stop_str_in_output": True}, ("wxy", 4, "stop", "x<s>y")),
        ("x<s>y<s>z", {"stop": "<s>", "min_tokens": 2}, ("xy", 4, "stop", "<s>")),
        ("wx<s>yz", {"stop": "xy"}, ("w", 4, "stop", "xy")),  # it is in the text that the caller gets
        ("x<s>y", {"stop": ["s", "<"]}, ("xy", 3, None, None)),  # and these are not
    ],
)
@pytest.mark.oldest
def test_endings(text, params, expected):
    output = complete(encode(text), **params)
    assert (output.text, len(output.token_ids), output.finish_reason, output.stop_reason) == expected


def test_a_decoded_token_keeps_its_space():
    vocabulary = Vocabulary(PIECES, tiny.VOCAB_SIZE)
    assert [vocabulary.decode_token(token, []) for token in (257, 259)] == ["a", " a"]


def until_stop(pieces, stops, params):
    """The text, the number of tokens and the stop string, by trying every string at every character."""
    characters = [
        (character, count, params.skip_special_tokens and piece == "<s>")
        for count, piece in enumerate(pieces, 1)
        for character in piece
    ]

    def shown(end):
        return "".join(character for character, _, is_skipped in characters[:end] if not is_skipped)

    for end, (_, count, is_skipped) in enumerate(characters, 1):
        whole = "".join(character for character, _, _ in characters[:end])
        found = [(shown(end - len(stop)), stop) for stop in stops if "<s>" in stop and whole.endswith(stop)]
        if not is_skipped:
            found += [(shown(end)[: -len(stop)], stop) for stop in stops if shown(end).endswith(stop)]
        if found and count > params.min_tokens:
            before = min(text for text, _ in found)
            text = shown(end) if params.include_stop_str_in_output else before
            return text, count, {stop for text, stop in found if text == before}
    return shown(len(characters)), len(pieces), {None}


@pytest.mark.oldest
def test_stop_strings_among_special_tokens_agree_with_a_plain_search():
    rng = random.Random(0)
    for _ in range(1500):
        pieces = rng.choices(["a", "b", "ab", "abc", "<s>", "<s>"], k=rng.randint(1, 12))
        parts = ["a", "b", "c", "ab", "<s>", "<s>", "<", ">"]
        stops = ["".join(rng.choices(parts, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 4))]
        flags = {name: rng.random() < 0.6 for name in ("skip_special_tokens", "include_stop_str_in_output")}
        params = SamplingParams(stop=stops, min_tokens=rng.choice([0, 0, 3]), **flags)
        completion = new_completion(BYTES, encode("Q:"), params, len(pieces))
        group = RequestGroup(None, [Request("id", [], params, None, completion)])
        streamed = ""
        while completion.finish_reason is None:
            completion.add(BYTES.token_to_id(pieces[len(completion.token_ids)]), None, 0)
            if rng.random() < 0.2:
                completion.repair()
            streamed += group.delta().outputs[0].text
        text, num_tokens, reasons = until_stop(pieces, stops, params)
        output = completion.output()
        assert (output.text, streamed, len(output.token_ids)) == (text, text, num_tokens), (pieces, params)
        assert output.stop_reason in reasons


def test_an_interrupt_at_any_line_keeps_the_search_for_stop_strings_right():
    tokens = encode("xx<s>x<s>xyz")
    for line in itertools.count():
        completion = new_completion(BYTES, encode("Q:"), SamplingParams(stop=["x<s>xy", "xxx!"]), 99)

        def run(completion=completion):
            while completion.finish_reason is None:
                completion.add(tokens[len(completion.token_ids)], None, 0)

        if not interrupt_at_line(line, run):
            break
        completion.repair()
        run()
        assert (completion.output().text, completion.output().stop_reason) == ("xx", "x<s>xy")
    assert line > 100


@pytest.mark.parametrize("is_read", [False, True])
def test_a_failure_keeps_the_whole_characters_however_the_text_was_read(is_read):
    completion = new_completion(BYTES, encode("Q:"), SamplingParams(), 99)
    for token in encode("x 😀")[:2]:  # the second is a space and one byte
        completion.add(token, None, 0)
    if is_read:
        completion.output()
    completion.fail("broken")
    assert (completion.output().text, completion.output().finish_reason) == ("x ", "error")


@pytest.mark.oldest
def test_long_runs_of_broken_characters_read_as_the_tokenizer_decodes_them():
    rng = random.Random(0)
    pool = [*encode("東😀é"), 258, 259, tiny.BOS, tiny.VOCAB_SIZE - 1]
    for _ in range(200):
        ids = [token for _ in range(3) for token in rng.choices(rng.sample(pool, 3), k=rng.randint(1, 60))]
        stream = detokenizer(BYTES, encode("Q:"))
        cut = rng.randrange(len(ids))
        assert stream.add(ids[:cut]) + stream.add(ids[cut:]) + stream.flush() == BYTES.decode(ids).rstrip("\ufffd")
    ids = [0x80] * 50 + [0x41] * 50 + encode("ab", PIECES)
    assert detokenizer(PIECES, encode("a", PIECES)).add(ids) == PIECES.decode(ids)


def logprobs_with(alternatives):
    """For as many positions as there are alternatives, one at each."""
    count = len(alternatives)
    return LogprobsArrays(np.zeros(count), np.full(count, 2), np.array(alternatives)[:, None], np.zeros((count, 1)))


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
@pytest.mark.oldest
def test_a_split_character_belongs_to_the_token_that_completes_it(tokenizer):
    prompt = encode("b", tokenizer)
    tokens = encode("b€€é😀b", tokenizer)[len(prompt) :]
    expected = ["", "", "€", "", "", "€", "", "é", "", "", "", "😀", "b"]
    other = encode("₭", tokenizer)[-1]  # it differs from the euro in its last byte
    expected_others = ["", "", "₭", "", "", "₭", "", "í", "", "", "", "😭", ""]
    arrays = logprobs_with([other] * len(tokens))

    completion = new_completion(tokenizer, prompt, SamplingParams(logprobs=1), 99)
    for index, token in enumerate(tokens):
        completion.add(token, arrays, index)
    scored = PromptLogprobs(prompt[-1:] + tokens, 1, Vocabulary(tokenizer, tiny.VOCAB_SIZE))
    for chunk in (range(2), range(2, len(tokens))):  # the first ends inside a character
        scored.take(SampledBatch([], None, arrays, {}), chunk.start, chunk)
    for entries in (completion.logprobs, scored.entries):
        assert [entry[token].decoded_token for entry, token in zip(entries, tokens, strict=True)] == expected
        assert [entry[other].decoded_token for entry in entries] == expected_others


@given(st.text("ab é東😀", max_size=14))
def test_decoded_tokens_add_up_to_the_text_where_a_token_holds_part_of_the_next_character(text):
    vocabulary = Vocabulary(BYTES, tiny.VOCAB_SIZE)
    ids = encode(text)
    assert "".join(vocabulary.decode_token(token, ids[:index]) for index, token in enumerate(ids)) == text


@pytest.mark.parametrize("group_size", [1, 4])
@pytest.mark.parametrize(("spaces", "expected"), [(True, " <a> <b> x <a>"), (False, " <a><b> x <a>")])
def test_spaces_between_special_tokens(spaces, expected, group_size):
    tokenizer = Tokenizer(models.WordLevel({"x": 0}, "x"))  # with no decoder, spaces join all tokens
    tokenizer.add_special_tokens(["<a>", "<b>"])
    vocabulary = Vocabulary(tokenizer, 3)
    params = SamplingParams(skip_special_tokens=False, spaces_between_special_tokens=spaces)
    text = CompletionText(vocabulary, [0], params, StopConditions(params, frozenset(), vocabulary))
    for group in itertools.batched([1, 2, 0, 1], group_size):
        text.add(list(group), may_stop=True)
    assert text.characters[: text.length] == expected
