"""The limits on the log-probabilities of one request, and of all together."""

import contextlib
import json
import socket

import pytest

from jax_runner.cli.openai_batch import batch_calls
from jax_runner.server import logprob_budget
from jax_runner.server.options import ServerOptions
from jax_runner.server.protocol.served import CHAT, COMPLETIONS, ServedModel
from jax_runner.server.protocol.wire import json_pieces, write_json
from tests.server.serving import HEADERS, live_server, read_response, until
from tests.support.helpers import assert_idle

CONTEXT = 262_144
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
SHORT = {"prompt": "a", "max_tokens": 8, "ignore_eos": True, "logprobs": 1}
ENDLESS = {"prompt": "a", "n": 256, "max_tokens": 250, "ignore_eos": True, "logprobs": 20}  # 16,000 steps


@pytest.fixture
def lengths(twin, monkeypatch):
    """Gives the most tokens of a request's completions, on a model with a long context. Nothing is run."""
    served = ServedModel(twin.engine, ServerOptions())
    monkeypatch.setattr(served.input_processor, "max_model_len", CONTEXT)

    def read(route, body):
        groups = batch_calls()[route].read(served, body).groups
        return {request.completion.max_tokens for group in groups for request in group.requests}

    return read


@pytest.mark.parametrize(
    ("route", "body", "most_tokens"),
    [
        (CHAT, HELLO | {"n": 256, "max_tokens": 8000}, "780"),
        (CHAT, HELLO | {"n": 256, "max_completion_tokens": 781, "stream": True}, "780"),
        (CHAT, HELLO | {"n": 256}, "780"),
        (CHAT, HELLO | {"min_tokens": 200_000}, "199,728"),
        (COMPLETIONS, {"prompt": ["a"] * 64, "n": 4, "max_tokens": 8000, "logprobs": 20, "echo": True}, "780"),
        (COMPLETIONS, {"prompt": ["a"] * 256, "max_tokens": 20_000, "logprobs": 0}, "16,384"),
    ],
)
def test_a_request_that_could_pass_the_limit_is_refused(lengths, route, body, most_tokens):
    with pytest.raises(ValueError, match=f"the limit is 4,194,304; set max_tokens to at most {most_tokens},"):
        lengths(route, body)


def test_a_request_within_the_limit_keeps_its_length_and_one_with_none_ends_there(lengths):
    assert lengths(CHAT, HELLO | {"n": 256, "max_tokens": 780}) == {780}
    assert lengths(CHAT, HELLO | {"n": 256, "max_tokens": 8000, "logprobs": False, "top_logprobs": 0}) == {8000}
    assert lengths(CHAT, HELLO | {"top_logprobs": 5}) == lengths(CHAT, {"messages": HELLO["messages"]})
    assert lengths(CHAT, HELLO) == {199_728}
    assert lengths(CHAT, HELLO | {"n": 16}) == {12_483}


def test_a_long_response_is_written_in_short_pieces():
    choice = {"text": "é", "logprobs": {"content": [{"logprob": -1.5}] * 5000}, "delta": {}, "token_ids": []}
    body = {"choices": [choice, choice], "prompt_logprobs": [None, {7: {"rank": 1}}]}
    pieces = list(json_pieces(body))
    assert "".join(pieces) == write_json(body)
    assert max(map(len, pieces)) < 5000


@pytest.fixture
def endpoint(llm, monkeypatch):
    monkeypatch.setattr(logprob_budget, "MAX_HELD_LOGPROBS", 2000)
    monkeypatch.setattr(logprob_budget, "CHECK_SECONDS", 0.01)
    with live_server(llm) as (_, endpoint):
        yield endpoint
    assert_idle(llm)


@pytest.mark.parametrize("stream", [False, True])
def test_the_request_that_holds_the_most_is_ended_when_all_hold_too_many(endpoint, stream):
    small, large = (endpoint.send(COMPLETIONS, body) for body in (SHORT, ENDLESS | {"stream": stream}))
    status, body = read_response(large)
    if stream:
        body = json.loads(body.split("data: ")[-2])
    assert status == (200 if stream else 429)
    assert "more than 2,000 log-probabilities together" in body["error"]["message"]
    assert read_response(small)[0] == 200
    until(endpoint.is_idle)


def test_a_response_that_is_not_read_counts_until_it_is_dropped(endpoint, monkeypatch):
    monkeypatch.setattr(logprob_budget, "MAX_HELD_LOGPROBS", 1 << 24)
    monkeypatch.setattr(logprob_budget, "GRACE_SECONDS", 0.01)
    ended = []
    end = logprob_budget.LogprobBudget._end

    def record_the_end(budget, stream):
        ended.append(budget._holders[stream][1])
        end(budget, stream)

    monkeypatch.setattr(logprob_budget.LogprobBudget, "_end", record_the_end)
    wordy = {"prompt": "a" * 250, "n": 32, "max_tokens": 1, "prompt_logprobs": 20}  # 11 MB, more than sockets hold
    with contextlib.closing(endpoint.connect()) as unread:
        unread.connect()
        unread.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        unread.request("POST", COMPLETIONS, json.dumps(wordy), HEADERS)
        assert unread.getresponse().status == 200
        monkeypatch.setattr(logprob_budget, "MAX_HELD_LOGPROBS", 2000)
        until(lambda: ended and ended[0].cancelled())
