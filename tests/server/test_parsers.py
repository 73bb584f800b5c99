"""Reasoning and tool calls from a model's text, whole and in pieces."""

import itertools
import json
import random
import re

import pytest

from jax_runner import SamplingParams, StructuredOutputsParams
from jax_runner.server.parsers.formats import choose_format
from jax_runner.server.parsers.plan import plan_reply
from jax_runner.server.parsers.reader import TextReader
from tests.server.reply_formats import (
    CLOCK,
    QUESTION,
    TIDE,
    TOOLS,
    allowed,
    loaded,
    named,
    parse,
    plan,
    prompt_of,
    tokenizer_of,
    tool,
)

SELF_REFERRING = tool("f", {f"key {index}": {"$ref": "#"} for index in range(100)}, description="a" * 100_000)
BREST = '{"port": "Brest"}'
TIDE_CALL = ("tide", BREST)
CLOCK_CALL = ("clock", "{}")
HERMES = f'<tool_call>\n{{"name": "tide", "arguments": {BREST}}}\n</tool_call>'
XML = "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n</function>\n</tool_call>"
UNTAGGED = XML.removeprefix("<tool_call>\n")
LEFT_OPEN = (
    "<function=clock>",
    "<tool_call>\n<function=clock>",
    "<tool_call>\n<function=clock\n</function>\n</tool_call>",
    "It starts <tool_call>\n<function=clock>\nand so on. Here is a real <tool_call>:",
)
ABOUT_TAGS = "1 < 2, <tool_call> or <function=a>\n</function>\n<parameters>\n</tool_call>"
BROKEN_ARGUMENTS = ("{oops}", '{"port": Brest}', '{"days": 1,}', '{"port": "Brest}', '{"a": "\n"}', '{"a": [1}')
LLAMA = f'{{"name": "tide", "parameters": {BREST}}}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
HARMONY = f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{BREST}"


def tagged(text):
    return f"<tool_call>{text}</tool_call>"


# The format and the text; then the reasoning, the content and the calls.
CASES = [
    ("hermes", " Two < three.\n", "", " Two < three.\n", []),
    ("hermes", "<think>\nHm.\n</think>\n\n  Yes.", "Hm.", "  Yes.", []),
    ("hermes", "<think>\n\n</think>\n\nYes.", "", "Yes.", []),
    ("hermes", "<think>Cut </thi", "Cut </thi", "", []),
    ("hermes", "Write <think> and </think>.", "", "Write <think> and </think>.", []),
    ("hermes", f"<think>Hm.</think>\n\nWait.\n{HERMES}\n{HERMES}\n", "Hm.", "Wait.", [TIDE_CALL] * 2),
    ("hermes", f"Before\n{HERMES}\nafter", "", "Before\nafter", [TIDE_CALL]),
    ("hermes", HERMES.removesuffix("</tool_call>"), "", "", [TIDE_CALL]),
    ("hermes", tagged(f'{{"arguments": {BREST}, "name": "tide"}}'), "", "", [TIDE_CALL]),
    ("hermes", tagged(f'{{"name": "tide", "arguments": {BREST}, "id": [1]}}'), "", "", [TIDE_CALL]),
    ("hermes", tagged(f'{{"name": "tide", "arguments": {json.dumps(BREST)}}}'), "", "", [TIDE_CALL]),
    ("hermes", tagged(f'{{"name": "tide", "arguments": {BREST}'), "", "", [TIDE_CALL]),
    ("hermes", tagged('{"name": "clock"}'), "", "", [CLOCK_CALL]),
    (
        "hermes",
        tagged('{"name":"f","arguments":{"a":"\\"}</tool_call>"}}'),
        "",
        "",
        [("f", '{"a":"\\"}</tool_call>"}')],
    ),
    ("hermes", tagged('{"arguments": {"a": "\\ud800"}, "name": "f"}'), "", "", [("f", '{"a": "\\ud800"}')]),
    ("hermes", f"<tool_call> no {HERMES}", "", "<tool_call> no", [TIDE_CALL]),
    *(
        ("hermes", f"{broken}\n{HERMES}", "", broken, [TIDE_CALL])
        for broken in (HERMES.replace(BREST, arguments) for arguments in BROKEN_ARGUMENTS)
    ),
    ("xml", f"I'll look.\n\n{XML}\n{XML}", "", "I'll look.", [TIDE_CALL] * 2),
    ("xml", tagged("<function=clock></function>"), "", "", [CLOCK_CALL]),
    ("xml", UNTAGGED, "", "", [TIDE_CALL]),
    ("xml", XML.replace("</parameter>\n", ""), "", "", [TIDE_CALL]),
    ("xml", XML.replace("</function>\n", ""), "", "", [TIDE_CALL]),
    ("xml", XML.replace("\n", ""), "", "", [TIDE_CALL]),
    ("xml", XML.replace("</parameter>", "<parameter=days>\n2"), "", "", [("tide", '{"port": "Brest", "days": 2}')]),
    ("xml", XML.replace("</function>", "oops</function>"), "", "oops", [TIDE_CALL]),
    ("xml", XML[: XML.index("est")], "", "", [("tide", '{"port": "Br"}')]),
    ("xml", XML[: XML.index("</function>")], "", "", [TIDE_CALL]),
    ("xml", "<tool_call>\n<function=clock>\n", "", "", [CLOCK_CALL]),
    ("xml", XML.replace("<parameter=port>", "< parameter = port >").replace("</p", "</ p"), "", "", [TIDE_CALL]),
    ("xml", XML.replace("\n</parameter>", "<parameter=days>2"), "", "", [("tide", '{"port": "Brest", "days": 2}')]),
    ("xml", XML.replace("</parameter>\n", "").replace("\n", ""), "", "", [TIDE_CALL]),
    ("xml", XML.replace("</parameter>\n", "").removesuffix("\n</tool_call>"), "", "", [TIDE_CALL]),
    ("xml", XML.replace("</parameter>\n</function>\n", "") * 2, "", "", [TIDE_CALL] * 2),
    *(("xml", XML[: XML.index(closer)] + XML, "", "", [TIDE_CALL] * 2) for closer in ("</p", "</f", "</t")),
    *(("xml", XML[: XML.index(closer)] + UNTAGGED, "", "", [TIDE_CALL] * 2) for closer in ("</p", "</f", "</t")),
    *(("xml", f"{left_open}\n{XML}", "", left_open, [TIDE_CALL]) for left_open in LEFT_OPEN),
    ("xml", f"<function=clock>{UNTAGGED}", "", "<function=clock>", [TIDE_CALL]),
    ("xml", XML.replace("Brest", ABOUT_TAGS), "", "", [("tide", json.dumps({"port": ABOUT_TAGS}))]),
    ("xml", HERMES, "", "", [TIDE_CALL]),
    ("xml-thinking", "Hm.\n</think>\n\nYes.", "Hm.", "Yes.", []),
    ("xml-thinking", "Cut off", "Cut off", "", []),
    ("xml-thinking", f"Hm.\n{XML}", "Hm.", "", [TIDE_CALL]),
    ("xml-thinking", "Use <tool_call> here.</think>No.", "Use <tool_call> here.", "No.", []),
    ("xml-thinking", f"Hm.\n{XML}\nAnd:\n{XML}", "Hm.\nAnd:", "", [TIDE_CALL] * 2),
    ("xml-thinking", f"Hm.\n{XML}\n</think>\n\n", "Hm.", "", [TIDE_CALL]),
    ("xml-thinking", f"{XML} No.</think>", f"{XML} No.", "", []),
    ("llama", LLAMA, "", "", [TIDE_CALL]),
    ("llama", f"<|python_tag|>{LLAMA}; {LLAMA}\n{LLAMA};", "", "", [TIDE_CALL] * 3),
    ("llama", LLAMA.replace("{", '{"type": "function", ', 1).replace("parameters", "arguments"), "", "", [TIDE_CALL]),
    ("llama", f"{LLAMA}\nDone.", "", "Done.", [TIDE_CALL]),
    ("harmony", f"{ANALYSIS}{FINAL}Yes.<|return|>", "Hm.", "Yes.", []),
    ("harmony", ANALYSIS.replace("Hm.", f"Maybe {HARMONY}") + HARMONY, f"Maybe {HARMONY}", "", [TIDE_CALL]),
    ("harmony", ANALYSIS + HARMONY, "Hm.", "", [TIDE_CALL]),
    ("harmony", f" to=functions.tide<|channel|>commentary json<|message|>{BREST}<|call|>", "", "", [TIDE_CALL]),
    ("harmony", f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY}", "", "Wait.", [TIDE_CALL]),
    ("harmony", ANALYSIS + ANALYSIS + "<|channel|>final", "Hm.\nHm.", "", []),
    ("harmony", "<|channel|>analysis to=python code<|message|>1 + 1", "to=python 1 + 1", "", []),
    ("harmony", "<|channel|>final Yes.<|return|>", "", "Yes.", []),
    ("harmony", f"{FINAL}Yes.<|end|>Stray{FINAL}No.", "", "Yes.\nStray\nNo.", []),
    ("harmony", HARMONY[:-5], "", "", [("tide", '{"port": "Br')]),
]
# These are no calls, and so are content, to the letter.
NOT_CALLS = [
    ("hermes", "It ends in <tool_ca"),
    ("hermes", '<tool_call>\n{"name": "ti'),
    ("hermes", tagged("{'name': 'tide', 'arguments': {}}")),
    ("hermes", tagged('{"name": 3, "arguments": {}}')),
    ("hermes", tagged('{"name": "tide", "port": "Brest"}')),
    ("hermes", tagged('{"name": "tide", "arguments": [1]}')),
    ("hermes", tagged('{"arguments": {"days": NaN}, "name": "tide"}')),
    ("hermes", tagged('{"a": ' + "[" * 2000 + "]" * 2000 + "}")),
    ("xml", "<tool_call>\n<function=ti"),
    ("hermes", HERMES[:-20]),
    ("hermes", HERMES.removesuffix("}\n</tool_call>")),
    ("xml", tagged("<function=>")),
    ("xml", "Write <function=clock> to call it."),
    ("llama", '{"name":"f","parameters":{oops}'),
    *(("llama", LLAMA.replace(BREST, arguments)) for arguments in BROKEN_ARGUMENTS),
    ("llama", '{"name": "Ann", "boat": {"name": "Tern"}}'),
    ("llama", '{"name": "Ann"}'),
    ("llama", f"Write {LLAMA}"),
    ("llama", '<|python_tag|>search.call(query="tides")'),
    ("harmony", "No header at all"),
]
CASES += [(name, text, "", text, []) for name, text in NOT_CALLS]


def cut(text, rng):
    edges = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(1, 12)))
    return [text[start:end] for start, end in itertools.pairwise([0, *edges, len(text)])]


@pytest.mark.parametrize(("name", "text", "reasoning", "content", "calls"), CASES, ids=range(len(CASES)))
def test_a_reply_is_parsed_whole_and_letter_by_letter(name, text, reasoning, content, calls):
    assert parse(plan(name), [text]) == (reasoning, content, calls)
    assert parse(plan(name), [*text, ""]) == (reasoning, content, calls)


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "calls"),
    [
        ("hermes", HERMES[:-20], "", [("tide", '{"port": "B')]),
        ("llama", LLAMA[:-6], "", [("tide", '{"port": "Br')]),
        ("xml", XML[: XML.index("est")], "", [("tide", '{"port": "Br')]),
        ("xml", XML[: XML.index("</function>")], "", [("tide", '{"port": "Brest"')]),
        ("xml-thinking", f"{XML} Or", f"{XML} Or", []),
        ("xml-thinking", f"{XML}</think>", XML, []),
        ("xml-thinking", XML[:-30], XML[:-30], []),
    ],
)
def test_a_call_that_is_cut_off_does_not_look_complete(name, text, reasoning, calls):
    assert parse(plan(name), [text], is_cut=True) == (reasoning, "", calls)
    assert parse(plan(name), [*text, ""], is_cut=True) == (reasoning, "", calls)
    parser = plan(name).parser()
    parser.feed(text, is_last=True, is_cut=True)
    assert parser.finish_reason("stop") == "stop"


@pytest.mark.parametrize(
    ("name", "opening", "call"),
    [
        ("hermes", "<think>", HERMES),
        ("xml", "<think>\n", XML),
        ("xml-thinking", "", XML),
        ("xml-thinking", "", UNTAGGED),
    ],
)
def test_a_call_that_is_drafted_while_thinking_stays_reasoning(name, opening, call):
    whole = call.replace("Brest", "Cork")
    for draft in (f"Maybe {whole} hm.", whole, whole[: whole.index("rk")]):
        for answer, content, calls in ((call, "", [TIDE_CALL]), ("No need.", "No need.", [])):
            text = f"{opening}{draft}\n</think>\n\n{answer}"
            for pieces in ([text], [*text, ""]):
                assert parse(plan(name), pieces) == (draft, content, calls)


def test_reasoning_that_only_names_a_tag_goes_on_streaming():
    assert plan("xml-thinking").parser().feed("Use <tool_call> here").reasoning == "Use <tool_call> here"


@pytest.mark.parametrize("name", ["hermes", "xml", "xml-thinking", "llama", "harmony"])
def test_damaged_replies_parse_alike_in_any_pieces_and_keep_their_words(name):
    rng = random.Random(0)
    samples = [re.findall(r"<[^<>]*>|\w+|(?s:.)", case[1][:300]) for case in CASES if name.startswith(case[0])]
    parts = [part for sample in samples for part in sample]
    plans = [plan(name), plan(name, tool_choice="required"), plan(name, tool_choice="none")]
    for _ in range(300):
        sample = list(rng.choice(samples))
        for _ in range(rng.randrange(4)):
            place = rng.randrange(len(sample) + 1)
            sample[place : place + rng.randrange(3)] = rng.choices(parts, k=rng.randrange(3))
        sample.insert(rng.randrange(len(sample) + 1), " § ")
        text = "".join(sample)
        chosen = rng.choice(plans)
        is_cut = rng.random() < 0.3
        whole = parse(chosen, [text], is_cut)
        assert parse(chosen, cut(text, rng), is_cut) == whole, text
        if chosen is plans[0] and not is_cut and name != "harmony":
            assert all(isinstance(arguments, dict) for _, arguments in loaded(whole[2])), text
        # Only the keys of a call's object that are neither its name nor its arguments are left out.
        is_spare_key = any(key in text for key in ('"id', 'id"', "type")) and whole[2]
        assert "§" in repr(whole) or is_spare_key, text


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("port", "7", "7"),
        ("port", '  "a\\b"\n\n', '  "a\\b"\n\n'),
        ("port", "", ""),
        ("days", "7", 7),
        ("days", "7.0", 7),
        ("days", "seven", "seven"),
        ("days", "None", None),
        ("days", "2.5", 2.5),
        ("days", "+07", 7),
        ("days", "9" * 5000, "9" * 5000),
        ("depth", "2", 2),
        ("depth", "-2.5e1", -25),
        ("depth", ".5", 0.5),
        ("depth", "nan", "nan"),
        ("depth", "1e999", "1e999"),
        ("metric", "True", True),
        ("metric", "0", False),
        ("hours", "[1, 2]", [1, 2]),
        ("hours", '["1", "two", null]', [1, "two", None]),
        ("hours", "[1e999]", "[1e999]"),
        ("hours", "[" * 5000, "[" * 5000),
        ("boat", "{'a': True}", {"a": True}),
        ("boat", "{1, 2}", "{1, 2}"),
        ("note", "NULL", None),
        ("boat", '{"a": null}', {"a": None}),
        ("note", "None", None),
        ("note", "none", "none"),
        ("note", "12", "12"),
        ("unknown", "12", "12"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_xml_parameter_has_its_schemas_type(key, text, value):
    [(_, arguments)] = parse(plan("xml"), [XML.replace("port", key).replace("Brest", text)])[2]
    assert arguments == json.dumps({key: value})


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "float"}, "2.5", 2.5),
        ({"type": " Double"}, "2.5", 2.5),
        ({"type": "uint32"}, "7", 7),
        ({"type": "bool"}, "false", False),
        ({"type": "str"}, "7", "7"),
        ({"type": "List[int]"}, "[7]", [7]),
        ({"type": "any"}, "[7]", [7]),
        ({"type": "Tide"}, '{"a": 7}', {"a": 7}),
        ({"type": ["int", "None"]}, "null", None),
        ({"oneOf": [{"type": "str"}, {"type": "float"}]}, "2.5", 2.5),
        ({"oneOf": [{"type": "str"}, {"type": "int"}]}, "2.5", "2.5"),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "dict", "properties": {"type": {"type": "int"}}}, '{"type": "7"}', {"type": 7}),
        ({"type": "list", "items": {"type": "text"}}, '[7, "8"]', ["7", "8"]),
    ],
)
def test_types_may_have_the_names_of_a_programming_language(schema, text, value):
    planned = plan("xml", tools=[tool("tide", {"port": schema}, type="dict")])
    assert parse(planned, list(XML.replace("Brest", text)))[2] == [("tide", json.dumps({"port": value}))]


def random_message(rng, name):
    def words():
        return "".join(rng.choices(["tide ", "é", "🌊", '"', "\\", "}", "<", "\n", "[", "<b>", "7"], k=6)).join("a.")

    values = {"port": words(), "days": -3, "depth": 2.5, "metric": False, "hours": [1, 2], "boat": {words(): [None]}}
    values["note"] = rng.choice([None, words()])
    calls = [("tide", dict(rng.sample(list(values.items()), rng.randrange(8)))) for _ in range(rng.randrange(3))]
    has_reasoning = name == "xml-thinking" or (name != "llama" and rng.random() < 0.5)
    has_content = not calls or (name != "llama" and rng.random() < 0.5)
    return words() if has_reasoning else "", words() if has_content else "", calls


def written_by_template(name, reasoning, content, calls):
    tool_calls = [{"function": {"name": called, "arguments": arguments}} for called, arguments in calls]
    message = {"role": "assistant", "reasoning": reasoning, "content": content, "tool_calls": tool_calls}
    text = tokenizer_of(name).apply_chat_template([*QUESTION, message], tokenize=False)
    assert text.startswith(prompt_of(name))
    return text.removeprefix(prompt_of(name)).removesuffix("<|im_end|>\n").removesuffix("<|eot_id|>")


@pytest.mark.parametrize("name", ["hermes", "xml", "xml-thinking", "llama", "harmony"])
def test_what_a_template_writes_parses_back_to_its_message(name):
    rng = random.Random(1)
    for _ in range(40):
        message = random_message(rng, name)
        reasoning, content, calls = parse(plan(name), cut(written_by_template(name, *message), rng))
        assert (reasoning, content, loaded(calls)) == message


@pytest.mark.parametrize(
    ("name", "text", "choice"),
    [("hermes", HERMES, "required"), ("llama", LLAMA, "required"), ("xml", XML, "auto"), ("harmony", HARMONY, "auto")],
)
def test_arguments_are_streamed_as_they_come(name, text, choice):
    parser = plan(name, tool_choice=choice).parser()
    [call] = parser.feed(text[: text.index("est")]).tool_calls
    assert (call.name, call.arguments) == ("tide", '{"port": "Br')
    assert parser.feed("e").tool_calls[0].as_openai() == {"index": 0, "function": {"arguments": "e"}}


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [
        ("hermes", "", " "),
        ("hermes", "<think>", "</thin"),
        ("hermes", '<tool_call>{"a": "', "x\\"),
        ("xml", "<function=tide><parameter=hours>", "1,\n"),
        ("harmony", "<|channel|>", "<|"),
    ],
)
def test_old_text_is_not_read_again(monkeypatch, name, start, piece):
    sizes = []
    add = TextReader.add
    monkeypatch.setattr(TextReader, "add", lambda self, *given: (add(self, *given), sizes.append(len(self._text))))
    parse(plan(name), [start, *[piece] * 500])
    assert max(sizes) < 40


@pytest.mark.parametrize("piece", ['<tool_call>{"', '<tool_call>{\\"', '<tool_call>{"a": "'])
def test_many_broken_calls_are_not_each_read_to_the_end(monkeypatch, piece):
    sizes = []
    put_back = TextReader.put_back
    monkeypatch.setattr(TextReader, "put_back", lambda self, text: (put_back(self, text), sizes.append(len(text))))
    assert parse(plan("hermes"), [piece * 300]) == ("", piece * 300, [])
    assert sum(sizes) <= 2 * len(piece * 300)


@pytest.mark.parametrize(
    ("name", "ending", "text", "expected"),
    [
        ("hermes", "<think>\nSo far", ", good.</think>Yes.", (", good.", "Yes.", [])),
        ("hermes", "<think>\n\n</think>\n\n", "Yes.", ("", "Yes.", [])),
        ("harmony", f"{FINAL}It is", " so.", ("", " so.", [])),
        ("harmony", "<|channel|>analysis<|message|>So", f" far<|end|>{FINAL}Yes.", (" far", "Yes.", [])),
    ],
)
def test_the_reply_starts_where_the_prompt_ends(name, ending, text, expected):
    assert parse(plan(name, prompt=prompt_of(name) + ending), [text]) == expected


def test_calls_stay_text_without_tools():
    assert parse(plan("hermes", tool_choice="none"), [f"<think>Hm.</think>{HERMES}"]) == ("Hm.", HERMES, [])
    assert parse(plan("llama", tools=None), [LLAMA]) == ("", LLAMA, [])
    assert parse(plan("harmony", tools=[]), [HARMONY]) == ("", f"to=functions.tide {BREST}", [])


def test_only_the_first_call_is_kept_if_they_must_not_be_parallel():
    text = HERMES + tagged('{"name": "clock"}')
    assert parse(plan("hermes", parallel_tool_calls=False), list(text)) == ("", "", [TIDE_CALL])


@pytest.mark.parametrize(
    ("choice", "text", "given", "expected"),
    [
        ("auto", HERMES, "stop", "tool_calls"),
        ("auto", HERMES, "length", "length"),
        ("auto", "No.", "stop", "stop"),
        ("required", HERMES, "stop", "tool_calls"),
        (named("tide"), HERMES, "stop", "stop"),
        (allowed("required", "tide"), HERMES, "stop", "tool_calls"),
        (allowed("auto"), HERMES, "stop", "stop"),
    ],
)
def test_finish_reason(choice, text, given, expected):
    parser = plan("hermes", tool_choice=choice).parser()
    parser.feed(text, is_last=True)
    assert parser.finish_reason(given) == expected


def test_a_plan_asks_the_engine_only_for_what_it_needs():
    params = SamplingParams(stop_token_ids=[5])
    assert plan("hermes", params).params == params
    assert not plan("hermes-special", params).params.skip_special_tokens
    harmony = plan("harmony", params).params
    assert not harmony.skip_special_tokens
    assert tokenizer_of("harmony").decode(harmony.stop_token_ids[1:]) == "<|call|><|return|>"
    assert tokenizer_of("llama").decode(plan("llama").params.stop_token_ids) == "<|eom_id|>"
    assert params == SamplingParams(stop_token_ids=[5])
    shaped = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+"))
    assert plan("llama", shaped, tools=None).params == shaped


def test_a_named_parser_overrides_the_template():
    def parse_with(name, text, **parsers):
        reply_format = choose_format(tokenizer_of(name), **parsers)
        return parse(plan_reply(reply_format, "", SamplingParams(), tools=TOOLS), [text])

    thought = f"<think>Hm.</think>{XML}"
    assert parse_with("plain", thought, tool_call_parser="qwen3_coder", reasoning_parser="qwen3")[::2] == (
        "Hm.",
        [TIDE_CALL],
    )
    assert parse_with("xml", thought, reasoning_parser="none")[:2] == ("", "<think>Hm.</think>")
    assert parse_with("plain", ANALYSIS + HARMONY, tool_call_parser="openai") == ("Hm.", "", [TIDE_CALL])
    assert parse_with("plain", LLAMA, chat_template=tokenizer_of("llama").chat_template)[2] == [TIDE_CALL]
    with pytest.raises(ValueError, match=r"tool_call_parser must be one of 'auto'.*not 'mistral'"):
        choose_format(None, tool_call_parser="mistral")
    with pytest.raises(ValueError, match="'openai' can't go with reasoning_parser='qwen3'"):
        choose_format(None, tool_call_parser="openai", reasoning_parser="qwen3")


@pytest.mark.parametrize(
    ("name", "request_", "message"),
    [
        ("plain", {}, "tool_choice='auto' needs .* --tool-call-parser"),
        ("hermes", {"tool_choice": "any"}, "tool_choice must be 'none', 'auto', 'required' or a function, not 'any'"),
        ("hermes", {"tool_choice": "required", "tools": []}, "needs at least one function"),
        ("hermes", {"tool_choice": named("moon")}, r"names 'moon', and tools has only \['tide', 'clock'\]"),
        ("hermes", {"tool_choice": {"type": "custom"}}, "tool_choice.type must be one of 'function', 'allowed_tools'"),
        ("hermes", {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools must be an object"),
        ("hermes", {"tool_choice": allowed("none", "tide")}, "mode must be one of 'auto', 'required'"),
        ("hermes", {"tool_choice": allowed("auto", "moon")}, r"tools\[0\] names 'moon'"),
        ("hermes", {"tool_choice": allowed("required")}, "needs at least one function"),
        ("plain", {"tool_choice": allowed("auto", "tide")}, "tool_choice='auto' needs"),
        ("hermes", {"tools": TIDE}, "tools must be a list"),
        ("hermes", {"tools": [CLOCK, {"type": "custom"}]}, r"tools\[1\].type"),
        ("hermes", {"tools": [named('a"b')]}, r"tools\[0\].function.name must be"),
        ("hermes", {"tools": [tool("f", {}, type="array")]}, "parameters.type must be one of 'object'"),
        ("xml", {"tools": [tool("f", {}, oneOf=[])], "tool_choice": "required"}, r"'f' have \['oneOf'\]"),
        ("xml", {"tools": [tool("f", {"a>": {}})], "tool_choice": "required"}, "have the name 'a>'"),
        ("xml", {"tools": [SELF_REFERRING], "tool_choice": "required"}, "counts as its tool's whole schema"),
    ],
)
def test_a_bad_request_is_refused_by_name(name, request_, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plan(name, **request_)
