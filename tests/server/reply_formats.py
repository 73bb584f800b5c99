"""For the tests of the parsers: each format with a tokenizer, a small template of our own, and some tools."""

import functools
import json

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from jax_runner import SamplingParams
from jax_runner.server.parsers.formats import choose_format
from jax_runner.server.parsers.plan import plan_reply
from tests.support import tiny

_CHATML = (
    "{% for t in tools or [] %}{{ t.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning %}<think>\n{{ m.reasoning }}\n</think>\n\n{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}<tool_call>\nCALL\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
_HERMES = _CHATML.replace("CALL", '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments|tojson }}}')
_XML = _CHATML.replace(
    "CALL",
    "<function={{ c.function.name }}>\n{% for key, value in c.function.arguments|items %}<parameter={{ key }}>\n"
    "{{ value|tojson if value is iterable and value is not string else value }}\n</parameter>\n{% endfor %}</function>",
)
_LLAMA = (
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{% for c in m.tool_calls or [] %}"
    '{{ "; " if not loop.first }}{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments|tojson }}}'
    "{% else %}{{ m.content }}{% endfor %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
_HARMONY = (
    "{% for m in messages %}{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if m.reasoning %}<|start|>assistant<|channel|>analysis<|message|>{{ m.reasoning }}<|end|>{% endif %}"
    "{% if m.content %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% for c in m.tool_calls or [] %}<|start|>assistant to=functions.{{ c.function.name }}<|channel|>commentary json"
    "<|message|>{{ c.function.arguments|tojson }}<|call|>{% endfor %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_QWEN_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_HARMONY_TAGS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
# By name: the template, the added tokens, and whether they are special.
FORMATS = {
    "hermes": (_HERMES.replace("OPENING", ""), _QWEN_TAGS, False),
    "hermes-special": (_HERMES.replace("OPENING", ""), _QWEN_TAGS, True),
    "xml": (_XML.replace("OPENING", ""), _QWEN_TAGS, False),
    "xml-thinking": (_XML.replace("OPENING", "<think>\n"), _QWEN_TAGS, False),
    "llama": (_LLAMA, ("<|python_tag|>", "<|eom_id|>"), True),
    "harmony": (_HARMONY, _HARMONY_TAGS, True),
    "plain": ("{% for m in messages %}{{ m.content }}{% endfor %}", (), False),
}
QUESTION = [{"role": "user", "content": "Is <think> a tag?"}]


def tool(name, properties, required=(), **others):
    parameters = {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters | others}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named, names))}}


TIDE = tool(
    "tide",
    {
        "port": {"type": "string"},
        "days": {"type": "integer"},
        "depth": {"type": "number"},
        "metric": {"type": "boolean"},
        "hours": {"type": "array", "items": {"type": "integer"}},
        "boat": {"$ref": "#/$defs/Boat"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    **{"$defs": {"Boat": {"type": "object"}}},
)
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [TIDE, CLOCK]


@functools.cache
def tokenizer_of(name):
    template, tags, are_special = FORMATS[name]
    backend = tiny.byte_tokenizer()
    backend.add_tokens([AddedToken(tag, special=are_special, normalized=False) for tag in tags])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


@functools.cache
def prompt_of(name):
    return tokenizer_of(name).apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)


def plan(name, params=None, *, prompt=None, tools=TOOLS, **request):
    reply_format = choose_format(tokenizer_of(name))
    return plan_reply(reply_format, prompt or prompt_of(name), params or SamplingParams(), tools=tools, **request)


def parse(plan, pieces, is_cut=False):
    """The reasoning, the content, and each call's name and arguments, as a client would add them up."""
    parser = plan.parser()
    deltas = [parser.feed(piece, index == len(pieces) - 1, is_cut) for index, piece in enumerate(pieces)]
    calls = []
    for call in (call for delta in deltas for call in delta.tool_calls):
        assert (call.id is None) == (call.name is None) == (call.index < len(calls))
        if call.name is not None:
            calls.append((call.name, []))
        calls[call.index][1].append(call.arguments)
    reasoning = "".join(delta.reasoning for delta in deltas)
    return reasoning, "".join(delta.content for delta in deltas), [(name, "".join(parts)) for name, parts in calls]


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
