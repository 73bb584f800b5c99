"""`/v1/chat/completions` of a real server, through OpenAI's client, against `LLM`."""

import json

import pytest

from jax_runner import SamplingParams
from tests.server.reply_formats import CLOCK, allowed, named, tokenizer_of, tool
from tests.support.helpers import TOLERANCE

HELLO = [{"role": "user", "content": "Hi"}]
MOOR = tool("moor", {"side": {"enum": ["port", "starboard"]}}, required=["side"])
SIDES = [{"side": "port"}, {"side": "starboard"}]


def token_of(text):
    return tokenizer_of("hermes").convert_tokens_to_ids(text)


def chat(server, messages=HELLO, stream=False, **fields):
    return server.client.chat.completions.create(model="tiny", messages=messages, stream=stream, extra_body=fields)


def both_ways(server, messages=HELLO, **fields):
    """The response, and the one that OpenAI's client adds up from the stream."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    for chunk in chat(server, messages, stream=True, stream_options={"include_usage": True}, **fields):
        state.handle_chunk(chunk)
    return chat(server, messages, **fields), state.current_completion_snapshot


def summary(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content or "", calls, choice.finish_reason


def test_a_stream_adds_up_to_the_response_and_both_to_the_llms(server, twin):
    [result] = twin.chat(HELLO, SamplingParams(n=2, seed=4, max_tokens=20, logprobs=2), use_tqdm=False)
    for response in both_ways(server, n=2, seed=4, max_completion_tokens=20, logprobs=True, top_logprobs=2):
        assert response.usage.prompt_tokens == len(result.prompt_token_ids)
        assert response.usage.completion_tokens == sum(len(output.token_ids) for output in result.outputs)
        for choice, output in zip(response.choices, result.outputs, strict=True):
            assert choice.message.role == "assistant"
            assert summary(choice) == (None, output.text, [], output.finish_reason)
            for found, token, entries in zip(choice.logprobs.content, output.token_ids, output.logprobs, strict=True):
                best = sorted((entry.logprob for entry in entries.values()), reverse=True)[:2]
                scores = [found.logprob, *(one.logprob for one in found.top_logprobs)]
                assert scores == pytest.approx([entries[token].logprob, *best], abs=TOLERANCE)


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_part_of_a_character_has_its_own_bytes(server, as_ids):
    fields = {"structured_outputs": {"choice": ["ö 🌊"]}, "logit_bias": {token_of("<think>"): -100}, "seed": 0}
    for response in both_ways(server, logprobs=True, top_logprobs=20, return_tokens_as_token_ids=as_ids, **fields):
        entries = response.choices[0].logprobs.content
        assert [entry.bytes for entry in entries[:-1]] == [[byte] for byte in "ö 🌊".encode()]
        rivals = [one for entry in entries for one in entry.top_logprobs]
        assert any(byte >= 0x80 for one in rivals for byte in one.bytes)
        assert all(len(one.bytes) <= 1 or bytes(one.bytes).startswith(b"<") for one in rivals)


def test_fields_that_change_nothing_are_accepted(server):
    fields = {
        "verbosity": "low",
        "prediction": {"type": "content", "content": "Hello"},
        "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
        "functions": [],
        "function_call": "none",
    }
    marked = [{"role": "user", "content": [{"type": "text", "text": "Hi", "prompt_cache_breakpoint": {}}]}]
    assert chat(server, marked, seed=0, max_tokens=4, **fields).choices == chat(server, seed=0, max_tokens=4).choices


def test_a_reply_with_no_limit_fills_the_context(server):
    assert chat(server, ignore_eos=True).usage.total_tokens == 256


@pytest.mark.parametrize(
    ("fields", "finish_reason"),
    [
        ({"tools": [MOOR], "tool_choice": "required", "parallel_tool_calls": False}, "tool_calls"),
        ({"tools": [MOOR, CLOCK], "tool_choice": named("moor")}, "stop"),
        (
            {"tools": [CLOCK, MOOR], "tool_choice": allowed("required", "moor"), "parallel_tool_calls": False},
            "tool_calls",
        ),
        ({"tools": [{"function": MOOR["function"] | {"strict": True}}], "parallel_tool_calls": False}, "tool_calls"),
    ],
)
def test_reasoning_and_a_call_are_parsed(server, fields, finish_reason):
    nudges = {token_of("<think>"): 40, token_of("x"): 32, token_of("</think>"): 25, token_of("<tool_call>"): 15}
    whole, streamed = both_ways(server, seed=1, logit_bias=nudges, frequency_penalty=2, **fields)
    reasoning, content, [(name, arguments)], reason = summary(whole.choices[0])
    assert summary(streamed.choices[0]) == summary(whole.choices[0])
    assert reasoning
    assert (name, reason) == ("moor", finish_reason)
    assert bool(content) == ("tool_choice" not in fields)
    assert arguments in SIDES

    # The client's own message goes back in, and the template writes it as the model did.
    message = whole.choices[0].message
    answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Done"}
    prompt_ids = chat(server, [*HELLO, message, answer], max_tokens=1, return_token_ids=True).prompt_token_ids
    assert json.dumps({"name": "moor", "arguments": arguments}) in tokenizer_of("hermes").decode(prompt_ids)


def test_a_format_applies_after_reasoning_which_may_be_left_out(server):
    opened = [*HELLO, {"role": "assistant", "content": "<think>\nHm"}]
    nudges = {token_of("</think>"): 20, token_of("x"): 21}
    fields = {"seed": 0, "logit_bias": nudges, "presence_penalty": 2, "structured_outputs": {"choice": ["yes"]}}
    for includes_reasoning in (True, False):
        for response in both_ways(
            server, opened, continue_final_message=True, include_reasoning=includes_reasoning, **fields
        ):
            reasoning, *rest = summary(response.choices[0])
            assert (bool(reasoning), rest) == (includes_reasoning, ["yes", [], "stop"])


def test_echo_repeats_a_message_that_is_continued(server):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    fields = {"continue_final_message": True, "max_tokens": 2, "allowed_token_ids": [token_of("x")]}
    for response in both_ways(server, begun, echo=True, **fields):
        assert response.choices[0].message.content == "Wellxx"


def test_a_long_conversation_is_refused_unless_it_may_be_cut(server):
    long = [{"role": "user", "content": "word " * 15_000}]
    assert server.call("/v1/chat/completions", {"messages": long})[0] == 400
    assert chat(server, long, max_tokens=1, truncate_prompt_tokens=9).usage.prompt_tokens == 9
