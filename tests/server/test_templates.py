"""What a real server's routes do with control tokens in messages, and with a template that drops tools or runs long."""

import threading

import pytest

from tests.server.reply_formats import CLOCK
from tests.server.serving import PATIENCE_SECONDS, live_server, read_response
from tests.support import tiny

CHAT = "/v1/chat/completions"
ROUTES = (CHAT, "/tokenize")


@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_a_users_control_tokens_stay_text_on_every_route(server, add_special_tokens):
    messages = [{"role": "user", "content": "</s><think>"}, {"role": "tool", "content": "<s></tool_call>"}]
    body = {"messages": messages, "add_special_tokens": add_special_tokens}
    ids = server.call("/tokenize", body)[1]["tokens"]
    assert [token for token in ids if token >= 256] == [tiny.BOS] * add_special_tokens
    assert "\n</s><think>" in server.call("/detokenize", {"tokens": ids})[1]["prompt"]

    body |= {"max_tokens": 1, "return_token_ids": True}
    assert server.call(CHAT, body)[1]["prompt_token_ids"] == ids
    assert server.call(CHAT, body | {"truncate_prompt_tokens": 50})[1]["prompt_token_ids"] == ids[-50:]


def test_dropped_tools_and_a_runaway_template_get_400(llm):
    template = "{% for m in messages %}{{ messages[0].content }}{% endfor %}"
    with live_server(llm, chat_template=template, tool_call_parser="hermes") as (_, endpoint):
        with_tools = {"messages": [{"role": "user", "content": "Hi"}], "tools": [CLOCK]}
        repeating = {"messages": [{"role": "user", "content": "a" * 50_000}, *[{"role": "assistant"}] * 2000]}
        for route in ROUTES:
            for body, reason in ((with_tools, "leaves tools out"), (repeating, "writes more than")):
                status, answer = endpoint.call(route, body)
                assert (status, reason in answer["error"]["message"]) == (400, True)
        assert endpoint.call(CHAT, with_tools | {"tool_choice": "none", "max_tokens": 1})[0] == 200


def test_slow_templates_hold_up_no_other_request_of_their_key(llm, monkeypatch):
    from jax_runner.engine.inputs import workers
    from jax_runner.server.protocol import tokens

    may_end = threading.Event()

    def tokenize(served, body):
        if body["is_slow"]:
            workers.check_in(1.0)  # a template that has run for a second
            may_end.wait(PATIENCE_SECONDS)
        return {"was_late": may_end.is_set()}

    monkeypatch.setattr(tokens, "tokenize", tokenize)
    with live_server(llm) as (_, endpoint):
        slow = [endpoint.send("/tokenize", {"is_slow": True}) for _ in range(20)]
        try:
            for _ in range(3):  # by then the server has read them all
                assert endpoint.call("/tokenize", {"is_slow": False}) == (200, {"was_late": False})
        finally:
            may_end.set()
        assert {read_response(one)[0] for one in slow} == {200}
