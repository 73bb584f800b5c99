"""A server on a live `LLM`. With the engine at hand, these tests can hold it still and break it."""

import contextlib
import http.client
import shutil
import socket
import threading

import pytest

from jax_runner.engine.inputs.workers import LARGE_INPUT_SIZE
from jax_runner.engine.structured_output.grammars import GrammarCompiler
from jax_runner.runner.distributed.placement import Placement
from jax_runner.runner.model_runner import ModelRunner
from tests import reference
from tests.server.reply_formats import CLOCK
from tests.server.serving import HEADERS, KEY, live_server, read_response, until
from tests.support.helpers import assert_idle, generate, greedy

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
SHORT = {"prompt": "a", "temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
ENDLESS = {"prompt": "a", "n": 256, "max_tokens": 250, "ignore_eos": True}  # 16,000 steps
# About 1.5 MB of events, which is more than `small_buffers` hold.
WORDY = {"prompt": ["a" * 250] * 10, "max_tokens": 1, "echo": True, "logprobs": 20, "stream": True}
WORDY["return_tokens_as_token_ids"] = True


@pytest.fixture
def serve(llm):
    with contextlib.ExitStack() as stack:
        yield lambda llm=llm, **options: stack.enter_context(live_server(llm, **options))
    assert_idle(llm)


def tokens_of(answer):
    status, body = answer
    assert status == 200, body
    return body["choices"][0]["token_ids"]


def expected_tokens(llm):
    return generate(llm, "a", greedy(max_tokens=8))[0].token_ids


def wait_for_queue(endpoint, length):
    until(lambda: endpoint.metric("vllm:num_requests_waiting") == length)


def test_pause_update_and_resume(serve, llm):
    server, endpoint = serve()
    before = tokens_of(endpoint.call(COMPLETIONS, SHORT))
    assert before == expected_tokens(llm)
    with server.paused():
        waiting = endpoint.send(COMPLETIONS, SHORT)
        wait_for_queue(endpoint, 1)
        assert endpoint.call("/health")[0] == 200
        server.update_weights({"model.norm.weight": -llm.export_weights()["model.norm.weight"]})
        after = expected_tokens(llm)  # the notebook's own calls aren't paused
    assert tokens_of(read_response(waiting)) == after != before


def test_an_adapter_comes_and_goes(serve, twin, adapters):
    server, endpoint = serve(twin)
    case = reference.load("lora-qv")[0]
    body = SHORT | {"model": "policy", "prompt": case["prompt"]}
    server.set_adapter("policy", adapters["lora-qv"])
    assert tokens_of(endpoint.call(COMPLETIONS, body)) == case["tokens"][:8]
    server.set_adapter("policy", None)
    assert endpoint.call(COMPLETIONS, body)[0] == 404


def test_an_adapter_that_is_being_saved_gets_503_without_its_path(serve, twin, adapters, tmp_path):
    folder = shutil.copytree(adapters["lora-qv"].lora_path, tmp_path / "private")
    _, endpoint = serve(twin, lora_modules={"policy": folder})
    (folder / "adapter_model.safetensors").write_bytes(b"")
    status, body = endpoint.call(COMPLETIONS, SHORT | {"model": "policy"})
    assert (status, "private" in str(body)) == (503, False)


def test_a_key_a_template_and_defaults_come_from_the_options(serve, monkeypatch):
    monkeypatch.setenv("JAX_RUNNER_API_KEY", KEY)
    _, endpoint = serve(
        api_key=None,
        chat_template="{{ greeting }} {{ messages[0].content }}",
        default_chat_template_kwargs={"greeting": "Ahoy"},
        override_generation_config={"max_new_tokens": 2, "min_new_tokens": 2},
        enable_auto_tool_choice=False,
    )
    assert endpoint.call("/v1/models", None, {})[0] == 401
    chat = {"messages": [{"role": "user", "content": "you"}]}
    usage = endpoint.call(CHAT, chat)[1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len("Ahoy you"), 2)
    assert "'auto' is off" in endpoint.call(CHAT, chat | {"tools": [CLOCK]})[1]["error"]["message"]


def test_nothing_compiles_once_it_listens(serve, twin, compilations):
    _, endpoint = serve(twin, warmup=True)
    compilations.clear()
    tokens_of(endpoint.call(COMPLETIONS, SHORT | {"logprobs": 2, "echo": True, "presence_penalty": 1}))
    assert compilations == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(serve, stream):
    _, endpoint = serve()
    with contextlib.closing(endpoint.send(COMPLETIONS, ENDLESS | {"stream": stream})):
        until(lambda: endpoint.metric("vllm:num_requests_running"))
    until(endpoint.is_idle)
    assert endpoint.metric("jax_runner:steps_total") < 16_000


def test_a_full_queue_answers_429_until_there_is_room(serve):
    server, endpoint = serve(max_num_queued_reqs=3)
    with server.paused():
        waiting = endpoint.send(COMPLETIONS, {"prompt": "a", "n": 2})
        wait_for_queue(endpoint, 2)
        status, body = endpoint.call(COMPLETIONS, {"prompt": "a", "n": 2})
        assert (status, body["error"]["type"]) == (429, "rate_limit_error")
    assert read_response(waiting)[0] == 200
    until(lambda: endpoint.call(COMPLETIONS, {"prompt": "a", "n": 3})[0] == 200)


@pytest.fixture
def small_buffers(monkeypatch):
    from jax_runner.server import bind, running

    def bind_with_a_small_buffer(options):
        bound = bind(options)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return bound

    monkeypatch.setattr(running, "bind", bind_with_a_small_buffer)


def test_a_slow_reader_sender_or_grammar_stalls_no_one_else(serve, llm, small_buffers, monkeypatch):
    has_begun = threading.Event()
    may_end = threading.Event()
    compile_grammar = GrammarCompiler.compile

    def compile_slowly(*arguments):
        has_begun.set()
        may_end.wait(240)
        return compile_grammar(*arguments)

    monkeypatch.setattr(GrammarCompiler, "compile", compile_slowly)
    _, endpoint = serve()
    unread = endpoint.send(COMPLETIONS, WORDY)
    unsent = endpoint.send(COMPLETIONS, b"{", HEADERS | {"content-length": "9"})
    compiling = endpoint.send(COMPLETIONS, {"prompt": "a", "structured_outputs": {"choice": ["yes"]}})
    assert has_begun.wait(240)
    until(lambda: endpoint.metric("jax_runner:steps_total") and endpoint.is_idle())
    assert endpoint.metric("vllm:request_success_total") < 10
    assert tokens_of(endpoint.call(COMPLETIONS, SHORT)) == expected_tokens(llm)
    may_end.set()
    assert read_response(compiling)[1]["choices"][0]["text"] == "yes"
    assert read_response(unread)[1].count('"finish_reason":"length"') == 10
    unsent.close()


def test_no_kind_of_slow_grammar_takes_the_threads_of_plain_requests(serve, twin, monkeypatch):
    may_end = threading.Event()
    compiling = []

    def refuse_slowly(compiler, params):
        compiling.append(params)
        may_end.wait(240)
        raise ValueError("planted")

    monkeypatch.setattr(GrammarCompiler, "compile", refuse_slowly)
    _, endpoint = serve(twin)
    large = {"user": "a" * LARGE_INPUT_SIZE}
    strict = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "f", "strict": True}}]}
    slow = [endpoint.send(CHAT, body) for body in (strict, strict | large) for _ in range(2)]
    try:
        until(lambda: len(compiling) == len(slow))
        assert [endpoint.call("/tokenize", {"prompt": text})[0] for text in ("a", "a" * LARGE_INPUT_SIZE)] == [200, 200]
    finally:
        may_end.set()
    assert {read_response(connection)[1]["error"]["message"] for connection in slow} == {"planted"}


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux drops a connection that isn't read")
def test_a_client_that_stops_reading_is_dropped(serve, small_buffers):
    server, endpoint = serve(client_timeout=0.5)
    whole = endpoint.send(COMPLETIONS, WORDY | {"prompt": "a" * 250, "n": 8, "stream": False})
    until(lambda: endpoint.metric("vllm:request_success_total"))
    streamed = endpoint.send(COMPLETIONS, WORDY | ENDLESS)
    until(lambda: not server._server.server_state.connections)
    until(endpoint.is_idle)
    assert endpoint.metric("jax_runner:steps_total") < 16_000
    for unread in (whole, streamed):
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            read_response(unread)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_step_fails_only_its_requests(serve, llm, monkeypatch, stream):
    def fail_once(*arguments):
        monkeypatch.undo()
        raise MemoryError("out of memory")

    server, endpoint = serve()
    with server.paused():
        doomed = endpoint.send(COMPLETIONS, {"prompt": "b" * 64, "stream": stream})  # it fills the first step
        wait_for_queue(endpoint, 1)
        spared = endpoint.send(COMPLETIONS, SHORT)
        wait_for_queue(endpoint, 2)
        monkeypatch.setattr(ModelRunner, "execute", fail_once)
    status, body = read_response(doomed)
    assert status == (200 if stream else 500)
    assert "a step failed: MemoryError" in str(body)
    assert tokens_of(read_response(spared)) == expected_tokens(llm)
    assert endpoint.call("/health")[0] == 200


@pytest.mark.parametrize("is_resumed", [True, False])
def test_stopping_drains_for_a_time_and_leaves_the_llm_usable(serve, llm, is_resumed):
    server, endpoint = serve()
    server.pause()
    waiting = endpoint.send(COMPLETIONS, SHORT)
    wait_for_queue(endpoint, 1)
    stopping = threading.Thread(target=server.stop, args=[240 if is_resumed else 0])
    stopping.start()
    if is_resumed:
        until(endpoint.is_closed)
        server.resume()
        assert tokens_of(read_response(waiting)) == expected_tokens(llm)
    else:
        assert read_response(waiting)[0] == 503
    stopping.join()
    assert not server.is_running
    assert len(expected_tokens(llm)) == 8


def test_several_hosts_are_refused_at_start_up(serve, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="one host"):
        patch.setattr(Placement, "has_peers", True)
        serve()
