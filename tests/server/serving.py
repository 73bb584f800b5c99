"""For the server's tests: a real process on loopback, and plain HTTP for what OpenAI's client won't send."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
import urllib.parse

import jax

from tests.cli.test_cli import SMALL
from tests.support.helpers import ROOT

KEY = "a-key-for-tests"
PATIENCE_SECONDS = 240
HEADERS = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}


class Endpoint:
    def __init__(self, url):
        import openai

        self.url = url
        self.address = urllib.parse.urlsplit(url)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE_SECONDS)

    def connect(self):
        return http.client.HTTPConnection(self.address.hostname, self.address.port, timeout=PATIENCE_SECONDS)

    def send(self, path, body=None, headers=HEADERS):
        """Returns the connection, with the response unread. A body that isn't bytes is written as JSON."""
        connection = self.connect()
        raw = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, raw, headers)
        return connection

    def call(self, path, body=None, headers=HEADERS):
        return read_response(self.send(path, body, headers))

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        samples = (one for family in text_string_to_metric_families(self.call("/metrics")[1]) for one in family.samples)
        return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())

    def is_closed(self):
        try:
            self.call("/health")
        except ConnectionError:
            return True
        return False

    def is_idle(self):
        num_requests = self.metric("vllm:num_requests_running") + self.metric("vllm:num_requests_waiting")
        return not num_requests and self.metric("jax_runner:num_free_blocks") == self.metric("jax_runner:num_blocks")


def read_response(connection):
    """Its status, and its JSON or else its text."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, json.loads(text) if response.headers["content-type"] == "application/json" else text


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.02)
    return found


@contextlib.contextmanager
def live_server(llm, **options):
    """Gives a server in this process, and its endpoint."""
    from jax_runner.server import start_server

    with start_server(llm, **{"served_model_name": "tiny", "api_key": KEY, "warmup": False} | options) as server:
        yield server, Endpoint(server.url)


@contextlib.contextmanager
def server_process(log, model, *flags, exit_status=0, max_descriptors=None):
    """Gives the process and its endpoint. SIGTERM must then end it well, with no traceback in its log."""
    command = [sys.executable, "-m", "jax_runner", "serve", model, *SMALL, "--port", 0, "--api-key", KEY, *flags]
    if max_descriptors is not None:
        command = ["sh", "-c", f'ulimit -n {max_descriptors} && exec "$@"', "sh", *command]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    if jax.default_backend() == "cpu":  # as in conftest.py, whose compiled programs it then shares
        environment["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
        environment["JAX_NUM_CPU_DEVICES"] = str(jax.device_count())
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.02"

    def announced_url():
        assert process.poll() is None, log.read_text()
        lines = log.read_text().split("\n")[:-1]
        return next((line.split()[-1] for line in lines if line.startswith("Serving ")), None)

    with log.open("w") as file, subprocess.Popen(list(map(str, command)), env=environment, stderr=file) as process:
        try:
            yield process, Endpoint(until(announced_url))
            process.terminate()
            assert process.wait(PATIENCE_SECONDS) == exit_status, log.read_text()
            assert "Traceback" not in log.read_text(), log.read_text()
        finally:
            process.kill()
