"""Clients that open connections and keep the server waiting."""

import contextlib
import logging
import resource
import select
import socket

import pytest

from tests.server.serving import KEY, PATIENCE_SECONDS, live_server, read_response, server_process, until

COMPLETIONS = "/v1/completions"
HEALTH = b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n"
HALF_A_LINE = b"GET /hea"


def post(length, key=KEY):
    headers = f"host: a\r\nauthorization: Bearer {key}\r\ncontent-type: application/json\r\ncontent-length: {length}"
    return f"POST {COMPLETIONS} HTTP/1.1\r\n{headers}\r\n\r\n".encode()


# What a client sends at once, whether it then drips a byte at a time, and the status that it gets before the end.
STALLS = {
    "silence": (b"", False, None),
    "half a line": (HALF_A_LINE, False, None),
    "half the headers": (HEALTH[:-4], False, None),
    "dripped headers": (HEALTH[:-4], True, None),
    "half a body": (post(99_999) + b"{", False, 408),
    "a dripped body": (post(99_999), True, 408),
    "half a second request": (HEALTH + HALF_A_LINE, False, 200),
    "a dripped second request": (HEALTH, True, 200),
    "a dripped body after 401": (post(99_999, key="wrong"), True, 401),
    "no body after 413": (post(1 << 30), False, 413),
    "a dripped body after 413": (post(1 << 30), True, 413),
    "a dripped body of a GET": (HEALTH[:-2] + b"content-length: 99999\r\n\r\n", True, 200),
}


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def open_and_send(endpoint, data):
            address = endpoint.address.hostname, endpoint.address.port
            client = stack.enter_context(socket.create_connection(address, PATIENCE_SECONDS))
            client.sendall(data)
            return client

        yield open_and_send


def read_until_closed(clients, dripping=()):
    """Returns what each got, once the server has closed them all."""
    received = dict.fromkeys(clients, b"")
    still_open = set(clients)

    def all_are_closed():
        for client in list(still_open):
            try:
                while select.select([client], [], [], 0)[0]:
                    received[client] += (data := client.recv(1 << 16))
                    if not data:
                        raise ConnectionResetError
                if client in dripping:
                    client.send(b"a")
            except ConnectionError:
                still_open.remove(client)
        return not still_open

    until(all_are_closed)
    return list(received.values())


def status_of(response):
    return int(response.split()[1]) if response else None


def test_every_way_of_stalling_ends_after_the_timeout(llm, connect, caplog):
    with live_server(llm, client_timeout=0.5) as (_, endpoint):
        clients = {name: connect(endpoint, data) for name, (data, _, _) in STALLS.items()}
        responses = read_until_closed(clients.values(), [clients[name] for name in STALLS if STALLS[name][1]])
    assert dict(zip(STALLS, map(status_of, responses), strict=True)) == {name: one[2] for name, one in STALLS.items()}
    assert not caplog.records


def test_the_timeout_spares_a_long_request_and_a_connection_that_is_kept_alive(llm, connect):
    with live_server(llm, client_timeout=0.5) as (server, endpoint):
        kept = endpoint.send("/health")
        kept.getresponse().read()
        with server.paused():
            waiting = endpoint.send(COMPLETIONS, {"prompt": "a", "max_tokens": 1})
            until(lambda: endpoint.metric("vllm:num_requests_waiting"))
            read_until_closed([connect(endpoint, b"")])  # so the timeout has passed
        kept.request("GET", "/health")
        assert read_response(kept)[0] == read_response(waiting)[0] == 200


def test_a_body_that_keeps_the_pace_has_any_time(monkeypatch):
    from jax_runner.server import connections

    clock = [0.0]
    monkeypatch.setattr(connections, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    steady, early = connections.BodyPace(), connections.BodyPace()
    early.count(10**9)
    for clock[0] in range(1, 1001):
        steady.count(1000)
        early.count(1)
    assert (steady.behind_since, early.behind_since) == (1000, pytest.approx(1))


def test_at_the_bound_stalled_connections_make_room_and_busy_ones_do_not(llm, connect, monkeypatch):
    monkeypatch.setattr("jax_runner.server.listener.max_connections", lambda options: 4)
    body = b'{"prompt": "a", "max_tokens": 1}'
    with live_server(llm, client_timeout=1e5) as (server, endpoint):
        stalled = [connect(endpoint, data) for data, _, _ in STALLS.values()]
        until(lambda: endpoint.call("/health")[0] == 200)
        read_until_closed(stalled[:4])
        for client in stalled:
            client.close()
        until(lambda: not server._server.server_state.connections)
        with server.paused():
            busy = [connect(endpoint, post(len(body)) + body) for _ in range(4)]
            until(lambda: server._llm.background.num_requests == 4)
            status, answer = endpoint.call("/health")
            assert (status, answer["error"]["code"]) == (503, "too_many_connections")
        assert [status_of(client.recv(1 << 16)) for client in busy] == [200] * 4


def test_stalled_connections_do_not_keep_the_server_from_stopping(llm, connect):
    with live_server(llm, client_timeout=1e5, shutdown_timeout=1e5) as (server, endpoint):
        clients = [connect(endpoint, data) for data, _, _ in STALLS.values()]
        endpoint.call("/health")
        server._server.should_exit = True
        read_until_closed(clients, dripping=[one for one, name in zip(clients, STALLS, strict=True) if STALLS[name][1]])
        until(lambda: not server._thread.is_alive())


def test_malformed_requests_are_not_logged(llm, connect, caplog):
    chunked = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n"
    with caplog.at_level(logging.WARNING), live_server(llm) as (_, endpoint):
        refused = connect(endpoint, chunked)
        assert status_of(refused.recv(1 << 16)) == 401
        refused.sendall(b"no chunk\r\n")
        others = [connect(endpoint, data) for data in (b"\0\r\n\r\n", chunked + b"no chunk\r\n", b"a" * 70_000)]
        assert list(map(status_of, read_until_closed([refused, *others])[1:3])) == [400, 400]
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux can limit another process")
def test_half_requests_beyond_the_descriptors_leave_it_healthy_and_quiet(chat_model, connect, tmp_path):
    flags = "--no-warmup", "--client-timeout", 1e5, "--shutdown-timeout", 1e5
    with server_process(tmp_path / "log", chat_model, *flags, max_descriptors=128) as (process, endpoint):
        for limit in (128, 48):  # the second is as if other work in the process had taken descriptors
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (limit, limit))
            for _ in range(150):
                connect(endpoint, HALF_A_LINE)
            assert endpoint.call("/health")[0] == 200
            if limit == 128:
                assert endpoint.call(COMPLETIONS, {"prompt": "a", "max_tokens": 1})[0] == 200
        connect(endpoint, post(99) + b"{")
    assert len((tmp_path / "log").read_text().splitlines()) < 10
