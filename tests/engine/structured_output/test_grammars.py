"""Structured output."""

import json
import re

import pytest

from jax_runner import SamplingParams, StructuredOutputsParams
from tests import reference
from tests.runner.test_drafts import NGRAM
from tests.support import tiny
from tests.support.helpers import as_prompt, assert_idle, generate, greedy

CASES = reference.load("llama")
INTEGER, FLAG = {"type": "integer", "minimum": 0, "maximum": 120}, {"type": "boolean"}
WORD = {"type": "string", "maxLength": 24}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = {
    "a person": record(name={"type": "string"}, age={"type": "integer"}),
    "a review": record(
        sentiment={"enum": ["positive", "negative", "neutral"]}, stars={"type": "number", "minimum": 1, "maximum": 5}
    ),
    "some fruits": {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 4},
    "an address": record(street=WORD, city=record(name=WORD, code={"type": "string", "pattern": "^[0-9]{5}$"})),
    "an event": record(title=WORD, date={"type": "string", "format": "date"}, public=FLAG),
    "a measurement": {"anyOf": [record(celsius=INTEGER), record(error=WORD), {"type": "null"}]},
    "a point": {"type": "array", "prefixItems": [INTEGER, INTEGER, WORD], "items": False, "minItems": 3},
    "a tool call": record(tool={"const": "search"}, arguments=record(query={"type": "string"}, limit=INTEGER)),
    "a linked list": {
        "$ref": "#/$defs/node",
        "$defs": {"node": record(value=INTEGER, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
    },
    "some settings": record(theme={"enum": ["dark", "light"]}, sound=FLAG, size=INTEGER) | {"required": ["theme"]},
}
CHECKS = [
    ({"json": record(ok=FLAG, age=INTEGER)}, r'\{"ok": (true|false), "age": \d{1,3}\}'),
    ({"json": '{"enum": [1, "é"]}'}, '1|"é"'),
    ({"regex": r"(ab){9}\d{2}[x-z]{3}"}, r"(ab){9}\d{2}[x-z]{3}"),
    ({"choice": ["a.b", 'say "no"', "東京😀"]}, 'a\\.b|say "no"|東京😀'),
    ({"grammar": 'start: "(" NUMBER "+" NUMBER ")"\nNUMBER: /[0-9]{1,2}/'}, r"\(\d\d?\+\d\d?\)"),
    ({"grammar": 'root ::= "SELECT " ("x" | "y")'}, "SELECT [xy]"),
]


def structured(structure, **settings):
    return SamplingParams(
        **{"max_tokens": 40, "seed": 0} | settings, structured_outputs=StructuredOutputsParams(**structure)
    )


def assert_structured_beside_free(llm):
    """Returns the constrained outputs."""
    params = [one for structure, _ in CHECKS for one in (structured(structure), greedy())]
    outputs = generate(llm, [as_prompt(case) for case in CASES[2:8] for _ in range(2)], params)
    for (_, pattern), case, ruled, free in zip(CHECKS, CASES[2:8], outputs[::2], outputs[1::2], strict=True):
        assert re.fullmatch(pattern, ruled.text) and (ruled.finish_reason, ruled.token_ids[-1]) == ("stop", tiny.EOS)
        assert free.token_ids == case["tokens"]
    assert_idle(llm)
    return outputs[::2]


@pytest.mark.oldest
def test_each_kind_beside_free_requests_however_it_is_scheduled(make_llm):
    expected = assert_structured_beside_free(make_llm())
    assert assert_structured_beside_free(make_llm(async_scheduling=False)) == expected
    tight, drafting = make_llm(num_gpu_blocks_override=10), make_llm(speculative_config=NGRAM)
    assert assert_structured_beside_free(tight) == assert_structured_beside_free(drafting) == expected
    assert tight.stats().num_preemptions > 0 and drafting.stats().num_accepted_tokens > 5


def test_bans_apply_inside_a_grammar_and_give_way_to_it(llm):
    assert generate(llm, "a", structured({"regex": "[ab]{9}"}, bad_words=["a"]))[0].text == "b" * 9
    assert generate(llm, "a", structured({"regex": "aa"}, min_tokens=9, bad_words=["a"]))[0].text == "aa"


def test_an_interrupt_keeps_a_requests_place_in_its_grammar(llm, monkeypatch):
    params = structured({"regex": "[a-f]{6}-[0-9]{6}"})
    llm.llm_engine.add_request("ruled", "a", params)
    for _ in range(5):
        llm.llm_engine.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("jax_runner.engine.structured_output.grammars.GrammarMatcher._is_sound", lambda constraint: 1 / 0)
        llm.llm_engine.step()
    expected = generate(llm, "a", params)
    while llm.llm_engine.has_unfinished_requests():
        results = llm.llm_engine.step()
    assert results[0].outputs == expected


@pytest.mark.parametrize("drafts", [None, NGRAM])
def test_a_grammar_that_fails_ends_only_its_request(make_llm, monkeypatch, drafts):
    import llguidance

    limits = llguidance.LLParserLimits
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **given: limits(max_items_in_row=30, **given))
    llm, ambiguous = (
        make_llm(speculative_config=drafts),
        structured({"grammar": 'start: s "!"\ns: s s | "a"'}, bad_words=["!"]),
    )
    failed, free = generate(llm, [as_prompt(CASES[1])] * 2, [ambiguous, greedy()])
    assert failed.finish_reason == "error" and "items" in failed.stop_reason and re.fullmatch("a{3,}", failed.text)
    assert free.token_ids == CASES[1]["tokens"]
    deltas = list(llm.stream(as_prompt(CASES[1]), ambiguous))
    assert deltas[-1].finished and deltas[-1].outputs[0].finish_reason == "error"
    assert "".join(delta.outputs[0].text for delta in deltas) == failed.text
    assert_idle(llm)


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({"json": "{not json"}, "json is not valid"),
        ({"json": {"type": "text"}}, "Invalid type: text"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"const": {1, 2}}}, "can't be written as JSON"),
        ({"json": nested(500)}, "recursion limit"),
        ({"json": {"enum": list(range(200_000))}}, "the limit is 1,048,576"),
        ({"regex": "(unclosed"}, "unclosed group"),
        ({"regex": "(?=ahead)"}, "look-around"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "grammar"),
        ({"grammar": "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(9000)) + 'r9000: "b"'}, "too deep"),
        ({"regex": "a" * 500 + "(?=a)"}, "look-around"),
        ({"json": {"$ref": "#"}}, "allows no token"),
        ({"choice": []}, "at least one"),
        ({"regex": "a", "choice": ["a"]}, "takes one of"),
    ],
)
@pytest.mark.oldest
def test_a_bad_grammar_is_refused_with_the_reason_before_anything_is_queued(llm, structure, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(["a", "b"], [greedy(), structured(structure)])
    assert llm.stats().num_steps == 0


def test_a_slow_grammar_meets_the_limit(llm, monkeypatch):
    monkeypatch.setattr("jax_runner.engine.structured_output.grammars.TRIAL_SECONDS", 0.5)
    with pytest.raises(ValueError, match=r"over the limit of 0\.5 s"):
        llm.generate("a", structured({"regex": "a?" * 100_000}))


def test_thousands_of_choices(llm):
    choices = [f"label {number}" for number in range(3000)]
    assert generate(llm, "a", structured({"choice": choices}))[0].text in choices


def test_it_needs_a_tokenizer_and_an_end(make_llm):
    with pytest.raises(ValueError, match="needs a tokenizer"):
        make_llm(skip_tokenizer_init=True).generate([1], structured({"regex": "a"}))
    with pytest.raises(ValueError, match="ignore_eos=True contradicts"):
        structured({"regex": "a"}, ignore_eos=True)


@pytest.mark.slow
def test_a_hundred_of_smollm2s_outputs_validate(make_llm, smollm2):
    import jsonschema

    llm = make_llm(smollm2, max_num_seqs=32, token_buckets=[4, 32, 256], num_gpu_blocks_override=None)
    questions = [[{"role": "user", "content": f"Give {subject} as JSON."}] for subject in SCHEMAS]
    results = llm.chat(questions, [structured({"json": schema}, n=10, max_tokens=200) for schema in SCHEMAS.values()])
    finished = [
        (one, schema)
        for result, schema in zip(results, SCHEMAS.values(), strict=True)
        for one in result.outputs
        if one.finish_reason == "stop"
    ]
    for output, schema in finished:
        jsonschema.validate(json.loads(output.text), schema, format_checker=jsonschema.FormatChecker())
    assert len(finished) >= 90
