"""Clients with different API keys learn nothing about each other, and can't shut each other out."""

import hashlib
import threading

import pytest

from jax_runner.engine.structured_output.grammars import GrammarCompiler
from tests.server.serving import HEADERS, KEY, live_server, read_response, until
from tests.support.helpers import mostly_slow

COMPLETIONS = "/v1/completions"
OTHER_KEY = "another-key"
OTHER = HEADERS | {"authorization": f"Bearer {OTHER_KEY}"}
KEYS = [KEY, OTHER_KEY]
SECRET = "The password is swordfish. " * 8


@pytest.mark.parametrize("model", mostly_slow(["llama", "qwen3.5"], quick=["llama"]))
def test_a_right_guess_of_another_keys_prompt_is_no_hit(make_llm, model):
    def cached_tokens(headers, **fields):
        _, body = endpoint.call(COMPLETIONS, {"prompt": SECRET, "max_tokens": 1} | fields, headers)
        return body["usage"]["prompt_tokens_details"]["cached_tokens"]

    with live_server(make_llm(model), api_key=KEYS) as (_, endpoint):
        assert cached_tokens(HEADERS) == 0 < cached_tokens(HEADERS)
        assert cached_tokens(OTHER) == 0 < cached_tokens(OTHER)
        assert cached_tokens(HEADERS, cache_salt="a") == 0 < cached_tokens(HEADERS, cache_salt="a")
        for salt in ("a", KEY, hashlib.sha256(KEY.encode()).hexdigest()):
            assert cached_tokens(OTHER, cache_salt=salt) == 0


def test_nor_is_a_text_to_embed(make_llm):
    with live_server(make_llm(runner="pooling"), api_key=KEYS) as (_, endpoint):
        hits = []
        for headers in (HEADERS, OTHER, HEADERS):
            assert endpoint.call("/v1/embeddings", {"input": SECRET}, headers)[0] == 200
            hits.append(endpoint.metric("vllm:prefix_cache_hits_total"))
    assert hits[0] == hits[1] == 0 < hits[2]


def test_each_key_compiles_its_own_grammars(llm, monkeypatch):
    from jax_runner.engine.structured_output import matcher

    compiled = []
    start_matcher = matcher.start_matcher
    monkeypatch.setattr(matcher, "start_matcher", lambda *given: compiled.append(given) or start_matcher(*given))
    counts = []
    with live_server(llm, api_key=KEYS) as (_, endpoint):
        for headers in (HEADERS, HEADERS, OTHER):
            endpoint.call(COMPLETIONS, {"prompt": "a", "structured_outputs": {"choice": ["secret"]}}, headers)
            counts.append(len(compiled))
    assert counts == [1, 1, 2]


def test_a_key_that_fills_the_queue_leaves_the_other_its_part(llm):
    body = {"prompt": "a", "max_tokens": 1, "request_id": "the same"}
    with live_server(llm, api_key=KEYS, max_num_queued_reqs=4) as (server, endpoint):
        with server.paused():
            waiting = [endpoint.send(COMPLETIONS, body | {"n": 4})]
            until(lambda: endpoint.metric("vllm:num_requests_waiting") == 4)
            assert endpoint.call(COMPLETIONS, body)[0] == 429
            waiting.append(endpoint.send(COMPLETIONS, body | {"n": 2}, OTHER))
            until(lambda: endpoint.metric("vllm:num_requests_waiting") == 6)
            assert endpoint.call(COMPLETIONS, body, OTHER)[0] == 429
        assert [len(read_response(one)[1]["choices"]) for one in waiting] == [4, 2]


def test_a_keys_slow_grammars_do_not_all_go_before_anothers(llm, monkeypatch):
    may_end = threading.Semaphore(0)
    begun = []

    def refuse_slowly(compiler, params):
        begun.append(params.regex)
        may_end.acquire(timeout=240)
        raise ValueError("planted")

    def send(regex, headers):
        return endpoint.send(COMPLETIONS, {"prompt": "a", "structured_outputs": {"regex": regex}}, headers)

    monkeypatch.setattr(GrammarCompiler, "compile", refuse_slowly)
    with live_server(llm, api_key=KEYS) as (_, endpoint):
        waiting = [*(send("many", HEADERS) for _ in range(30)), send("one", OTHER)]
        for _ in range(3):  # by then the server has read them all
            endpoint.call("/health")
        may_end.release(len(waiting))
        assert {read_response(one)[0] for one in waiting} == {400}
    assert begun.index("one") < 20
