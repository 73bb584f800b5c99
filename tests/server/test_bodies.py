"""What the bodies' models accept, how they word a refusal, and who needs pydantic. No model runs here."""

import json
import tracemalloc

import pytest

from tests.support.helpers import run_python

PROMPT = {"prompt": "a"}
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
UPLOAD = {"file": b"RIFF"}
MANY = 100_000

WITHOUT_PYDANTIC = """
import sys
sys.modules["pydantic"] = None
from jax_runner.cli import main
print(main(["generate", "--model", "./no-such-model", "--input", sys.argv[1]]))
"""


def read(kind, given):
    from jax_runner.server.protocol import bodies

    return getattr(bodies, f"{kind}Body").read(given)


def refusal(kind, given):
    with pytest.raises(ValueError) as caught:
        read(kind, given)
    return str(caught.value)


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("Completion", {"prompt": None}, "prompt is required"),
        ("Completion", PROMPT | {"stream": 1}, "stream must be true or false, not 1"),
        ("Completion", PROMPT | {"model": 7}, "model must be a string, not 7"),
        ("Completion", PROMPT | {"top_logprobs": 1}, "the field 'top_logprobs' is not supported; leave it out"),
        ("Completion", PROMPT | {"suffix": "b"}, "suffix='b' is not supported; leave it out, or at \"\""),
        ("Completion", PROMPT | {"stream_options": []}, "stream_options must be an object, not []"),
        (
            "Completion",
            PROMPT | {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            "response_format.json_schema.schema is required",
        ),
        (
            "Completion",
            PROMPT | {"structured_outputs": {"json_schema": {}}},
            "the field 'structured_outputs.json_schema' is not supported; leave it out",
        ),
        ("Chat", HELLO | {"max_completion_tokens": True}, "max_completion_tokens must be an integer, not True"),
        ("Chat", HELLO | {"max_completion_tokens": "1"}, "max_completion_tokens must be an integer, not '1'"),
        ("Chat", HELLO | {"max_completion_tokens": 0}, "max_completion_tokens must be at least 1, not 0"),
        ("Chat", {"messages": [{}, 7]}, "messages[1] must be an object, not 7"),
        ("Chat", {"messages": [{}] * 2049}, "the number of messages must be at most 2048, not 2049"),
        ("Embedding", {"input": "a", "encoding_format": "x"}, "encoding_format must be 'float' or 'base64', not 'x'"),
        ("TokenizeText", PROMPT | HELLO, "the field 'messages' is not supported; leave it out"),
        ("Transcription", UPLOAD | {"seed": "1.5"}, "seed must be an integer, not '1.5'"),
        ("Transcription", UPLOAD | {"seed": "1.0"}, "seed must be an integer, not '1.0'"),
        ("Transcription", UPLOAD | {"top_k": "0-1"}, "top_k must be an integer, not '0-1'"),
        ("Transcription", UPLOAD | {"top_p": "high"}, "top_p must be a number, not 'high'"),
        ("Transcription", UPLOAD | {"top_p": b"0.5"}, "top_p must be a number, not b'0.5'"),
        ("Transcription", UPLOAD | {"max_completion_tokens": "0"}, "max_completion_tokens must be at least 1, not 0"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(kind, given, message):
    assert refusal(kind, given) == message


def test_nulls_whole_floats_and_fields_without_effect_are_accepted():
    inert = {"user": [1], "metadata": 2, "suffix": "", "length_penalty": 1.0, "unknown": None, "stream": None}
    body = read("Chat", HELLO | inert | {"max_completion_tokens": 20.0, "chat_template_kwargs": {"x": 1.0}})
    assert repr((body.max_completion_tokens, body.chat_template_kwargs, body.stream)) == "(20, {'x': 1.0}, False)"
    form = read("Transcription", UPLOAD | {"seed": "7", "top_p": "0.5", "stream": "False"})
    assert form.given("seed", "top_p", "top_k") == {"seed": 7, "top_p": 0.5}


@pytest.mark.parametrize(
    "make_fields",
    [
        lambda: dict.fromkeys(map(str, range(MANY)), 0),
        lambda: {"stream_options": dict.fromkeys(map(str, range(MANY)), 0)},
        lambda: {"chat_template_kwargs": dict.fromkeys(map(str, range(MANY)), 0), "echo": 0},
        lambda: {"messages": [0] * MANY},
        lambda: {"tools": [0] * MANY},
        lambda: {"a" * MANY: 0},
        lambda: {"stream": "a" * MANY},
        lambda: {"request_id": "a" * MANY},
        lambda: {"response_format": {"type": "a" * MANY}},
    ],
)
def test_a_huge_bad_body_gets_a_short_message_and_is_not_copied(make_fields):
    given = HELLO | make_fields()
    read("Chat", HELLO)
    tracemalloc.start()
    try:
        message = refusal("Chat", given)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(message) < 160
    assert peak_bytes < MANY


def test_without_pydantic_the_command_line_starts_and_a_batch_file_says_what_it_needs(tmp_path):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": PROMPT}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    done = run_python("-c", WITHOUT_PYDANTIC, str(tmp_path / "in.jsonl"))
    assert done.stdout.split() == ["1"]
    assert "OpenAI's batch files need pydantic" in done.stderr
