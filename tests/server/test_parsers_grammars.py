"""Whatever a plan's grammar lets a model write must parse to what the request asked for."""

import functools
import json
import random
import re

import numpy as np
import pytest

from jax_runner import SamplingParams, StructuredOutputsParams
from jax_runner.engine.structured_output.grammars import GrammarCompiler, GrammarMatcher
from tests.server.reply_formats import (
    CLOCK,
    FORMATS,
    allowed,
    loaded,
    named,
    parse,
    plan,
    prompt_of,
    tokenizer_of,
    tool,
)
from tests.server.test_parsers import ANALYSIS, FINAL, HARMONY, HERMES, LLAMA, XML
from tests.support.tiny import EOS

pytestmark = pytest.mark.oldest

BOAT = {"type": "object", "properties": {"sails": {"enum": [1, 2]}}, "additionalProperties": False}
MOOR = tool(
    "moor",
    {
        "side": {"type": "string", "enum": ["port", "7", 'a "b"']},
        "berth": {"type": "string", "pattern": "^[0-9]{2}$"},
        "nights": {"type": "integer", "minimum": 1, "maximum": 30},
        "boat": {"$ref": "#/$defs/Boat"},
        "paid": {"enum": [True, "true", None]},
    },
    required=["side", "berth", "boat"],
    **{"$defs": {"Boat": BOAT}},
)
NOTE = tool("note", {"text": {"type": "string"}, "more": {"type": ["string", "null"]}}, required=["text"])
SCHEMAS = {each["function"]["name"]: each["function"].get("parameters", {"const": {}}) for each in (MOOR, NOTE, CLOCK)}
THOUGHT = "<think>\nA < b, <tool_call> {\n</think>\n\n"


@functools.cache
def compiler_of(name):
    return GrammarCompiler(tokenizer_of(name), len(tokenizer_of(name)), frozenset([EOS]))


def matcher_of(name, planned):
    return GrammarMatcher(compiler_of(name).compile(planned.params.structured_outputs))


def allows(name, planned, text):
    matcher = matcher_of(name, planned)
    return all(map(matcher.accept, [*tokenizer_of(name).encode(text, add_special_tokens=False), EOS]))


def random_reply(name, planned, rng):
    """Tags come often, so that free text ends, and holds what could mislead a parser."""
    tokenizer = tokenizer_of(name)
    matcher = matcher_of(name, planned)
    tags = [*FORMATS[name][1], "\n</parameter>", "\n<parameter=", '"', "}", "</s>"]
    phrases = [tokenizer.encode(tag, add_special_tokens=False) for tag in tags]
    token_ids = []
    wished = []
    while EOS not in token_ids[-1:]:
        [mask] = matcher.masks([])
        possible = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()
        if not wished and rng.random() < 0.3:
            wished = list(rng.choice(phrases))
        token = wished.pop(0) if wished else None
        if token not in possible:
            token = rng.choice(possible)
            wished = []
        assert matcher.accept(token)
        token_ids.append(token)
    return tokenizer.decode(token_ids[:-1], skip_special_tokens=planned.params.skip_special_tokens)


def assert_valid(calls):
    import jsonschema

    for name, arguments in loaded(calls):
        jsonschema.Draft202012Validator(SCHEMAS[name]).validate(arguments)


@pytest.mark.parametrize("name", FORMATS)
def test_any_reply_to_required_is_valid_calls(name):
    rng = random.Random(0)
    planned = plan(name, tools=[MOOR, NOTE, CLOCK], tool_choice="required")
    replies = [parse(planned, [random_reply(name, planned, rng)]) for _ in range(12)]
    for _, content, calls in replies:
        assert calls
        assert not content
        assert_valid(calls)
    assert {called for _, _, calls in replies for called, _ in calls} == SCHEMAS.keys()


@pytest.mark.parametrize("name", ["hermes", "hermes-special", "xml-thinking", "llama", "harmony"])
def test_calls_of_strict_tools_are_valid_and_optional(name):
    rng = random.Random(0)
    planned = plan(name, tools=[{"function": MOOR["function"] | {"strict": True}}])
    replies = [parse(planned, [random_reply(name, planned, rng)]) for _ in range(20)]
    assert_valid([call for _, _, calls in replies for call in calls])
    assert any(calls for _, _, calls in replies)
    assert allows(name, planned, {"harmony": FINAL, "xml-thinking": "</think>\n\n"}.get(name, "") + "No need.")


@pytest.mark.parametrize("name", ["hermes", "xml-thinking", "harmony"])
@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"json": {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}}, r"\[1, 1\]"),
        ({"json": json.dumps({"const": "<tool_call>"})}, '"<tool_call>"'),
        ({"json": {"const": [1, 1]}, "whitespace_pattern": "_"}, r"_*\[_*1_*,_*1_*\]_*"),
        ({"regex": r"\n[ab]/c"}, r"\n[ab]/c"),
        ({"choice": ["yes", 'n"o']}, 'yes|n"o'),
        ({"grammar": 'start: rule_0 "!" // the end\nrule_0: "a" | "b"'}, "[ab]!"),
        ({"grammar": 'root ::= "x" [0-9]'}, "x[0-9]"),
    ],
)
def test_structured_output_applies_to_the_content_after_the_reasoning(name, wanted, pattern):
    rng = random.Random(0)
    planned = plan(name, SamplingParams(structured_outputs=StructuredOutputsParams(**wanted)), tools=None)
    replies = [parse(planned, [random_reply(name, planned, rng)]) for _ in range(8)]
    assert all(re.fullmatch(pattern, content) for _, content, _ in replies), replies
    assert any(reasoning for reasoning, _, _ in replies)


@pytest.mark.parametrize(
    ("name", "reasoning", "call", "separator"),
    [
        ("hermes", THOUGHT, HERMES, "\n"),
        ("xml", THOUGHT, XML, "\n"),
        ("llama", "<|python_tag|>", LLAMA, "; "),
        ("harmony", ANALYSIS, HARMONY, None),
    ],
)
def test_a_grammar_allows_the_models_own_form_and_only_the_choice(name, reasoning, call, separator):
    required = plan(name, tool_choice="required")
    assert allows(name, required, call)
    assert allows(name, required, reasoning + call)
    assert not allows(name, required, reasoning)
    assert not allows(name, required, "Well. " + call)
    assert allows(name, plan(name, tool_choice=named("tide")), call)
    assert not allows(name, plan(name, tool_choice=named("clock")), call)
    if separator:
        assert allows(name, required, call + separator + call)
        assert not allows(name, plan(name, tool_choice="required", parallel_tool_calls=False), call + separator + call)

    either = plan(name, SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"])))
    opening = FINAL if name == "harmony" else ""
    assert [allows(name, either, text) for text in (call, opening + "yes", opening + "no")] == [True, True, False]


@pytest.mark.parametrize(("name", "call"), [("hermes", HERMES), ("xml", XML), ("llama", LLAMA), ("harmony", HARMONY)])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_can_be_called(name, call, mode):
    assert allows(name, plan(name, tool_choice=allowed(mode, "tide")), call)
    planned = plan(name, tool_choice=allowed(mode, "clock"))
    assert not allows(name, planned, call)
    assert allows(name, planned, (FINAL if name == "harmony" else "") + "No need.") == (mode == "auto")


@pytest.mark.parametrize(
    ("name", "text"),
    [("hermes-special", HERMES), ("xml", XML), ("llama", "<|python_tag|>" + LLAMA), ("harmony", HARMONY)],
)
def test_free_text_that_spells_a_forbidden_call_stays_text(name, text):
    for pieces in ([text], text):
        _, content, calls = parse(plan(name, tool_choice=allowed("auto", "clock")), pieces)
        assert not calls and "Brest" in content


@pytest.mark.parametrize(("name", "call", "old"), [("hermes", HERMES, '"Brest"'), ("xml", XML, "Brest")])
def test_a_grammar_knows_other_names_of_types(name, call, old):
    planned = plan(name, tools=[tool("tide", {"port": {"type": "float"}})], tool_choice="required")
    assert allows(name, planned, call.replace(old, "2.5"))
    assert not allows(name, planned, call)


def test_a_prompt_that_closes_the_reasoning_leaves_no_room_for_more():
    planned = plan("hermes", prompt=prompt_of("hermes") + "<think>\n\n</think>\n\n", tool_choice="required")
    assert allows("hermes", planned, HERMES)
    assert not allows("hermes", planned, THOUGHT + HERMES)


@pytest.mark.parametrize(("name", "closing"), [("xml-thinking", "</think>"), ("harmony", "<|end|>")])
def test_the_engine_follows_a_plan(make_llm, name, closing):
    tokenizer = tokenizer_of(name)
    ends_reasoning_soon = {tokenizer.convert_tokens_to_ids(closing): 5}
    params = SamplingParams(n=3, seed=0, max_tokens=400, logit_bias=ends_reasoning_soon)
    planned = plan(name, params, tools=[MOOR, CLOCK], tool_choice=named("moor"))
    [result] = make_llm(tokenizer=tokenizer).generate("Moor it.", planned.params, use_tqdm=False)
    for output in result.outputs:
        _, content, calls = parse(planned, [output.text])
        assert (output.finish_reason, content, [called for called, _ in calls]) == ("stop", "", ["moor"])
        assert_valid(calls)
