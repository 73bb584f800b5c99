"""Conversations as clients write them. The expected prompts follow vLLM's rules, on small templates of our own."""

import copy
import dataclasses
import enum
import itertools
import json
import types

import pytest

from jax_runner.engine.inputs.chat import FOR_AN_ANSWER, chat_prompts
from jax_runner.engine.inputs.chat_template import load_chat_template
from tests.support.helpers import greedy

pytestmark = pytest.mark.oldest

PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
THREE_ROLES = (
    "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}{{ m.role }}:{{ m.content }};{% endfor %}"
)
CALLS = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{% if m.tool_calls is defined %}<{% for c in m.tool_calls %}"
    "{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}>{% endif %}{{ m.tool_call_id }};{% endfor %}"
)
PARTS = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}({{ part.text }}){% endfor %}{% endif %};{% endfor %}"
)
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(value):
    return {"type": "text", "text": value}


def calling(arguments, content=None):
    call = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return message("assistant", content, tool_calls=[call])


HI = message("user", "Hi")


@pytest.fixture(scope="module")
def shared_processor(make_llm):
    return make_llm().engine.input_processor


@pytest.fixture
def processor(shared_processor):
    """A copy, which has given no warnings yet."""
    return copy.copy(shared_processor)


@pytest.fixture
def render(processor):
    def render(messages, template=PLAIN, **options):
        return chat_prompts(processor, messages, FOR_AN_ANSWER | {"chat_template": template} | options)[0]["prompt"]

    return render


@pytest.mark.parametrize(
    ("arguments", "printed", "warns"),
    [
        ('{"port": "Ob\\u00e1n", "day": null}', '{"port": "Obán", "day": null}', False),
        ({"port": "Oban"}, '{"port": "Oban"}', False),
        ("", "{}", False),
        (None, "{}", False),
        ("null", "{}", False),
        ('{"port": "Ob', "{}", True),
        ("[1]", "{}", True),
        pytest.param("[" * 100_000, "{}", True, id="deep"),
    ],
)
def test_a_calls_arguments_reach_the_template_as_an_object(render, caplog, arguments, printed, warns):
    messages = [HI, calling(arguments), message("tool", [text("at"), text("noon")], tool_call_id="c1")]
    before = copy.deepcopy(messages)
    assert render(messages, CALLS) == f"user:Hi;assistant:<tide {printed}>;tool:at\nnoonc1;"
    assert messages == before
    assert ["not a JSON object" in line for line in caplog.messages] == ([True] if warns else [])


def test_a_template_that_needs_the_arguments_as_text_gets_them(render):
    template = "{% for c in messages[0].tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    assert render([calling('{"a":1}')], template) == 'tide{"a":1}'


def test_a_call_in_the_shorter_form_of_transformers(render):
    call = {"name": "tide", "arguments": '{"a":1}'}
    template = "{{ messages[0].tool_calls | tojson }}"
    assert (
        render([{"role": "assistant", "tool_calls": [call]}], template) == '[{"name": "tide", "arguments": {"a": 1}}]'
    )


@pytest.mark.parametrize(
    ("given", "prompt"),
    [
        (message("user", ["a", "", text("b"), {"type": "input_text", "text": "c"}, {"text": "d"}]), "a\nb\nc\nd"),
        (message("assistant", [{"type": "thinking", "thinking": "a"}, {"type": "output_text", "text": "b"}]), "a\nb"),
        (message("assistant", [{"type": "refusal", "refusal": "No"}]), "No"),
        (message("assistant", None, refusal="No"), "No"),
        (message("tool", [{"type": "tool_reference", "name": "tide"}]), "tide"),
        (message("user", (text("a"),)), "a"),
        (message("user", None), ""),
        ({"role": "assistant"}, ""),
        (message("assistant", "a", tool_calls=[]), "a"),
        (message("assistant", "a", tool_calls=None, function_call=None, audio=None, refusal=None, annotations=[]), "a"),
    ],
)
def test_the_forms_of_content(render, caplog, given, prompt):
    assert render([given], CALLS) == f"{given['role']}:{prompt};"
    assert caplog.messages == []


def test_a_clients_objects(render):
    pydantic = pytest.importorskip("pydantic")

    class Role(str, enum.Enum):  # noqa: UP042 - unlike StrEnum, it prints its name
        USER = "user"

    class Function(pydantic.BaseModel):
        name: str
        arguments: str

    class Call(pydantic.BaseModel):
        function: Function
        type: str = "function"

    class Answer(pydantic.BaseModel):
        role: str = "assistant"
        content: str | None = None
        refusal: str | None = None
        tool_calls: list[Call] | None = None

    question = dataclasses.make_dataclass("Question", ["role", "content"])(Role.USER, "Hi")
    answer = Answer(tool_calls=[Call(function=Function(name="tide", arguments='{"a":1}'))])
    mixed = types.MappingProxyType(message("assistant", None, tool_calls=iter(answer.tool_calls)))
    for form in (answer, answer.model_dump(), mixed):
        prompt = render([question, form, Answer(content="b").model_dump()], CALLS)
        assert prompt == 'user:Hi;assistant:<tide {"a": 1}>;assistant:b;'


@pytest.mark.parametrize("given", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("read", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_goes_by_each_of_its_names(render, caplog, given, read):
    template = "{{ messages[0]." + read + " }}|{{ messages[0].content }}"
    assert render([message("assistant", "b", **{given: "a"})], template) == "a|b"
    assert caplog.messages == []


def test_a_developer_is_the_system_unless_the_template_knows_the_role(render):
    welsh = message("developer", "Use Welsh.")
    assert render([welsh, HI], THREE_ROLES) == "system:Use Welsh.;user:Hi;"
    assert render([message("system", "Be"), HI, welsh], THREE_ROLES) == "system:Be\n\nUse Welsh.;user:Hi;"
    assert render([HI, message("system", "Be")], THREE_ROLES) == "user:Hi;system:Be;"
    assert render([HI, welsh], THREE_ROLES.replace("system", "developer")) == "user:Hi;developer:Use Welsh.;"


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{% for p in m['content'] | list %}LOOP{% endfor %}{% endfor %}",
        "{% set a = messages[0:] %}{% set b = a %}{% for m in b %}{% for p in m.content %}LOOP{% endfor %}{% endfor %}",
        "{% set n = namespace(a=messages) %}{% for m in n.a %}{% for p in m.content %}LOOP{% endfor %}{% endfor %}",
        "{% set content = messages[0].content %}{% generation %}{% for p in content %}LOOP{% endfor %}"
        "{% endgeneration %}",
        "{% macro f(x) %}{% for p in x %}LOOP{% endfor %}{% endmacro %}"
        "{% for m in messages %}{{ f(m.content) }}{% endfor %}",
    ],
)
def test_a_template_that_loops_over_content_gets_parts(render, template):
    assert render([message("user", ["a", text("b")])], template.replace("LOOP", "({{ p.text }})")) == "(a)(b)"


def test_the_content_format(render):
    messages = [message("user", ["a", "b"]), message("tool", ["c", "d"]), HI]
    assert render(messages, PARTS) == "(a)(b);c\nd;(Hi);"
    assert render(messages, PARTS, chat_template_content_format="string") == "a\nb;c\nd;Hi;"
    assert render([HI], "{{ messages[0].content[0].text }}", chat_template_content_format="openai") == "Hi"
    unrelated = "{% macro f(content) %}{% for x in content %}{{ x }}{% endfor %}{% endmacro %}{{ f([1]) }}"
    assert render([HI], unrelated + "{{ messages[0].content | length }}") == "12"


@pytest.mark.parametrize("first", ["{{ messages[0].content }}", "{{ '' + messages[0].content }}"])
def test_a_template_that_only_seems_to_take_parts_gets_strings(render, first):
    assert render([HI], first + PARTS) == "HiHi;"
    quoting = str([text("a")])
    assert render([message("user", quoting)], PARTS) == f"({quoting});"


@pytest.mark.parametrize(
    ("template", "messages", "options", "warning"),
    [
        (THREE_ROLES, [HI, message("tool", "Hi")], {}, "the content of a message with the role 'tool'"),
        (THREE_ROLES, [HI, message("User", "a")], {}, "the role 'User'"),
        ("{{ messages[-1].content }}", [message("system", "H"), HI], {}, "the role 'system'"),
        (PARTS.replace("in m.content", "in m.content[:1]"), [message("user", ["a", "a"])], {}, "the content"),
        (PLAIN, [calling("{}")], {}, "the tool_calls of"),
        (PLAIN, [message("user", "a", name="Ann")], {}, "the name of"),
        (PLAIN, [message("assistant", "a", reasoning="b")], {}, "the reasoning of"),
        (PLAIN, [message("assistant", "a", refusal="No")], {}, "the refusal of"),
        (PLAIN, [message("assistant", None, function_call={"name": "tide"})], {}, "the function_call of"),
        (PLAIN + "{{ tools }}", [message("developer", "a", tools=[TOOL])], {}, "the tools of"),
        (PLAIN, [message("user", ["a", {"type": "text", "content": "b"}])], {}, "has no 'text' field"),
        (PLAIN, [message("user", [text("a") | {"image_url": "a.png"}])], {}, "The image_url of"),
        (PLAIN, [message("system", "x-anthropic-billing-header: 1\nBe")], {}, "billing-header line"),
        (PLAIN, [HI], {"enable_thinkng": False}, "doesn't read 'enable_thinkng'"),
    ],
)
def test_what_is_left_out_is_named_once(render, caplog, template, messages, options, warning):
    for _ in range(2):
        assert "jxrmark" not in render(messages, template, **options)
    [line] = caplog.messages
    assert warning in line


@pytest.mark.parametrize(
    ("template", "tools"),
    [
        (PLAIN, [TOOL]),
        (PLAIN, [{"type": "web_search"}]),
        (PLAIN + "{{ messages[0].tools }}", [TOOL]),
        (PLAIN + "{% if messages[0].role == 'system' %}{{ tools }}{% endif %}", [TOOL]),
        (PLAIN + "{{ tools[0] }}", [TOOL, {"name": "moon"}]),
        ("{{ raise_exception('tools') if messages[0].content != 'Hi' }}a", [TOOL]),
    ],
)
def test_tools_that_a_template_drops_are_refused(render, template, tools):
    with pytest.raises(ValueError, match="leaves tools out of the prompt"):
        render([HI], template, tools=tools)


def test_tools_may_be_left_out_where_none_is_missed(render, processor, caplog):
    loaded = PLAIN + "{% for tool in tools if not tool.defer_loading %}{{ tool.function.name }}{% endfor %}"
    assert render([HI], loaded, tools=[TOOL, TOOL | {"defer_loading": True}]) == "user:Hi;tide"
    assert render([HI], tools=[]) == "user:Hi;"
    assert caplog.messages == []
    [prompt] = chat_prompts(processor, [HI], {"chat_template": PLAIN, "tools": [TOOL]}, needs_tools=False)
    assert prompt["prompt"] == "user:Hi;"


def test_text_that_a_template_changes_is_not_missed(render, caplog):
    template = "{% for m in messages %}{{ m.name }}{{ m.content | trim | upper | tojson }}{{ m.mood }}{% endfor %}"
    assert render([message("user", ' "a" ', name="Ann", mood="!")], template) == 'Ann"\\"A\\""!'
    assert caplog.messages == []


def test_tools_and_variables(render, caplog):
    def tide(port: str):
        """Gives the tide.

        Args:
            port: A port
        """

    template = PLAIN + "{{ tools | map(attribute='function.name') | join(',') }}{{ mood }}"
    assert render([HI], template, tools=(TOOL, tide), mood="!") == "user:Hi;tide,tide!"
    assert render([HI], template, tools=[], chat_template_kwargs={"mood": "?"}) == "user:Hi;?"
    assert caplog.messages == []
    assert render([HI], return_assistant_tokens_mask=True, conversations=1) == "user:Hi;"


@pytest.mark.parametrize(("template", "prompt"), [(PLAIN, "user:Hi;assistant:The "), (PARTS, "(Hi);(The ")])
def test_continuing_the_final_message(render, caplog, template, prompt):
    messages = [HI, message("assistant", [text("The ")])]
    assert render(messages, template, add_generation_prompt=False, continue_final_message=True) == prompt
    assert messages[1]["content"] == [text("The ")]
    assert caplog.messages == []


@pytest.mark.parametrize("target", ["messages", "messages[0].tool_calls", "tools", "notes"])
def test_a_template_cannot_change_the_callers_objects(render, target):
    """Jinja's sandbox lets `pop` through in its oldest version."""
    given = {"messages": [calling({"a": 1}), HI], "tools": [TOOL], "notes": ["a"]}
    before = copy.deepcopy(given)
    try:
        render(template="{{ tools }}{{ " + target + ".pop() }}", **given)
    except ValueError as error:
        assert "unsafe" in str(error)
    assert given == before


@pytest.mark.parametrize(
    ("given", "options", "error", "reason"),
    [
        (message("user", [{"type": "image_url", "image_url": {}, "text": "a"}]), {}, ValueError, "'image_url'"),
        (message("user", [{"type": "input_audio"}]), {}, ValueError, "message 0 of conversation 0.*'input_audio'"),
        (message("user", [{"video_url": "a.mp4"}]), {}, ValueError, "'video_url'"),
        (message("user", [{"type": "tool_use"}]), {}, ValueError, "'tool_use' with no text"),
        (message("user", {"a": 1}), {}, TypeError, "the content of"),
        ({"role": "user", "text": "Hi"}, {}, ValueError, 'needs "role" and "content"'),
        (message("assistant", "", tool_calls="a"), {}, TypeError, "the tool_calls of"),
        (message("assistant", "", tool_calls=[{"type": "custom"}]), {}, ValueError, "tool call 0.*'custom'"),
        (message("assistant", "", tool_calls=[{"id": "a"}]), {}, ValueError, 'needs "function"'),
        (HI, {"template": "{{ raise_exception('No users') }}"}, ValueError, "refuses conversation 0: No users"),
        (HI, {"template": "{{ messages[0].content + 1 }}"}, ValueError, "refuses conversation 0.*concatenate"),
        (HI, {"template": "\n{% for %}"}, ValueError, "not valid Jinja, at line 2"),
        (message("user", [text("a") | {"image_url": "a.png", "uuid": "1"}]), {}, ValueError, "'image_url'"),
        (HI, {"tools": ["tide"]}, ValueError, "each of tools"),
        (HI, {"tools": [lambda port: 1]}, ValueError, "type hints and a docstring"),
        (HI, {"continue_final_message": True}, ValueError, "needs add_generation_prompt=False"),
        (HI, {"chat_template_content_format": "parts"}, ValueError, "chat_template_content_format"),
    ],
)
def test_refusals(render, given, options, error, reason):
    with pytest.raises(error, match=reason):
        render([given], **options)


def test_too_much_is_refused_before_it_is_rendered(render):
    unreached = "{{ raise_exception('Rendered') }}"
    huge = "a" * 50_000_000
    for messages, options in (([message("user", huge)], {}), ([calling(huge)], {}), ([HI], {"notes": huge})):
        with pytest.raises(ValueError, match="more than 20,000,000 characters"):
            render(messages, unreached, **options)
    with pytest.raises(ValueError, match="more than 1,000,000 keys and values"):
        render([message("user", itertools.repeat(""))], unreached)
    circular = message("user", "a")
    circular["parent"] = circular
    with pytest.raises(ValueError, match="contains itself"):
        render([circular], unreached)


def test_a_conversation_is_rendered_twice_however_much_is_left_out(render, processor):
    calls = []
    tokenizer = processor.tokenizer = copy.copy(processor.tokenizer)
    apply = tokenizer.apply_chat_template
    tokenizer.apply_chat_template = lambda *arguments, **options: calls.append(1) or apply(*arguments, **options)
    assert render([HI, *(message(f"role {index}", "a") for index in range(100))], THREE_ROLES) == "user:Hi;"
    assert len(calls) == 2


def test_named_templates(render, processor):
    tokenizer = processor.tokenizer = copy.copy(processor.tokenizer)
    tokenizer.chat_template = {"default": PLAIN, "tool_use": PARTS + "{{ tools[0].function.name }}", "rag": "R" + PLAIN}
    assert render([HI], None) == "user:Hi;"
    assert render([HI], None, tools=[TOOL]) == "(Hi);tide"
    assert render([HI], load_chat_template("rag", tokenizer)) == "Ruser:Hi;"
    with pytest.raises(ValueError, match=r"'rga' is neither a file nor.*'rag'"):
        load_chat_template("rga", tokenizer)


def test_a_template_in_a_file(llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "{% for m in messages %}\r\né{{ m.content }}\r\n{% endfor %}\r\n"
    for name in ("t.jinja", "{t}"):
        (tmp_path / name).write_bytes(source.encode("utf-8-sig"))
    for path in ("t.jinja", tmp_path / "t.jinja", "{t}"):
        assert llm.chat([HI], greedy(max_tokens=1), chat_template=path)[0].prompt == "éHi\n"


def test_rendering_reads_no_file(render, tmp_path):
    (tmp_path / "t.jinja").write_text(PLAIN)
    with pytest.raises(ValueError, match="neither Jinja nor a template's name"):
        render([HI], str(tmp_path / "t.jinja"))
    with pytest.raises(TypeError, match="chat_template must be a string"):
        render([HI], tmp_path / "t.jinja")


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("missing.jinja", None, "looks like a path, and can't be read"),
        ("t.jinja", PLAIN.encode("utf-16"), "UTF-8"),
        ("t.jinja", PLAIN.encode("utf-16-le"), "UTF-8"),
        ("t.jinja", b"", "holds no Jinja"),
        pytest.param("t.jinja", b"{{" * 2**20, "more than 1,048,576 characters", id="huge"),
        ("chat_template.json", json.dumps({"chat_template": PLAIN}).encode(), "is JSON"),
    ],
)
def test_a_file_that_is_no_template(tmp_path, name, content, reason):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{reason}"):
        load_chat_template(str(tmp_path / name), None)
