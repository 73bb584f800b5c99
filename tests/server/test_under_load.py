"""Server processes of their own, under many clients and under SIGTERM."""

import collections
import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.reply_formats import CLOCK
from tests.server.serving import HEADERS, read_response, server_process, until
from tests.support.helpers import generate, greedy

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
PROMPTS = [f"{'tide ' * index}{index}" for index in range(20)]
ODD_VALUES = [None, True, -1, 0, 2, 1.5, 10**30, "", "x", "\0", [], [[]], [None], [-1], ["a", 1], {}, {"a": {}}]
RICH_CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "clock", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "9"},
    ],
    "tools": [CLOCK],
    "tool_choice": {"type": "function", "function": {"name": "clock"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "integer"}}},
    "chat_template_kwargs": {"enable_thinking": False},
    "stream_options": {"include_usage": True},
    "model": "tiny",
    "max_tokens": 3,
    "logprobs": True,
    "top_logprobs": 1,
    "echo": True,
    "stream": False,
}
RICH_COMPLETION = {
    "prompt": ["a", [1, 2]],
    "n": 2,
    "seed": 1,
    "max_tokens": 3,
    "min_tokens": 1,
    "stop": ["a"],
    "top_k": 5,
    "logit_bias": {"5": 1},
    "bad_words": ["ab"],
    "echo": True,
    "logprobs": 1,
    "truncate_prompt_tokens": 4,
    "cache_salt": "a",
    "priority": 0,
    "request_id": "a",
    "stream": True,
    "structured_outputs": {"regex": "a+b"},
}


def spoiled(value, rng):
    """A copy with one value, at any depth, replaced by an odd one."""
    if not (isinstance(value, list | dict) and value):
        return rng.choice(ODD_VALUES)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = spoiled(value[key], rng) if rng.random() < 0.7 else rng.choice(ODD_VALUES)
    return copy


def streamed_text(events):
    *chunks, last = (line.removeprefix("data: ") for line in events.split("\n\n") if line)
    assert last == "[DONE]"
    return "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)


def send_one(endpoint, expected, seed):
    """Returns the kind of request, and the status if it waited for one."""
    rng = random.Random(seed)
    kind = rng.choice(["whole", "streamed", "chat", "odd", "odd", "torn", "large", "leaves", "leaves mid-body"])
    prompt = rng.choice(PROMPTS)
    plain = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "ignore_eos": True}
    if kind == "leaves":
        long = {"prompt": prompt, "n": 3, "max_tokens": 150, "ignore_eos": True, "stream": rng.random() < 0.7}
        with contextlib.closing(endpoint.send(COMPLETIONS, long)) as connection:
            if long["stream"] and rng.random() < 0.7:
                with connection.getresponse() as response:
                    response.readline()
        return kind, None
    if kind == "leaves mid-body":
        endpoint.send(COMPLETIONS, b'{"prompt"', HEADERS | {"content-length": "99"}).close()
        return kind, None
    path, body = {
        "whole": (COMPLETIONS, plain),
        "streamed": (COMPLETIONS, plain | {"stream": True}),
        "chat": (CHAT, RICH_CHAT | {"stream": rng.random() < 0.5}),
        "odd": rng.choice([(CHAT, spoiled(RICH_CHAT, rng)), (COMPLETIONS, spoiled(RICH_COMPLETION, rng))]),
        "torn": (CHAT, json.dumps(RICH_CHAT).encode()[: rng.randrange(400)]),
        "large": (COMPLETIONS, b" " * 10_001),
    }[kind]
    status, answer = endpoint.call(path, body)
    assert "server_error" not in str(answer), (body, answer)
    if kind in ("whole", "streamed"):
        assert (answer["choices"][0]["text"] if kind == "whole" else streamed_text(answer)) == expected[prompt]
    return kind, status


def test_a_soak_ends_with_every_page_free_and_no_500(chat_model, twin, tmp_path):
    expected = {prompt: generate(twin, prompt, greedy(max_tokens=8))[0].text for prompt in PROMPTS}
    flags = "--served-model-name", "tiny", "--max-body-bytes", 10_000
    with server_process(tmp_path / "log", chat_model, *flags) as (_, endpoint), ThreadPoolExecutor(64) as clients:
        outcomes = collections.Counter(clients.map(lambda seed: send_one(endpoint, expected, seed), range(5000)))
        print(outcomes)
        assert outcomes.keys() == {
            *((kind, 200) for kind in ("whole", "streamed", "chat", "odd")),
            *[("odd", 400), ("odd", 404), ("torn", 400), ("large", 413), ("leaves", None), ("leaves mid-body", None)],
        }
        until(endpoint.is_idle)
        assert endpoint.metric("http_requests_total", status="500") == 0


@pytest.mark.parametrize("is_patient", [True, False])
def test_sigterm_drains_and_a_second_one_cuts_that_short(chat_model, tmp_path, is_patient):
    count = 16 if is_patient else 256
    body = {"prompt": "a", "n": count, "max_tokens": 250, "ignore_eos": True}
    flags = "--no-warmup", "--shutdown-timeout", 240
    status = 0 if is_patient else 130
    with server_process(tmp_path / "log", chat_model, *flags, exit_status=status) as (process, endpoint):
        connection = endpoint.send(COMPLETIONS, body)
        until(lambda: endpoint.metric("vllm:num_requests_waiting"))
        process.terminate()
        until(endpoint.is_closed)
        if is_patient:
            assert read_response(connection)[1]["usage"]["completion_tokens"] == count * 250
        else:
            process.terminate()
            assert read_response(connection)[0] == 503
        process.wait(240)
