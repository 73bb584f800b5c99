"""What a real server refuses, and how it says so."""

import socket

import pytest

from jax_runner.cli import main
from tests.server.serving import HEADERS, KEY, read_response

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
LONG_REPLY = {"messages": [{"role": "assistant", "content": "a" * 66_000}]}
UNBUILT = {
    "audio": {"voice": "alloy", "format": "wav"},
    "function_call": {"name": "clock"},
    "functions": [{"name": "clock"}],
    "modalities": ["text", "audio"],
    "moderation": {"model": "a"},
    "web_search_options": {},
}
IMAGE = {"type": "image_url", "image_url": {"url": "picture.png"}}


def assert_refused(answer, status, words):
    found, body = answer
    assert body["error"].keys() == {"message", "type", "param", "code"}
    assert (found, words in body["error"]["message"]) == (status, True), body


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (COMPLETIONS, b"{", 400, "not valid JSON"),
        (COMPLETIONS, b"\xff", 400, "not valid JSON"),
        (COMPLETIONS, b"[" * 50_000, 400, "nested"),
        (COMPLETIONS, b'{"prompt": "a", "top_p": NaN}', 400, "NaN"),
        (COMPLETIONS, b'{"prompt": "\\ud800"}', 400, "surrogate"),
        (COMPLETIONS, [], 400, "a JSON object"),
        (COMPLETIONS, {}, 400, "prompt is required"),
        (COMPLETIONS, {"prompt": []}, 400, "empty"),
        (COMPLETIONS, {"prompt": [300]}, 400, "the id 300"),
        (COMPLETIONS, {"prompt": ["a", {"prompt": "b"}]}, 400, "prompt 1"),
        (COMPLETIONS, {"prompt": "a" * 256, "stream": True}, 400, "max_model_len=256"),
        (COMPLETIONS, {"prompt": "a", "n": 257}, 400, "256 completions"),
        (COMPLETIONS, {"prompt": ["a"] * 129, "n": 2}, 400, "256 completions"),
        (COMPLETIONS, {"prompt": ["a"] * 257}, 400, "the number of prompts"),
        (COMPLETIONS, {"prompt": "a", "temperature": "hot"}, 400, "temperature"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        (COMPLETIONS, {"prompt": "a", "best_of": 3, "n": 2}, 400, "best_of=3"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 2.5}, 400, "max_tokens must be an integer"),
        (COMPLETIONS, {"prompt": "a", "max_token": 3}, 400, "max_token"),
        (COMPLETIONS, {"prompt": "a", "structured_outputs": {"regex": "("}}, 400, "regex"),
        (COMPLETIONS, {"prompt": "a", "model": "../model"}, 404, "not served"),
        (CHAT, {"messages": []}, 400, "the number of messages"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "only text"),
        (CHAT, HELLO | {"chat_template": "{{ 1 }}"}, 400, "chat_template"),
        (CHAT, HELLO | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "chat_template"),
        *((CHAT, HELLO | {name: value}, 400, name) for name, value in UNBUILT.items()),
        (CHAT, HELLO | {"top_logprobs": 2}, 400, "logprobs=true"),
        (CHAT, HELLO | {"tool_choice": "required"}, 400, "tools"),
        (CHAT, HELLO | {"tools": [7]}, 400, "tools"),
        (CHAT, LONG_REPLY | {"echo": True, "n": 256, "truncate_prompt_tokens": 9}, 400, "echoed characters"),
        ("/detokenize", {"tokens": [-1]}, 400, "each of tokens"),
        ("/v1/embeddings", {"input": "a"}, 400, "--runner pooling"),
        ("/v1/nothing", {}, 404, "/v1/nothing"),
        (COMPLETIONS, None, 405, "GET"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_get_an_error_in_openais_form(server, path, body, status, words):
    assert_refused(server.call(path, body), status, words)


def test_a_schema_cannot_name_a_file_or_a_url(server, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as own:
        for target in ((tmp_path / "schema.json").as_uri(), f"http://127.0.0.1:{own.getsockname()[1]}/schema.json"):
            body = {"prompt": "a", "structured_outputs": {"json": {"$ref": target}}}
            assert_refused(server.call(COMPLETIONS, body), 400, "structured_outputs")
        own.setblocking(False)
        with pytest.raises(BlockingIOError):
            own.accept()


@pytest.mark.parametrize("authorization", [None, "Bearer wrong", f"Basic {KEY}", "Bearer é"])
def test_every_route_but_health_needs_the_key(server, authorization):
    headers = {} if authorization is None else {"authorization": authorization}
    for path in ("/v1/models", "/metrics", "/health/../metrics", "/nothing"):
        assert_refused(server.call(path, None, headers), 401, "key")
    for path in (COMPLETIONS, CHAT, "/tokenize", "/detokenize"):
        assert_refused(server.call(path, {}, headers), 401, "key")
    assert server.call("/health", None, headers)[0] == 200


def test_it_listens_on_loopback(server):
    assert server.address.hostname == "127.0.0.1"


def test_a_form_is_not_taken_for_json(server):
    assert_refused(server.call(COMPLETIONS, {"prompt": "a"}, HEADERS | {"content-type": "text/plain"}), 415, "JSON")


def test_a_large_body_is_refused_by_its_header_or_as_it_comes(server):
    assert_refused(server.call(COMPLETIONS, b"", HEADERS | {"content-length": "100001"}), 413, "100,000 bytes")
    connection = server.connect()
    connection.request("POST", COMPLETIONS, iter([b" " * 60_000] * 2), HEADERS)
    assert_refused(read_response(connection), 413, "100,000 bytes")


def test_bad_flags_and_a_taken_port_are_found_before_the_model_loads(capsys):
    import fastapi  # noqa: F401 (so that its absence is a skip)

    with socket.create_server(("127.0.0.1", 0)) as own:
        cases = {
            "can't listen": ["--port", str(own.getsockname()[1])],
            "api_key must be": ["--api-key", ""],
            "tool_call_parser must be": ["--tool-call-parser", "unknown"],
        }
        for words, flags in cases.items():
            assert main(["serve", "./no-such-model", *flags]) == 1
            assert words in capsys.readouterr().err
