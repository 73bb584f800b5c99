"""Runs the server in a thread of its own, for the command line and for notebooks alike."""

import contextlib
import ipaddress
import logging
import math
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any, Self

import uvicorn

from ..engine.background import PAUSE_MODES
from ..engine.params import LoRARequest
from ..entrypoints.async_llm import AsyncLLM
from ..entrypoints.llm import LLM
from ..utils import checks
from .app import build_app
from .connections import KEEP_ALIVE_SECONDS
from .listener import BoundedServer
from .options import ServerOptions
from .service import Service

logger = logging.getLogger("jax_runner")

_FLUSH_SECONDS = 2  # for sending the errors of the requests that a stop cuts off


def start_server(llm: LLM, **options: Any) -> "RunningServer":
    """Serves a live engine, and returns once it is listening. docs/server.md describes the options."""
    checks.instance("llm", llm, LLM, "an LLM")
    options.setdefault("port", 0)
    checked = ServerOptions(**options)
    with contextlib.closing(bind(checked)) as bound:
        return RunningServer(llm, checked, bound)


def bind(options: ServerOptions) -> socket.socket:
    """Binds a socket without listening. A taken port is then found before a model loads, and no client is early."""
    has_key = bool(options.read_keys())
    with contextlib.ExitStack() as on_failure:
        try:
            addresses = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(addresses)  # IPv4 first, where most clients look for localhost
            bound = on_failure.enter_context(socket.socket(family, kind, protocol))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            # A response is over once it is buffered, and the buffer is kept for as long as the connection is open.
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, math.ceil(options.client_timeout * 1000))
            bound.bind(address)
        except OSError as error:
            raise ValueError(f"can't listen on host={options.host!r}, port={options.port}: {error.strerror}") from error
        on_failure.pop_all()
    if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
        logger.warning("the server has no key, so anyone who can reach %s can use it; see --api-key", options.host)
    return bound


class RunningServer:
    """A server in its own thread. Its methods work with or without an event loop, and the `LLM` stays usable."""

    def __init__(self, llm: LLM, options: ServerOptions, bound: socket.socket) -> None:
        host, port = bound.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.base_url = f"{self.url}/v1"  # for OpenAI's clients
        self._options = options
        self._llm = AsyncLLM(llm)
        try:
            self._service = Service(self._llm, options)
            if options.warmup:
                self._llm.engine.runner.prepare_to_serve(progress=True)
            config = uvicorn.Config(
                build_app(self._service),
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
            )
            config.load()
            bound.listen(config.backlog)
        except BaseException:
            self._llm.shutdown()
            raise
        self.model = self._service.served.names[0]
        self._server = BoundedServer(config, options, bound.dup())
        self._thread = threading.Thread(target=self._server.run, name="jax-runner server")
        self._thread.daemon = True
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive() and self._llm.is_running

    def pause(self, mode: str = "keep") -> None:
        """Holds new requests until `resume`. By `mode`, unfinished ones are kept, waited for, or aborted."""
        checks.one_of("mode", mode, PAUSE_MODES)
        self._llm.background.pause(mode).result()

    def resume(self) -> None:
        self._llm.background.resume().result()

    @contextlib.contextmanager
    def paused(self, mode: str = "keep") -> Iterator[None]:
        checks.one_of("mode", mode, PAUSE_MODES)
        try:
            self.pause(mode)
            yield
        finally:
            self.resume()

    def update_weights(self, weights: Any) -> None:
        """Calls `LLM.update_weights` between two steps."""
        self._llm.background.call(lambda: self._llm.llm.update_weights(weights)).result()

    def set_adapter(self, name: str, adapter: str | os.PathLike[str] | LoRARequest | None) -> None:
        """Serves a folder, or what `LLM.load_adapter` gave, as the model `name`. None stops serving it."""
        self._service.served.set_adapter(name, adapter)

    def stop(self, timeout: float | None = None) -> None:
        """Stops listening, and gives requests `timeout` seconds to finish, or `shutdown_timeout`. The rest get 503."""
        seconds = self._options.shutdown_timeout if timeout is None else timeout
        self._server.should_exit = True
        try:
            self._thread.join(seconds)
        finally:  # also after Ctrl-C
            self._llm.shutdown()
            self._thread.join(_FLUSH_SECONDS)
            self._server.force_exit = True
            self._thread.join(_FLUSH_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"RunningServer({self.model!r}, at {self.url}{'' if self.is_running else ', stopped'})"
