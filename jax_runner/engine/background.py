"""A thread that steps the engine for coroutines, which must never wait for the engine's lock.

Other threads only post commands to it. It runs them between steps, and wakes each event loop once for a step's outputs.
"""

import asyncio
import atexit
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from ..utils.isolation import describe
from .client import EngineClient
from .core import EngineCore
from .output_stream import EngineStoppedError, OutputStream, StepFailedError
from .outputs.results import RequestOutput
from .request import Request, RequestGroup, requests_of
from .structured_output.deferred import DeferredMatcher
from .structured_output.grammars import GrammarMatcher

logger = logging.getLogger("jax_runner")

PAUSE_MODES = ("abort", "wait", "keep")
_ASLEEP_POLL_SECONDS = 0.05
_YIELD_SECONDS = 1e-5
_STOPPED = "the engine has been shut down"

type _Deliveries = list[tuple[OutputStream, RequestOutput | Exception]]


class BackgroundLoop:
    def __init__(self, core: EngineCore) -> None:
        self.pause_mode: str | None = None  # None: it isn't paused
        self._core = core
        self._client = EngineClient(core)
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._posting = threading.RLock()  # so that no command comes after the last was run
        self._is_stopping = False
        # These are by request id, and only the thread touches them.
        self._streams: dict[str, OutputStream] = {}
        self._running: dict[str, RequestGroup] = {}  # in the core, where they may be queued
        self._held: dict[str, RequestGroup] = {}  # kept out of the core by a pause or by sleep
        self._pauses: list[Future[None]] = []  # done once nothing runs
        self._pending: _Deliveries = []
        self._thread = threading.Thread(target=self._run, name="jax-runner engine", daemon=True)
        self._thread.start()
        atexit.register(self.join)  # JAX aborts a process that ends in the middle of a step

    @property
    def is_running(self) -> bool:
        return not (self._is_stopping or self._core.is_closed)

    @property
    def num_requests(self) -> int:
        return len(self._streams)

    @property
    def num_held_sequences(self) -> int:
        return sum(len(group.requests) for group in list(self._held.values()))

    def submit(self, groups: Sequence[RequestGroup]) -> OutputStream:
        """Queues groups whose ids are new. The caller must be a coroutine."""
        stream = OutputStream(groups, lambda ids: self._commands.put(functools.partial(self._drop, ids)))
        self._post(functools.partial(self._add, groups, stream))
        return stream

    def abort(self, request_ids: Sequence[str]) -> Future[None]:
        """Aborts the unfinished requests among these, each with a last output."""
        return self.call(functools.partial(self._abort, request_ids))

    def pause(self, mode: str) -> Future[None]:
        paused = _started_future()

        def start() -> None:
            self.pause_mode = mode
            self._pauses.append(paused)
            if mode == "abort":
                self._abort(list(self._streams))

        self._post(start)
        return paused

    def resume(self) -> Future[None]:
        return self.call(functools.partial(setattr, self, "pause_mode", None))

    def call[Result](self, function: Callable[[], Result]) -> Future[Result]:
        """Runs a function between two steps."""
        future = _started_future()

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self._post(run)
        return future

    def stop(self) -> None:
        """Makes unfinished requests raise `EngineStoppedError`. The garbage collector calls it, so it never waits."""
        with self._posting:
            self._is_stopping = True
            self._commands.put(lambda: None)

    def join(self) -> None:
        self.stop()
        self._thread.join()

    def _post(self, command: Callable[[], None]) -> None:
        with self._posting:
            if self._is_stopping:
                raise EngineStoppedError(_STOPPED)
            self._commands.put(command)

    def _run(self) -> None:
        try:
            while not self._is_stopping:
                self._run_once()
            while not self._commands.empty():
                self._run_once()
        finally:
            self.stop()
            atexit.unregister(self.join)
            for paused in self._pauses:
                paused.set_exception(EngineStoppedError(_STOPPED))
            ids = list(self._streams)
            self._pending += [(stream, EngineStoppedError(_STOPPED)) for stream in set(self._streams.values())]
            self._send_pending()
            self._drop(ids)

    def _run_once(self) -> None:
        commands = self._take_commands()
        with self._core.lock:
            for work in (*commands, self._step):
                try:
                    work()
                except Exception as error:
                    self._fail(error)
        self._send_pending()
        if not self._running or self.pause_mode is None:
            while self._pauses:
                self._pauses.pop().set_result(None)
        # The lock isn't fair, and without this a thread that shares the engine might never get it.
        time.sleep(_YIELD_SECONDS)

    def _take_commands(self) -> list[Callable[[], None]]:
        """Returns the posted commands. If no request is running, it waits for one."""
        commands = []
        if not self._running:
            is_waiting_for_wake_up = self._held and self.pause_mode is None
            try:
                commands.append(self._commands.get(timeout=_ASLEEP_POLL_SECONDS if is_waiting_for_wake_up else None))
            except queue.Empty:
                return []
        return commands + [self._commands.get() for _ in range(self._commands.qsize())]

    def _step(self) -> None:
        if self._core.is_closed and self._streams:
            raise EngineStoppedError("this LLM is closed")
        if self._core.is_asleep or self.pause_mode == "keep":
            if self._running:
                self._core.suspend(_unfinished(self._running.values()))
                self._held = self._running | self._held
                self._running = {}
        elif self._held and self.pause_mode is None:
            admitted = _unfinished(self._held.values())
            self._running |= self._held
            self._held = {}
            self._core.add(admitted)
        # Another caller's step, or an abort, may have left outputs. They go out without waiting for a step.
        if self._running and not self._client.has_pending_outputs:
            self._core.step()
        for output in self._client.take_outputs():
            self._pending.append((self._streams[output.request_id], output))
            if output.finished:
                self._forget(output.request_id)

    def _add(self, groups: Sequence[RequestGroup], stream: OutputStream) -> None:
        self._client.follow(groups)
        for request in requests_of(groups):  # their callers share the engine, and must not wait for each other's masks
            if isinstance(request.completion.grammar, GrammarMatcher):
                request.completion.grammar = DeferredMatcher(request.completion.grammar.start)
        for group in groups:
            self._streams[group.id] = stream
            self._held[group.id] = group

    def _abort(self, request_ids: Sequence[str]) -> None:
        groups = (self._running.get(request_id) or self._held.get(request_id) for request_id in request_ids)
        self._core.abort_with_output(requests_of(filter(None, groups)))

    def _drop(self, request_ids: Sequence[str]) -> None:
        self._client.abort(request_ids)
        for request_id in request_ids:
            self._forget(request_id)

    def _forget(self, request_id: str) -> None:
        for by_id in (self._streams, self._running, self._held):
            by_id.pop(request_id, None)

    def _fail(self, error: Exception) -> None:
        """Ends the requests of the step that failed. The core computes the others again."""
        failure: Exception
        if self._core.is_closed:
            failure = EngineStoppedError("this LLM is closed")
            ids = list(self._streams)
        else:
            logger.error("a step failed", exc_info=error)
            failure = StepFailedError(f"a step failed: {describe(error)}")
            failure.__cause__ = error
            in_step = set(self._core.take_failed_requests())
            ids = [group.id for group in self._running.values() if not in_step.isdisjoint(group.requests)]
            has_only_ended_requests = bool(in_step) and all(request.is_finished for request in in_step)
            if not ids and not has_only_ended_requests:
                ids = list(self._running)  # it isn't known whose fault it is, and it might come again for ever
        self._pending += [(self._streams[request_id], failure) for request_id in ids]
        self._drop(ids)

    def _send_pending(self) -> None:
        by_event_loop: dict[asyncio.AbstractEventLoop, _Deliveries] = {}
        for entry in self._pending:
            by_event_loop.setdefault(entry[0].event_loop, []).append(entry)
        self._pending = []
        for event_loop, deliveries in by_event_loop.items():
            try:
                event_loop.call_soon_threadsafe(_deliver, deliveries)
            except RuntimeError:  # it was closed, so nobody will read these
                orphans = [key for key, stream in self._streams.items() if stream.event_loop is event_loop]
                self._commands.put(functools.partial(self._drop, orphans))


def _deliver(deliveries: _Deliveries) -> None:
    for stream, output in deliveries:
        stream.put(output)


def _unfinished(groups: Iterable[RequestGroup]) -> list[Request]:
    return [request for request in requests_of(groups) if not request.is_finished]


def _started_future() -> Future[Any]:
    """Returns a future that its waiter can't cancel."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
